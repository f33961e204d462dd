use std::num::NonZeroUsize;

use super::Simulator;
use crate::{Abilities, Device, Pinning};

const SEEDS: u64 = 4;

/// The devices that one run of a test body gets.
///
/// The constructors panic where the hardware is missing: a GPU test must fail there, not pass.
#[derive(Debug)]
pub struct Rig {
    devices: Vec<Device>,
    simulator: Option<Simulator>,
}

impl Rig {
    /// Two host devices, the first being [`Device::cpu`].
    pub fn host() -> Self {
        Self::of(vec![Device::cpu(), Device::separate_cpu()])
    }

    /// Two devices of a new simulator.
    pub fn simulated(seed: u64) -> Self {
        let simulator = Simulator::new(seed);
        Self { devices: vec![simulator.device(), simulator.device()], simulator: Some(simulator) }
    }

    /// A simulated rig for each of a few seeds.
    pub fn simulations() -> impl Iterator<Item = Self> {
        (0..SEEDS).map(Self::simulated)
    }

    /// The first GPU.
    pub fn gpu() -> Self {
        Self::of(vec![card(0)])
    }

    /// The first GPU, running the sm_80 build of each kernel.
    pub fn gpu_sm80() -> Self {
        Self::of(vec![card(0).with_baseline_kernels()])
    }

    /// The first GPU as under WSL2: the driver allocates pinned memory, and a kernel writes each
    /// completion word. Copies go one to a call, as with a driver before 570.
    pub fn gpu_fallback_allocated() -> Self {
        Self::acting(Abilities {
            pinning: Pinning::Allocated,
            stream_writes: false,
            batched_copies: false,
        })
    }

    /// The first GPU, registering memory in parts as it would a terabyte, but in parts of 1 MiB.
    pub fn gpu_fallback_parts() -> Self {
        let pinning =
            Pinning::Registered { part_bytes: const { NonZeroUsize::new(1 << 20).unwrap() } };
        Self::acting(Abilities { pinning, ..card(0).abilities().expect("a GPU has abilities") })
    }

    fn acting(abilities: Abilities) -> Self {
        Self::of(vec![card(0).with_abilities(abilities).expect("a GPU has a context")])
    }

    /// Two contexts on the first GPU.
    pub fn gpu_two_contexts() -> Self {
        Self::of(vec![card(0), Device::cuda_isolated(0).expect("a second context")])
    }

    /// The first two GPUs.
    pub fn gpu_two_cards() -> Self {
        Self::of(vec![card(0), card(1)])
    }

    fn of(devices: Vec<Device>) -> Self {
        Self { devices, simulator: None }
    }

    /// The first device.
    pub fn device(&self) -> &Device {
        &self.devices[0]
    }

    /// All the devices: two under [`on_every_pair`](super::on_every_pair).
    pub fn devices(&self) -> &[Device] {
        &self.devices
    }

    /// The simulator, if the devices are simulated.
    pub fn simulator(&self) -> Option<&Simulator> {
        self.simulator.as_ref()
    }
}

fn card(ordinal: usize) -> Device {
    Device::cuda(ordinal).unwrap_or_else(|error| panic!("this test needs a GPU: {error}"))
}

/// Turns each `fn name(rig) { .. }` into the tests `name::host`, `name::simulated`, and the ignored
/// `name::gpu`, `name::gpu_sm80`, `name::gpu_fallback_allocated` and `name::gpu_fallback_parts`.
/// The body gets a `&`[`Rig`].
#[doc(hidden)]
#[macro_export]
macro_rules! __on_every_backend {
    ($(fn $name:ident($rig:ident) $body:block)*) => {$(
        $crate::__rig_tests!(
            $name, $rig, $body, gpu: "needs a GPU", gpu_sm80: "needs a GPU",
            gpu_fallback_allocated: "needs a GPU", gpu_fallback_parts: "needs a GPU"
        );
    )*};
}

/// Like `on_every_backend`, for a body that needs two devices. Its ignored tests are
/// `name::gpu_two_contexts` and `name::gpu_two_cards`.
#[doc(hidden)]
#[macro_export]
macro_rules! __on_every_pair {
    ($(fn $name:ident($rig:ident) $body:block)*) => {$(
        $crate::__rig_tests!(
            $name, $rig, $body, gpu_two_contexts: "needs a GPU", gpu_two_cards: "needs two GPUs"
        );
    )*};
}

#[doc(hidden)]
#[macro_export]
macro_rules! __rig_tests {
    ($name:ident, $rig:ident, $body:block, $($gpu:ident: $reason:literal),*) => {
        fn $name($rig: &$crate::testing::Rig) $body

        mod $name {
            use $crate::testing::Rig;

            #[test]
            fn host() {
                super::$name(&Rig::host());
            }

            #[test]
            fn simulated() {
                Rig::simulations().for_each(|rig| super::$name(&rig));
            }

            $(
                #[test]
                #[ignore = $reason]
                fn $gpu() {
                    super::$name(&Rig::$gpu());
                }
            )*
        }
    };
}
