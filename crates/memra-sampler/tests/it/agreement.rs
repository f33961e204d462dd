//! Every path gives the reference's tokens, log-probabilities and distributions, bit for bit.

use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;

use fastrand::Rng;
use memra_core::testing::{Rig, on_every_backend};
use memra_core::{DType, Device};
use memra_sampler::{CpuSampler, MAX_VOCABULARY, Report, Request, RowError, Settings};

use crate::fixture::{Bits, Rows, Stand, bits, cpu_samplers, request, row_error};
use crate::random;

/// A batch with its requests, drawn from `steps` times.
struct Round {
    rows: Rows,
    requests: Vec<Request>,
    steps: usize,
    shape: Option<(usize, usize)>,
}

#[derive(PartialEq)]
struct Transcript {
    distributions: Vec<f32>,
    kept: Vec<u32>,
    /// Step by step, then row by row.
    draws: Vec<Result<(u32, Option<Bits>), RowError>>,
}

/// The first steps also ask for log-probabilities.
fn report(step: usize) -> Option<Report> {
    [Report::Processed(7), Report::Raw(40), Report::Processed(0)].get(step).copied()
}

impl Round {
    fn new(seed: u64, vocabulary: usize, count: usize, steps: usize) -> Self {
        let rng = &mut Rng::with_seed(seed);
        let rows = random::rows(rng, vocabulary, count);
        let reports = [Report::Raw(3), Report::Raw(0), Report::Processed(64)].map(Some);
        let mut any_request = |at: usize| {
            let mut request = random::any_request(rng, vocabulary);
            let report = reports.get(at % 11).copied().flatten();
            request.configure(request.settings().logprobs(report)).unwrap();
            request
        };
        let requests = (0..count).map(&mut any_request).collect();
        let shape = (rng.u8(..4) > 0).then(|| (1 << rng.u8(..5), rng.usize(4..=16)));
        Self { rows, requests, steps, shape }
    }

    fn on_cpu(&self, mut sampler: CpuSampler) -> Transcript {
        let mut requests = self.requests.clone();
        let mut distributions = vec![0.0; requests.len() * self.rows.vocabulary];
        for (at, into) in distributions.chunks_mut(self.rows.vocabulary).enumerate() {
            let _ = row_error(sampler.distribution(self.rows.row(at), &requests[at], into));
        }
        let mut kept = vec![0; requests.len() * self.rows.vocabulary.div_ceil(32)];
        for (at, into) in kept.chunks_mut(self.rows.vocabulary.div_ceil(32)).enumerate() {
            let _ = row_error(sampler.kept(self.rows.row(at), &requests[at], into));
        }
        let mut draws = Vec::new();
        for step in 0..self.steps {
            for (at, request) in requests.iter_mut().enumerate() {
                let row = self.rows.row(at);
                draws.push(row_error(match request.settings().get_logprobs().or(report(step)) {
                    None => sampler.sample(row, request).map(|token| (token, None)),
                    Some(report) => (sampler.sample_with_logprobs(row, request, report))
                        .map(|(token, logprobs)| (token, Some(bits(logprobs)))),
                }));
            }
        }
        Transcript { distributions, kept, draws }
    }

    fn on_device(&self, device: &Device) -> Transcript {
        let builder = self.rows.builder();
        let builder =
            self.shape.map_or(builder, |(blocks, warps)| builder.launch_shape(blocks, warps));
        let mut stand = Stand::built(builder, device, &self.rows, &self.requests);
        let mut transcript = Transcript {
            distributions: stand.distributions(),
            kept: stand.kept(),
            draws: Vec::new(),
        };
        for step in 0..self.steps {
            let draws =
                stand.draw(|batch| report(step).into_iter().fold(batch, |b, r| b.logprobs(r)));
            let draws = draws.iter().map(|draw| Ok((draw.token()?, draw.logprobs().map(bits))));
            transcript.draws.extend(draws);
        }
        stand.sampler.check_guards().unwrap();
        transcript
    }

