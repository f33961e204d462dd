//! Speculative verification gives what plain decoding would have drawn.

use std::collections::BTreeSet;

use fastrand::Rng;
use memra_core::DType;
use memra_core::testing::on_every_backend;
use memra_sampler::{CpuPath, CpuSampler, Report, RowError, Settings};

use crate::fixture::{Rows, Stand, bits, request, row_error, upload};
use crate::random;

const DRAFTS: usize = 4;
const REQUESTS: usize = 16;

on_every_backend! {
    fn verification_matches_drawing_one_token_at_a_time(rig) {
        let mut lengths_seen = BTreeSet::new();
        for (seed, vocabulary) in (0..).zip([5, 9, 700, 2100]) {
            let rng = &mut Rng::with_seed(seed);
            let rows = random::rows(rng, vocabulary, REQUESTS * (DRAFTS + 1));
            let mut requests: Vec<_> =
                (0..REQUESTS).map(|_| random::any_request(rng, vocabulary)).collect();
            for request in &mut requests[..REQUESTS / 2] {
                let settings = request.settings().repetition_penalty(1.5).frequency_penalty(-0.4);
                request.configure(settings.penalty_window(rng.usize(1..8))).unwrap();
            }
            let builder =
                rows.builder().slots(REQUESTS).max_drafts(DRAFTS).launch_shape(1 << seed, 4);
            let mut stand = Stand::built(builder, rig.device(), &rows, &requests);
            let mut plain = CpuSampler::with_path(vocabulary, CpuPath::Scalar).unwrap();
            let mut fast = CpuSampler::new(vocabulary).unwrap();

            for _ in 0..4 {
                // Drafts that are right up to a random point, by decoding a copy of each request.
                let (mut drafts, mut expected) = (Vec::new(), Vec::new());
                for (at, request) in requests.iter_mut().enumerate() {
                    let own: Vec<_> =
                        (0..=DRAFTS).map(|step| rows.row(at * (DRAFTS + 1) + step)).collect();
                    let (mut decoded, mut steps) = (request.clone(), Vec::new());
                    for &row in &own[..=rng.usize(..=DRAFTS)] {
                        let drawn =
                            plain.sample_with_logprobs(row, &mut decoded, Report::Processed(2));
                        steps.push(
                            row_error(drawn).map(|(token, logprobs)| (token, bits(logprobs))),
                        );
                        if steps.last().unwrap().is_err() {
                            break;
                        }
                    }
                    let (accepted, last) =
                        (steps.len() - 1, steps.last().unwrap().clone().map(|(token, _)| token));
                    let mut draft: Vec<u32> =
                        steps[..accepted].iter().flatten().map(|step| step.0).collect();
                    draft.resize(DRAFTS, if rng.bool() { u32::MAX } else { last.unwrap_or(0) ^ 1 });

                    let before = request.history().to_vec();
                    let verified = row_error(fast.verify(&own, &draft, request));
                    assert_eq!(
                        verified.map(|v| (v.accepted, v.token)),
                        last.map(|token| (accepted, token))
                    );
                    assert_eq!(
                        request.history(),
                        if last.is_ok() { decoded.history() } else { &before }
                    );
                    drafts.extend(draft);
                    expected.push(steps);
                }

                let drafts = upload(&drafts, &stand.stream);
                let batch = stand
                    .resident
                    .batch()
                    .drafts(drafts.view(DType::U32, &[REQUESTS, DRAFTS]).unwrap());
                let draws =
                    stand.sampler.sample(batch.logprobs(Report::Processed(2)), &stand.stream);
                let draws = draws.unwrap().wait().unwrap();
                let tokens = stand.sampler.tokens().download::<u32>(&stand.stream).unwrap();
                let accepted = stand.sampler.accepted().download::<u32>(&stand.stream).unwrap();
                for (at, steps) in expected.into_iter().enumerate() {
                    let draw = draws.get(at).unwrap();
                    assert_eq!([draw.accepted(), accepted[at] as usize], [steps.len() - 1; 2]);
                    assert_eq!(
                        draw.token(),
                        steps[draw.accepted()].clone().map(|(token, _)| token)
                    );
                    assert_eq!(tokens[at], draw.token().unwrap_or(0));
                    for (step, expected) in steps.into_iter().enumerate() {
                        assert_eq!(
                            draw.logprobs_at(step).map(bits),
                            expected.ok().map(|(_, bits)| bits)
                        );
                    }
                    lengths_seen.insert(draw.accepted());
                }
            }
            stand.sampler.check_guards().unwrap();
        }
        assert_eq!(lengths_seen.len(), DRAFTS + 1);
    }

    fn a_bad_row_matters_only_if_decoding_would_have_reached_it(rig) {
        let rows = Rows::new(&[[0.0, 9.0], [f32::NAN; 2]].repeat(2));
        let greedy = request(Settings::new().temperature(0.0));
        let mut stand = Stand::built(
            rows.builder().max_drafts(1),
            rig.device(),
            &rows,
            &[greedy.clone(), greedy],
        );
        let drafts = upload(&[0i32, 1], &stand.stream);
        let batch = stand.resident.batch().drafts(drafts.view(DType::I32, &[2, 1]).unwrap());
        let draws = stand.sampler.sample(batch, &stand.stream).unwrap().wait().unwrap();
        assert!(draws.tokens().eq([Ok(1), Err(RowError::NotFinite)]));
    }
}
