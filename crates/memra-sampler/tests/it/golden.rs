//! Pins the arithmetic. If these tokens change, `ARITHMETIC` and docs/sampler.md must change too.

use memra_core::testing::on_every_backend;
use memra_sampler::{ARITHMETIC, Settings};

use crate::fixture::{Rows, Stand, cpu_samplers, request};

const VOCABULARY: usize = 5000;

fn cases() -> [(Settings, [u32; 6]); 12] {
    let base = Settings::new().seed(42).temperature(0.8);
    let penalties = base.repetition_penalty(1.3).frequency_penalty(0.4).presence_penalty(0.2);
    [
        (base, [3778, 2003, 396, 1451, 951, 3600]),
        (base.seed(u64::MAX), [2134, 4718, 2592, 4956, 631, 131]),
        (base.top_p(0.6), [3778, 2003, 4367, 2550, 1893, 3600]),
        (base.top_p(0.01), [1364, 1364, 2584, 3571, 987, 3571]),
        (base.top_k(50).top_p(0.9), [4236, 4846, 2118, 2495, 2584, 3249]),
        (base.top_k(1000), [4692, 270, 3812, 2935, 3105, 4862]),
        (base.min_p(0.5), [3778, 309, 4367, 2550, 1893, 3571]),
        (penalties.top_k(3), [2584, 3571, 1974, 377, 987, 3948]),
        (base.top_n_sigma(0.5), [3752, 1558, 563, 152, 521, 4087]),
        (base.typical_p(0.3), [4362, 2422, 3566, 2634, 673, 4485]),
        (
            base.top_k(8).xtc_probability(0.5).xtc_threshold(0.125),
            [3948, 3948, 3571, 1364, 3571, 3948],
        ),
        (
            base.top_k(2).dry_multiplier(0.8).dry_allowed_length(1),
            [1974, 1974, 987, 1974, 2584, 1974],
        ),
    ]
}

/// Multiples of 1/128 from -4 to 4, from integers alone.
fn logits() -> Vec<f32> {
    (0..VOCABULARY as u32)
        .map(|id| (id.wrapping_mul(2_654_435_761) >> 22) as f32 / 128.0 - 4.0)
        .collect()
}

#[test]
fn every_cpu_path_draws_the_golden_tokens() {
    assert_eq!(ARITHMETIC, "memra-sampler-1");
    for mut sampler in cpu_samplers(VOCABULARY) {
        for (settings, golden) in cases() {
            let mut request = request(settings);
            assert_eq!(golden.map(|_| sampler.sample(&logits(), &mut request).unwrap()), golden);
        }
    }
}

on_every_backend! {
    fn a_device_draws_the_golden_tokens(rig) {
        let requests = cases().map(|(settings, _)| request(settings));
        let mut stand = Stand::new(rig.device(), &Rows::new(&[&logits(); 12]), &requests);
        for step in 0..6 {
            assert_eq!(stand.step(), cases().map(|(_, golden)| Ok(golden[step])));
        }
    }
}