    /// Returns how many tokens were compared.
    fn check(&self, devices: &[Device]) -> u64 {
        let mut samplers = cpu_samplers(self.rows.vocabulary);
        let expected = self.on_cpu(samplers.next().unwrap());
        let on_cpus = samplers.map(|sampler| (format!("{sampler:?}"), self.on_cpu(sampler)));
        let on_devices =
            devices.iter().map(|device| (format!("{device:?}"), self.on_device(device)));
        for (path, actual) in on_cpus.chain(on_devices) {
            let (count, vocabulary) = (self.rows.count, self.rows.vocabulary);
            let context = |row: usize| {
                let settings = self.requests[row].settings();
                format!(
                    "{path}, {vocabulary} tokens, shape {:?}, row {row}, {settings:?}",
                    self.shape
                )
            };
            assert_eq!(actual.draws.len(), expected.draws.len());
            for (at, (actual, expected)) in actual.draws.iter().zip(&expected.draws).enumerate() {
                assert_eq!(actual, expected, "step {}, {}", at / count, context(at % count));
            }
            for (at, (actual, expected)) in actual.kept.iter().zip(&expected.kept).enumerate() {
                assert_eq!(actual, expected, "kept, {}", context(at / vocabulary.div_ceil(32)));
            }
            for (at, (actual, expected)) in
                actual.distributions.iter().zip(&expected.distributions).enumerate()
            {
                assert_eq!(
                    actual,
                    expected,
                    "id {}, {}",
                    at % vocabulary,
                    context(at / vocabulary)
                );
            }
        }
        expected.draws.iter().flatten().count() as u64
    }
}

on_every_backend! {
    fn random_rows_and_settings_agree_with_the_reference(rig) {
        for (seed, vocabulary) in (0..).zip([1, 2, 31, 511, 512, 513, 1025, 2048, 5000, 16_900]) {
            Round::new(seed, vocabulary, 24, 5).check(&[rig.device().clone()]);
        }
    }

    // Small enough for compute-sanitizer's racecheck, with a row for each way to finish a draw.
    fn each_kind_of_draw_agrees_in_one_block_and_in_several(rig) {
        let mut rng = Rng::with_seed(3);
        let (spread, equal) = ((0..3000).map(|_| 5.0 * rng.f32()).collect(), vec![0.0; 3000]);
        let base = Settings::new().frequency_penalty(0.2);
        let cases: [(&Vec<f32>, _); 10] = [
            (&spread, Settings::new()),
            (&spread, base.temperature(0.0)),
            (&spread, base.top_p(0.4)),
            (&spread, Settings::new().top_p(1e-3).min_p(0.1)),
            (&spread, Settings::new().top_k(40).top_p(0.9)),
            (&spread, base.top_k(900).min_p(0.5)),
            (&equal, base.top_k(40)),
            (&spread, base.top_n_sigma(2.0).typical_p(0.8).top_p(0.9)),
            (&spread, base.top_k(40).xtc_probability(1.0).xtc_threshold(0.025)),
            (&spread, base.top_p(0.9).dry_multiplier(1.0).logprobs(Some(Report::Raw(5)))),
        ];
        for shape in [Some((1, 5)), Some((4, 4))] {
            let requests = cases.map(|(_, settings)| request(settings).with_history(&[7; 9], 0)).to_vec();
            let rows = Rows::new(&cases.map(|(row, _)| row));
            Round { rows, requests, steps: 2, shape }.check(&[rig.device().clone()]);
        }
    }

    // A warp with many chunks has the next one's marks and counts in flight while it edits one.
    fn long_penalised_rows_agree_with_the_reference(rig) {
        let rng = &mut Rng::with_seed(4);
        for (dtype, shape) in [(DType::F32, (1, 4)), (DType::BF16, (2, 4)), (DType::F16, (1, 5))] {
            let rows: Vec<_> = (0..6).map(|_| random::logits(rng, 35_000)).collect();
            let mut penalised = |_| {
                let settings = random::settings(rng, 35_000).penalty_window(usize::MAX);
                let history = random::tokens(rng, 35_000, 2000);
                request(settings.repetition_penalty(0.8).presence_penalty(0.5))
                    .with_history(&history, 500)
            };
            let requests = (0..6).map(&mut penalised).collect();
            Round { rows: Rows::stored_as(&rows, dtype, 0), requests, steps: 4, shape: Some(shape) }
                .check(&[rig.device().clone()]);
        }
    }

    // The fast paths settle top-p from estimates, which must never overrule the exact test.
    fn a_proposal_on_the_edge_of_top_p_agrees_with_the_reference(rig) {
        let rng = &mut Rng::with_seed(5);
        let (mut rows, mut requests) = (Vec::new(), Vec::new());
        let mut sampler = CpuSampler::new(6000).unwrap();
        while rows.len() < 160 {
            let logits = random::logits(rng, 6000);
            let settings = Settings::new().seed(rng.u64(..)).temperature(0.3 + rng.f32());
            let mut shares = vec![0.0; 6000];
            let Ok(proposal) = sampler.peek(&logits, &request(settings)) else { continue };
            sampler.distribution(&logits, &request(settings), &mut shares).unwrap();
            let rank = |id: usize| (-logits[id], id);
            let before = (0..6000).filter(|&id| rank(id) < rank(proposal as usize));
            let before: f64 = before.map(|id| f64::from(shares[id])).sum();
            for nudge in [-4e-5, -3e-6, -1e-7, 0.0, 1e-7, 3e-7, 3e-6, 4e-5] {
                let p = (before * (1.0 + nudge)).clamp(1e-30, 1.0);
                rows.push(logits.clone());
                requests.push(request(settings.top_p(p as f32)));
            }
        }
        Round { rows: Rows::new(&rows), requests, steps: 1, shape: None }
            .check(&[rig.device().clone()]);
    }

    fn rows_too_long_for_shared_memory_agree_with_the_reference(rig) {
        Round::new(7, 530_001, 3, 2).check(&[rig.device().clone()]);
    }
}

