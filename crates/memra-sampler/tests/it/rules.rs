//! The rules of a single draw, on every path at once.

use fastrand::Rng;
use memra_core::DType;
use memra_core::testing::on_every_backend;
use memra_sampler::{Batch, CpuSampler, Report, RowError, Sampler, Settings};

use crate::fixture::{INF, Rows, Stand, cpu_samplers, everywhere, request, row_error};
use crate::random;

const BASE: Settings = Settings::new();

fn assert_close(actual: &[f32], weights: &[f32]) {
    let total: f32 = weights.iter().sum();
    for (actual, expected) in actual.iter().zip(weights.iter().map(|weight| weight / total)) {
        assert!((actual - expected).abs() <= 1e-6 * expected, "{actual} is not {expected}");
    }
}

/// The seed whose random word `index` at position 0 is `word`: SplitMix64 run backwards.
fn seed_for(word: u64, index: u64) -> u64 {
    const GAMMA: u64 = 0x9E37_79B9_7F4A_7C15;
    let unmix = |z: u64| {
        let z = (z ^ z >> 31 ^ z >> 62).wrapping_mul(0x3196_42B2_D24D_8EC3);
        let z = (z ^ z >> 27 ^ z >> 54).wrapping_mul(0x96DE_1B17_3F11_9089);
        z ^ z >> 30 ^ z >> 60
    };
    unmix(unmix(unmix(word).wrapping_sub((index + 1).wrapping_mul(GAMMA)))).wrapping_sub(GAMMA)
}

#[test]
fn a_filter_that_keeps_everything_moves_no_token() {
    let logits: Vec<f32> = (0..100).map(|id| id as f32 / 50.0).collect();
    for mut sampler in cpu_samplers(logits.len()) {
        let mut draw = |settings| {
            let mut request = request(settings);
            [(); 8].map(|()| sampler.sample(&logits, &mut request).unwrap())
        };
        assert_eq!([BASE.top_k(100), BASE.top_k(101)].map(&mut draw), [draw(BASE); 2]);
    }
}

#[test]
fn an_unfiltered_report_keeps_the_tail_and_totals_the_chunks() {
    for mut sampler in cpu_samplers(2) {
        let (row, report) = ([0.0f32, -20.0], Report::Processed(2));
        let (_, logprobs) = sampler.sample_with_logprobs(&row, &mut request(BASE), report).unwrap();
        // A chunk's sum is an f32, to which the second token adds nothing.
        assert_eq!(logprobs.top().collect::<Vec<_>>(), [(0, 0.0), (1, -20.0)]);
    }
}

