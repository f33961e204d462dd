//! The cost of waiting for the GPU: in latency, in CPU time and in lost steps.

use std::cell::OnceCell;
use std::ffi::CStr;
use std::time::Duration;

use anyhow::{Context, Result};
use memra_core::{Device, Kernel, Launch, Module, Ptx, Stream};
use memra_pinned::wait::{Completions, Executor, Plan, Ticket, Waiter};
use rustix::time::{ClockId, clock_gettime};

use crate::harness::{Bench, Figure, medians, seconds};

const LAUNCHES: usize = 5000;
const STEP: Duration = Duration::from_millis(5);
/// The ways of waiting take turns, this many times and for this many steps each.
const ROUNDS: usize = 4;
const STEPS_A_ROUND: usize = 50;

pub(crate) fn run(bench: &Bench) {
    bench.on_gpu("wait-latency", |gpu| latency(bench, &Rig::new(gpu)?));
    let runs = OnceCell::new();
    let readings: [(&str, Reading); 2] = [("wait-cpu", cpu), ("wait-throughput", throughput)];
    for (name, reading) in readings {
        bench.on_gpu(name, |gpu| {
            if runs.get().is_none() {
                let rig = Rig::new(gpu)?;
                let _ = runs.set([rig.compare(0.0)?, rig.compare(0.5)?]);
            }
            let [steady, varying] = runs.get().context("the steps have run")?;
            for (suffix, run) in [("", steady), ("-varying", varying)] {
                let [spinning, _, blocking, awaited] = run;
                bench
                    .report(&format!("{name}{suffix}-blocking-event"), reading(blocking, spinning));
                bench.report(&format!("{name}{suffix}-awaited"), reading(awaited, spinning));
            }
            bench.report(&format!("{name}-varying"), reading(&varying[1], &varying[0]));
            Ok(reading(&steady[1], &steady[0]))
        });
    }
}

fn latency(bench: &Bench, rig: &Rig) -> Result<Figure> {
    let Rig { stream, completions, .. } = rig;
    let launch = || rig.launch(&rig.empty, [0; 4]);
    let beside_sync = |wait: &dyn Fn() -> Result<()>| -> Result<Figure> {
        let synchronized = || seconds(|| launch().and_then(|()| Ok(stream.synchronize()?)));
        let (ours, baseline) = medians(LAUNCHES, || seconds(wait), synchronized)?;
        Ok(Figure::cost(ours * 1e6, baseline * 1e6, "us"))
    };
    let by_kernel = beside_sync(&|| {
        let done = completions
            .written_by(stream, |word| rig.launch(&rig.delay, [0, 0, word.address, word.value]))?;
        Ok(Ticket::from(done).wait()?)
    })?;
    bench.report("wait-latency-kernel-writes", by_kernel);
    let awaited = beside_sync(&|| launch().and_then(|()| rig.awaited()))?;
    bench.report("wait-latency-awaited", awaited);
    beside_sync(&|| {
        launch()?;
        Ok(Ticket::from(completions.after(stream)?).wait()?)
    })
}

/// Seconds over all of one way's steps.
#[derive(Clone, Copy, Default)]
struct Spent {
    wall: f64,
    cpu: f64,
}

type Reading = fn(&Spent, &Spent) -> Figure;

const STEPS: f64 = (ROUNDS * STEPS_A_ROUND) as f64;

fn cpu(ours: &Spent, spinning: &Spent) -> Figure {
    Figure::cost(ours.cpu / STEPS * 1e6, spinning.cpu / STEPS * 1e6, "us/step")
}

fn throughput(ours: &Spent, spinning: &Spent) -> Figure {
    Figure::rate(STEPS / ours.wall, STEPS / spinning.wall, "steps/s")
}

struct Rig {
    stream: Stream,
    completions: Completions,
    empty: Kernel,
    delay: Kernel,
}

impl Rig {
    fn new(gpu: &Device) -> Result<Self> {
        let ptx = Ptx::new(include_str!("../../../crates/memra-pinned/ptx/delay.sm_80.ptx"));
        let module = Module::load(gpu, ptx)?;
        let kernel = |name: &CStr| module.kernel(name);
        let (stream, completions) = (gpu.stream()?, Completions::new(gpu)?);
        Ok(Self { stream, completions, empty: kernel(c"empty")?, delay: kernel(c"delay")? })
    }

    fn launch(&self, kernel: &Kernel, arguments: [u64; 4]) -> Result<()> {
        // SAFETY: the kernels take four words, and write only a completion's word.
        unsafe { self.stream.launch(kernel, Launch::new(1, 1), &arguments) }.map_err(Into::into)
    }

    fn awaited(&self) -> Result<()> {
        let mut executor = Executor::new();
        executor.spawn(self.completions.after(&self.stream)?);
        Ok(executor.collect::<Result<(), _>>()?)
    }

    /// Spinning, a predicting waiter, a blocking event and `.await`, over the same steps, whose
    /// lengths are spread evenly by `variation` either way.
    fn compare(&self, variation: f64) -> Result<[Spent; 4]> {
        let mut waiter = Waiter::predicting(Plan::default());
        let mut ways: [&mut dyn FnMut() -> Result<()>; 4] = [
            &mut || Ok(self.stream.synchronize()?),
            &mut || Ok(Ticket::from(self.completions.after(&self.stream)?).wait_with(&mut waiter)?),
            &mut || Ok(self.stream.record_blocking()?.synchronize()?),
            &mut || self.awaited(),
        ];
        self.launch(&self.delay, [0; 4])?;
        self.stream.synchronize()?;
        let (mut spent, mut rng) = ([Spent::default(); 4], fastrand::Rng::with_seed(7));
        for _ in 0..ROUNDS {
            let step = |_| STEP.mul_f64(1.0 + variation * (2.0 * rng.f64() - 1.0));
            let steps: Vec<Duration> = (0..STEPS_A_ROUND).map(step).collect();
            for (wait, spent) in ways.iter_mut().zip(&mut spent) {
                let before = process_cpu_seconds();
                spent.wall += seconds(|| {
                    steps.iter().try_for_each(|step| {
                        self.launch(&self.delay, [step.as_nanos() as u64, 0, 0, 0])?;
                        wait()
                    })
                })?;
                spent.cpu += process_cpu_seconds() - before;
            }
        }
        Ok(spent)
    }
}

/// Counts every thread, so the watcher's and the driver's are charged too.
fn process_cpu_seconds() -> f64 {
    let time = clock_gettime(ClockId::ProcessCPUTime);
    time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
}
