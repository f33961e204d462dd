//! The log-probabilities and ranks of given tokens.

use fastrand::Rng;
use memra_core::testing::{Rig, on_every_backend};
use memra_core::{DType, Device};
use memra_sampler::{Report, RowError, Score, Scorer, Scoring, Settings};

use crate::fixture::{Rows, Stand, cpu_samplers, request, row_error, upload};
use crate::random;

/// So that NaN compares, whatever its payload.
fn bits(score: Score) -> (Option<u32>, u32) {
    ((!score.logprob.is_nan()).then_some(score.logprob.to_bits()), score.rank)
}

fn agrees_with_every_cpu_path(device: &Device, seed: u64, vocabulary: usize, count: usize) {
    let (rng, stream) = (&mut Rng::with_seed(seed), device.stream().unwrap());
    let rows = random::rows(rng, vocabulary, count);
    let (each, top_n) = (random::one_of(rng, &[1, 1, 3, 40]), random::one_of(rng, &[0, 5, 256]));
    let (tokens, temperature) = (random::tokens(rng, vocabulary, count * each), 0.5 + rng.f32());
    let (resident, on_device) = (rows.upload(&stream), upload(&tokens, &stream));
    let builder = Scorer::builder(vocabulary).padded_to(resident.logits().shape()[1]);
    let mut scorer =
        builder.max_rows(count).max_tokens(each).max_logprobs(256).build(&stream).unwrap();
    let scoring =
        Scoring::new(resident.logits(), on_device.view(DType::U32, &[count, each]).unwrap());
    let scoring = resident.masks().into_iter().fold(scoring, Scoring::masks);
    let ticket = scorer.score(scoring.top(top_n).temperature(temperature), &stream).unwrap();
    let scores = ticket.wait().unwrap();
    assert_eq!(scores.len(), count);

    let logprobs = scorer.logprobs().download::<f32>(&stream).unwrap();
    let ranks = scorer.ranks().download::<u32>(&stream).unwrap();
    let left: Vec<_> = (logprobs.iter().zip(ranks))
        .map(|(logprob, rank)| ((!logprob.is_nan()).then_some(logprob.to_bits()), rank))
        .collect();
    for mut cpu in cpu_samplers(vocabulary) {
        for (at, (actual, tokens)) in scores.iter().zip(tokens.chunks(each)).enumerate() {
            let expected = row_error(cpu.score(rows.row(at), tokens, temperature));
            let expected = expected.map(|scores| scores.map(bits).collect::<Vec<_>>());
            assert_eq!(actual.map(|row| row.scores().map(bits).collect()), expected, "{seed}");
            assert_eq!(left[at * each..][..each], expected.unwrap_or(vec![(None, 0); each]));
            let Ok(actual) = actual else { continue };
            let mut request = request(Settings::new().temperature(temperature));
            let drawn =
                cpu.sample_with_logprobs(rows.row(at), &mut request, Report::Processed(top_n));
            assert!(actual.top().eq(drawn.unwrap().1.top()), "{seed}");
        }
    }
    scorer.check_guards().unwrap();
}

on_every_backend! {
    fn scores_agree_with_every_cpu_path(rig) {
        for (seed, vocabulary) in (0..).zip([1, 2, 33, 511, 512, 513, 2000, 5001, 9000, 20_000]) {
            agrees_with_every_cpu_path(rig.device(), seed, vocabulary, 20);
        }
        agrees_with_every_cpu_path(rig.device(), 10, 330_000, 2);
        agrees_with_every_cpu_path(rig.device(), 11, 40, 3000);
    }

    fn scores_match_a_softmax_in_f64_and_a_bad_row_spoils_no_other(rig) {
        let (mut rng, stream) = (Rng::with_seed(1), rig.device().stream().unwrap());
        let logits: Vec<f32> = (0..3000).map(|_| rng.u8(..) as f32 / 16.0).collect();
        let resident = Rows::new(&[&logits, &vec![f32::NAN; 3000], &logits]).upload(&stream);
        let tokens = upload(&[1234i32, 0, -100], &stream);
        let mut scorer = Scorer::builder(3000).max_rows(3).build(&stream).unwrap();
        let scoring = Scoring::new(resident.logits(), tokens.view(DType::I32, &[3]).unwrap());
        let scores = scorer.score(scoring, &stream).unwrap().wait().unwrap();
        let score = |row| scores.get(row).unwrap().map(|row| row.score());

        let total: f64 = logits.iter().map(|&logit| f64::from(logit).exp()).sum();
        let mut ids: Vec<usize> = (0..3000).collect();
        ids.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
        let Score { logprob, rank, .. } = score(0).unwrap();
        assert!((f64::from(logprob) - (f64::from(logits[1234]) - total.ln())).abs() < 5e-6);
        assert_eq!(ids[rank as usize - 1], 1234);
        assert_eq!(score(1), Err(RowError::NotFinite));
        assert_eq!(score(2).map(bits), Ok((None, 0)));
    }

    fn scoring_under_a_draws_kept_set_gives_its_processed_logprob(rig) {
        let rows = Rows::new(&[(0..900).map(|id| (id as f32).sin() * 5.0).collect::<Vec<_>>()]);
        let settings = Settings::new().temperature(0.7).top_p(0.8);
        let mut stand = Stand::new(rig.device(), &rows, &[request(settings)]);
        let kept = upload(&stand.kept(), &stand.stream);
        let draws = stand.draw(|batch| batch.logprobs(Report::Processed(0)));
        let mut scorer = Scorer::builder(900).max_rows(1).build(&stand.stream).unwrap();
        let scoring = Scoring::new(stand.resident.logits(), stand.sampler.tokens());
        let scoring = scoring.temperature(0.7).masks(kept.view(DType::U32, &[29]).unwrap());
        let scores = scorer.score(scoring, &stand.stream).unwrap().wait().unwrap();
        let drawn = draws.get(0).unwrap().logprobs().unwrap().chosen();
        assert!((scores.get(0).unwrap().unwrap().score().logprob - drawn).abs() < 1e-5);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn one_graph_draws_tokens_and_ranks_them_on_the_gpu() {
    let rows = Rows::new(&[[2.0, 1.0, 0.0]]);
    let in_turn = request(Settings::new().temperature(0.0).presence_penalty(9.0));
    let Stand { stream, mut sampler, resident, .. } =
        Stand::new(Rig::gpu().device(), &rows, &[in_turn]);
    let mut scorer = Scorer::builder(3).max_rows(1).build(&stream).unwrap();
    let step = || {
        sampler.queue(resident.batch(), &stream)?;
        scorer.queue(Scoring::new(resident.logits(), sampler.tokens()), &stream)
    };
    let graph = stream.capture(step).unwrap();
    for rank in 1..=3 {
        // SAFETY: the sampler, the scorer and the rows outlive the wait below.
        unsafe { stream.replay(&graph) }.unwrap();
        let scores = scorer.read().unwrap().wait().unwrap();
        assert_eq!(scores.get(0).unwrap().unwrap().score().rank, rank);
    }
}