on_every_backend! {
    fn nan_or_infinity_alone_fails_a_row_on_every_path(rig) {
        for bad in [f32::NAN, -f32::NAN, INF] {
            let drawn = everywhere(rig.device(), &Rows::new(&[[1.0, bad]]), &request(BASE));
            assert_eq!(drawn, Err(RowError::NotFinite));
        }
    }

    fn penalties_over_an_empty_window_need_no_history(rig) {
        let mut sampler = Sampler::builder(2).build(&rig.device().stream().unwrap()).unwrap();
        let mut load = |window| {
            sampler.load(0, &request(BASE.presence_penalty(1.0).penalty_window(window))).is_ok()
        };
        assert_eq!((load(0), load(1)), (true, false));
    }

    fn filters_cut_where_the_rules_say(rig) {
        let ln = |weights: &[f32]| weights.iter().map(|weight| weight.ln()).collect::<Vec<_>>();
        let cases: [(Vec<f32>, Settings, &[f32]); 11] = [
            (vec![-0.0, 0.0, 0.0], BASE.top_k(2), &[1.0, 1.0, 0.0]),
            (vec![1.0, 3.0, 3.0], BASE.temperature(0.0), &[0.0, 1.0, 0.0]),
            (vec![0.0; 3], BASE.top_k(usize::MAX), &[1.0; 3]),
            (vec![0.0, -INF, 0.0, -INF], BASE.top_k(3), &[1.0, 0.0, 1.0, 0.0]),
            (vec![0.0; 4], BASE.top_p(0.5), &[1.0, 1.0, 0.0, 0.0]),
            (vec![0.0; 5], BASE.top_p(0.2), &[1.0, 0.0, 0.0, 0.0, 0.0]),
            (vec![1.0, 3.0, 2.0], BASE.top_p(1e-45), &[0.0, 1.0, 0.0]),
            (ln(&[4.0, 3.0, 2.0, 1.0]), BASE.top_k(2).top_p(0.5), &[1.0, 0.0, 0.0, 0.0]),
            (ln(&[50.0, 30.0, 12.0, 8.0]), BASE.min_p(0.3).top_p(0.6), &[5.0, 3.0, 0.0, 0.0]),
            (vec![2.0, 1.0, 2.0], BASE.min_p(1.0), &[1.0, 0.0, 1.0]),
            (vec![9.0, -INF, -9.0], BASE.temperature(INF), &[1.0, 0.0, 1.0]),
        ];
        for (logits, settings, weights) in cases {
            let drawn = everywhere(rig.device(), &Rows::new(&[logits]), &request(settings));
            assert_close(&drawn.unwrap().1, weights);
        }
    }

    fn bias_comes_before_repetition_and_the_prompt_is_exempt_from_the_rest(rig) {
        let settings = BASE.repetition_penalty(2.0).frequency_penalty(0.25).presence_penalty(0.5);
        let request =
            request(settings.penalty_window(7)).with_history(&[4, 0, 1, 1, 2, 2, 99, 2], 3);
        let request = request.with_bias([(0, 9.0), (0, -3.0), (3, -INF)]).unwrap();
        let rows = Rows::new(&[[2.0, 2.0, 2.0, f32::NAN, 2.0]]);
        let logits = [-2.0, 1.0 - 0.25 - 0.5, 1.0 - 0.75 - 0.5, -INF, 2.0];
        assert_close(&everywhere(rig.device(), &rows, &request).unwrap().1, &logits.map(f32::exp));
    }

    fn a_bad_or_greedy_row_affects_no_other(rig) {
        let good: Vec<f32> = (0..1500).map(|id| (id % 97) as f32 / 30.0).collect();
        let with = |value| (0..1500).map(|id| if id == 1400 { value } else { good[id] }).collect();
        let logits =
            [with(f32::NAN), good.clone(), vec![-INF; 1500], with(INF), with(5.0), good.clone()];
        let mut requests = vec![request(BASE.top_p(0.9)); 5];
        requests[4] = request(BASE.temperature(0.0));
        let mut stand = Stand::new(rig.device(), &Rows::new(&logits), &requests);
        let mut cpu = CpuSampler::new(1500).unwrap();
        for _ in 0..3 {
            use RowError::{EmptySlot, NotFinite, NothingAllowed};
            let alone = cpu.sample(&good, &mut requests[1]).unwrap();
            let expected = [
                Err(NotFinite),
                Ok(alone),
                Err(NothingAllowed),
                Err(NotFinite),
                Ok(1400),
                Err(EmptySlot),
            ];
            assert_eq!(stand.step(), expected);
            let on_device = stand.sampler.tokens().download::<u32>(&stand.stream).unwrap();
            assert_eq!(on_device, expected.map(|token| token.unwrap_or(0)));
        }
        // A row that failed is still at position 0.
        stand.resident = Rows::new(&[&good]).upload(&stand.stream);
        assert_eq!(stand.step(), [Ok(requests[1].history()[0])]);
    }

    fn a_token_depends_on_no_slot_neighbour_padding_or_launch_shape(rig) {
        let rng = &mut Rng::with_seed(2);
        let logits: Vec<f32> = (0..7001).map(|_| 6.0 * rng.f32()).collect();
        let ours = request(BASE.seed(77).top_p(0.8)).at(12);
        let alone = row_error(CpuSampler::new(7001).unwrap().peek(&logits, &ours));
        for (count, padding, blocks, warps) in
            [(1, 0, 1, 4), (5, 3, 16, 7), (9, 167, 2, 16), (40, 1, 4, 8)]
        {
            let (row, slot) = (rng.usize(..count), rng.usize(..count));
            let mut rows: Vec<_> = (0..count).map(|_| random::logits(rng, 7001)).collect();
            let mut requests: Vec<_> = (0..count).map(|_| random::any_request(rng, 7001)).collect();
            (rows[row], requests[slot]) = (logits.clone(), ours.clone());
            let rows = Rows::stored_as(&rows, DType::F32, padding);
            let mut stand = Stand::built(
                rows.builder().launch_shape(blocks, warps),
                rig.device(),
                &rows,
                &requests,
            );
            let mut order: Vec<_> = (0..count).collect();
            order.swap(row, slot);
            stand.sampler.arrange(&order[..=row]).unwrap();
            assert_eq!(stand.step()[row], alone);
        }
    }

    fn random_bits_of_all_zeros_or_all_ones_draw_the_first_or_last_token_with_mass(rig) {
        // Between masked tokens and tokens with no mass, in two chunks and in one.
        for (first, last) in [(600, 1400), (600, 700)] {
            let mut logits: Vec<f32> = (0..2100).map(|id| [-INF, -80.0][id % 2]).collect();
            (logits[first], logits[last]) = (0.0, 0.0);
            let (rows, proposal) = (Rows::new(&[logits]), u64::from(last == 700));
            for (settings, index) in [(BASE, proposal), (BASE.top_k(9), 64), (BASE.top_k(900), 64)]
            {
                for (word, expected) in [(0, first), (u64::MAX, last)] {
                    let request = request(settings.seed(seed_for(word, index)));
                    assert_eq!(
                        everywhere(rig.device(), &rows, &request).unwrap().0,
                        expected as u32
                    );
                }
            }
        }
    }

    fn half_precision_at_a_tiny_temperature_gives_the_argmax(rig) {
        let logits = [60_000.0, 11.06, 60_032.0, -65_504.0];
        for settings in [BASE.temperature(1e-4), BASE.temperature(1e-40).top_p(0.99)] {
            let rows = Rows::stored_as(&[logits], DType::F16, 0);
            let drawn = everywhere(rig.device(), &rows, &request(settings));
            assert_eq!(drawn, Ok((2, vec![0.0, 0.0, 1.0, 0.0])));
        }
    }

    fn a_raw_pointer_draws_like_a_view_and_the_logits_are_not_modified(rig) {
        let logits: Vec<f32> = (0..1200).map(|id| (id % 13) as f32).collect();
        let penalised = request(BASE.repetition_penalty(3.0)).with_history(&[12, 25], 0);
        let rows = Rows::new(&[&logits[..600], &logits[600..]]);
        let mut stand = Stand::new(rig.device(), &rows, &[penalised.clone(), penalised]);
        let address = stand.resident.logits().address();
        // SAFETY: the rows outlive the wait.
        let raw = unsafe { Batch::from_raw(rig.device(), address, DType::F32, [2, 600], 600) };
        let draws = stand.sampler.sample(raw.peek(), &stand.stream).unwrap().wait().unwrap();
        assert_eq!(draws.tokens().collect::<Vec<_>>(), stand.step());
        assert_eq!(stand.resident.logits().download::<f32>(&stand.stream).unwrap(), logits);
    }
}