fn both_gpu_builds() -> [Device; 2] {
    [Rig::gpu().device().clone(), Rig::gpu_sm80().device().clone()]
}

/// Rounds of many sizes, on every core, until a million tokens have been compared.
fn a_million_draws_agree(devices: &[Device]) {
    let (next, compared) = (AtomicU64::new(1000), AtomicU64::new(0));
    let work = || {
        while compared.load(Ordering::Relaxed) < 1_000_000 {
            let seed = next.fetch_add(1, Ordering::Relaxed);
            let size = |sizes| Rng::with_seed(!seed).usize(sizes);
            let round = match seed % 8 {
                0 => Round::new(seed, [32_000, 50_257, 128_256, 262_144][size(0..4)], 12, 6),
                1 => Round::new(seed, size(4000..20_000), 64, 24),
                _ => Round::new(seed, size(1..1200), 160, 80),
            };
            compared.fetch_add(round.check(devices), Ordering::Relaxed);
        }
    };
    thread::scope(|scope| {
        (0..thread::available_parallelism().unwrap().get()).for_each(|_| drop(scope.spawn(work)));
    });
}

#[test]
#[ignore = "takes two minutes of one core"]
fn a_million_draws_agree_on_the_cpu() {
    a_million_draws_agree(&[Device::cpu()]);
}

#[test]
#[ignore = "needs a GPU"]
fn a_million_draws_agree_on_both_gpu_builds() {
    a_million_draws_agree(&both_gpu_builds());
}

#[test]
#[ignore = "needs a GPU"]
fn the_largest_vocabulary_agrees_on_both_gpu_builds() {
    let mut rng = Rng::with_seed(1);
    let spread: Vec<f32> = (0..MAX_VOCABULARY).map(|_| 8.0 * rng.f32()).collect();
    let cases = [
        (&spread, Settings::new().top_p(0.9)),
        (&spread, Settings::new().top_k(MAX_VOCABULARY / 2).top_p(1e-6)),
        (&vec![1.0; MAX_VOCABULARY], Settings::new().top_p(0.5)),
    ];
    thread::scope(|scope| {
        for (logits, settings) in cases {
            let (rows, requests) = (Rows::new(&[logits]), vec![request(settings)]);
            scope.spawn(move || {
                Round { rows, requests, steps: 1, shape: None }.check(&both_gpu_builds())
            });
        }
    });
}
