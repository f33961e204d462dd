//! Work that stays in flight until a test lets it go.

use std::ffi::CStr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use memra_core::testing::{Rig, Simulator};
use memra_core::{Device, HostMemory, Kernel, Launch, Module, Ptx, Stream};
use memra_pinned::wait::{Completion, Completions, Ticket};

/// A gate that is never opened gives way after this long, so a broken test fails and does not hang.
const PATIENCE: Duration = Duration::from_secs(5);

pub(super) struct Gate {
    pub(super) stream: Stream,
    pub(super) completions: Completions,
    flag: Arc<HostMemory>,
    simulator: Option<Simulator>,
    _kernel: Option<Kernel>,
}

impl Gate {
    pub(super) fn closed(rig: &Rig) -> Self {
        let device = rig.device();
        let (stream, completions) = (device.stream().unwrap(), Completions::new(device).unwrap());
        let flag = Arc::new(HostMemory::new(device, 8).unwrap());
        let kernel = device.is_cuda().then(|| kernel(device, c"delay"));
        if let Some(kernel) = &kernel {
            launch(&stream, kernel, [PATIENCE.as_nanos() as u64, flag.address(), 0, 0]);
        } else {
            // Each query runs a few steps, so the gate is many slow ones.
            for _ in 0..PATIENCE.as_millis() {
                let flag = flag.clone();
                let step = move |_: &mut memra_core::Link<'_>| {
                    if word(&flag).load(Ordering::Relaxed) == 0 {
                        std::thread::sleep(Duration::from_millis(1));
                    }
                };
                stream.run_on_host(step).unwrap();
            }
        }
        Self { stream, completions, flag, simulator: rig.simulator().cloned(), _kernel: kernel }
    }

    pub(super) fn completion(&self) -> Completion {
        self.completions.after(&self.stream).unwrap()
    }

    pub(super) fn ticket(&self) -> Ticket<()> {
        self.completion().into()
    }

    pub(super) fn open(&self) {
        word(&self.flag).store(1, Ordering::Relaxed);
        self.simulator.iter().for_each(Simulator::drain);
    }
}

impl Drop for Gate {
    fn drop(&mut self) {
        self.open();
        let _ = self.stream.synchronize();
    }
}

fn word(flag: &HostMemory) -> &AtomicU64 {
    unsafe { flag.as_ptr().cast().as_ref() }
}

pub(super) fn kernel(device: &Device, name: &CStr) -> Kernel {
    let ptx = Ptx::new(include_str!("../../../ptx/delay.sm_80.ptx"));
    Module::load(device, ptx).unwrap().kernel(name).unwrap()
}

pub(super) fn launch(stream: &Stream, kernel: &Kernel, arguments: [u64; 4]) {
    unsafe { stream.launch(kernel, Launch::new(1, 1), &arguments).unwrap() };
}

/// Runs each body on the back ends where work can be pending.
macro_rules! with_pending_work {
    ($(fn $name:ident($rig:ident) $body:block)*) => {$(
        fn $name($rig: &memra_core::testing::Rig) $body

        mod $name {
            use memra_core::testing::Rig;

            #[test]
            fn simulated() {
                super::$name(&Rig::simulated(0));
            }

            #[test]
            #[ignore = "needs a GPU"]
            fn gpu() {
                super::$name(&Rig::gpu());
            }
        }
    )*};
}
pub(super) use with_pending_work;
