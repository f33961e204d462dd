//! Rejection sampling and trees of drafts: what each mode draws, and how much it accepts.

use std::collections::BTreeSet;

use fastrand::Rng;
use memra_core::testing::{Rig, on_every_backend};
use memra_core::{DType, Device};
use memra_sampler::{
    Acceptance, CpuPath, CpuSampler, Drafts, Draws, Report, Request, Row, RowError, Settings,
};

use crate::distribution::assert_follows;
use crate::fixture::{Rows, Stand, bits, reference_distribution, request, row_error, upload};
use crate::random;

const REJECTION: Settings = Settings::new().acceptance(Acceptance::Rejection);

/// Every request's drafts, end to end.
#[derive(Default)]
struct Speculation {
    tokens: Vec<u32>,
    parents: Vec<i32>,
    probabilities: Vec<f32>,
}

impl Speculation {
    fn push(&mut self, token: u32, parent: i32, probabilities: &[f32]) {
        self.tokens.push(token);
        self.parents.push(parent);
        self.probabilities.extend(probabilities);
    }

    fn of(&self, request: usize, each: usize) -> Drafts<'_> {
        let width = each * self.probabilities.len() / self.tokens.len();
        Drafts::new(&self.tokens[request * each..][..each])
            .tree(&self.parents[request * each..][..each])
            .probabilities(&self.probabilities[request * width..][..width])
    }

    /// With `replayed`, the verification goes through a CUDA graph.
    fn verify_on(&self, stand: &mut Stand, each: usize, replayed: bool) -> Draws {
        let (stream, count) = (&stand.stream, self.tokens.len());
        let (tokens, parents) = (upload(&self.tokens, stream), upload(&self.parents, stream));
        let (q, width) = (upload(&self.probabilities, stream), self.probabilities.len() / count);
        let batch = (stand.resident.batch().logprobs(Report::Processed(2)))
            .drafts(tokens.view(DType::U32, &[count / each, each]).unwrap())
            .tree(parents.view(DType::I32, &[count / each, each]).unwrap())
            .draft_probabilities(q.view(DType::F32, &[count, width]).unwrap());
        if !replayed {
            return stand.sampler.sample(batch, stream).unwrap().wait().unwrap();
        }
        let graph = stream.capture(|| stand.sampler.queue(batch, stream)).unwrap();
        // SAFETY: the sampler and the batch's memory outlive the wait below.
        unsafe { stream.replay(&graph) }.unwrap();
        stand.sampler.read().unwrap().wait().unwrap()
    }
}

/// Adds a random tree, whose drafts are drawn from something near each row's own distribution.
fn draft_near(rng: &mut Rng, rows: &Rows, first_row: usize, of: &Request, into: &mut Speculation) {
    let mut after = vec![of.clone()];
    for draft in 0..EACH {
        let any = rng.usize(..=draft);
        let at = random::one_of(rng, &[draft, any]);
        let mut q = reference_distribution(rows, first_row + at, &after[at]);
        let noise = random::one_of(rng, &[1e-3, 0.5, 4.0]) / q.len() as f32;
        q.iter_mut().for_each(|share| *share = *share * (0.5 + rng.f32()) + noise);
        let total: f32 = q.iter().sum();
        q.iter_mut().for_each(|share| *share /= total);
        let mut point = rng.f32();
        let passed = q.iter().position(|share| {
            point -= share;
            point < 0.0
        });
        let token = passed.filter(|_| rng.u8(..12) > 0).map_or(u32::MAX, |id| id as u32);
        into.push(token, at as i32 - 1, &q);
        after.push(after[at].clone());
        after[draft + 1].push(&[token]);
    }
}

const EACH: usize = 6;

fn random_trees_agree_with_the_cpu(device: &Device, replayed: bool) {
    const REQUESTS: usize = 12;
    let mut lengths_seen = BTreeSet::new();
    for (seed, vocabulary) in (0..).zip([4, 9, 700, 2100]) {
        let rng = &mut Rng::with_seed(seed);
        let rows = random::rows(rng, vocabulary, REQUESTS * (EACH + 1));
        let mut requests: Vec<_> =
            (0..REQUESTS).map(|_| random::any_request(rng, vocabulary)).collect();
        for request in &mut requests[REQUESTS / 3..] {
            request.configure(request.settings().acceptance(Acceptance::Rejection)).unwrap();
        }
        let builder = rows.builder().slots(REQUESTS).max_drafts(EACH).launch_shape(1 << seed, 4);
        let mut stand = Stand::built(builder, device, &rows, &requests);
        let mut plain = CpuSampler::with_path(vocabulary, CpuPath::Scalar).unwrap();
        for _ in 0..3 {
            let mut speculation = Speculation::default();
            for (at, request) in requests.iter().enumerate() {
                draft_near(rng, &rows, at * (EACH + 1), request, &mut speculation);
            }
            let draws = speculation.verify_on(&mut stand, EACH, replayed);
            let paths = stand.sampler.paths().download::<u32>(&stand.stream).unwrap();
            for (at, (draw, request)) in draws.iter().zip(&mut requests).enumerate() {
                let own: Vec<_> = (0..=EACH).map(|row| rows.row(at * (EACH + 1) + row)).collect();
                let mut before = request.clone();
                let verified =
                    row_error(plain.verify_drafts(&own, speculation.of(at, EACH), request));
                assert_eq!(draw.token(), verified.map(|verified| verified.token), "{seed} {at}");
                let Ok(verified) = verified else { continue };
                let (path, tokens): (Vec<_>, Vec<_>) = draw.path().unzip();
                assert_eq!(
                    (path.len(), path.last()),
                    (verified.accepted, verified.last_draft.as_ref())
                );
                assert!(path.iter().zip(&paths[at * EACH..]).all(|(&a, &b)| a == b as usize));

                // Each step reports its token under the target's own row, in either mode.
                let visited = [0].into_iter().chain(path.iter().map(|draft| draft + 1));
                let tokens = tokens.into_iter().chain([verified.token]);
                for (step, (row, token)) in visited.zip(tokens).enumerate() {
                    let (actual, report) = (draw.logprobs_at(step).unwrap(), Report::Processed(2));
                    let drawn = plain.sample_with_logprobs(own[row], &mut before.clone(), report);
                    assert_eq!(bits(actual).1, bits(drawn.unwrap().1).1, "{seed} {at} {step}");
                    let p = reference_distribution(&rows, at * (EACH + 1) + row, &before);
                    let error = actual.chosen().exp() - p[token as usize];
                    assert!(error.abs() < 1e-5, "{seed} {at} {step}: {error}");
                    before.push(&[token]);
                }
                assert_eq!(request.history(), before.history());
                lengths_seen.insert(verified.accepted);
            }
        }
        stand.sampler.check_guards().unwrap();
    }
    assert!(lengths_seen.len() > 3, "{lengths_seen:?}");
}

on_every_backend! {
    fn trees_in_both_modes_agree_with_the_cpu_in_one_batch(rig) {
        random_trees_agree_with_the_cpu(rig.device(), false);
    }

    fn bad_drafts_fail_their_own_request_alone(rig) {
        let cases = [
            (REJECTION, -1, [1.0, 0.0], Ok(0)),
            (REJECTION, 0, [1.0, 0.0], Err(RowError::DraftTree)),
            (Settings::new(), -2, [1.0, 0.0], Err(RowError::DraftTree)),
            (REJECTION, -1, [0.0, 1.0], Err(RowError::DraftProbabilities)),
            (REJECTION, -1, [0.9, 0.9], Err(RowError::DraftProbabilities)),
            (REJECTION, -1, [1.5, -0.5], Err(RowError::DraftProbabilities)),
            (REJECTION, -1, [1.0, f32::NAN], Err(RowError::DraftProbabilities)),
            (Settings::new(), -1, [f32::NAN; 2], Ok(0)),
        ];
        let (rows, mut speculation) = (Rows::new(&[[0.0, -99.0]; 16]), Speculation::default());
        cases.iter().for_each(|(_, parent, q, _)| speculation.push(0, *parent, q));
        let mut requests = cases.map(|case| request(case.0));
        let mut stand = Stand::built(rows.builder().max_drafts(1), rig.device(), &rows, &requests);
        assert!(speculation.verify_on(&mut stand, 1, false).tokens().eq(cases.map(|case| case.3)));
        let mut cpu = CpuSampler::new(2).unwrap();
        for (at, request) in requests.iter_mut().enumerate() {
            let verified = cpu.verify_drafts(&[rows.row(0); 2], speculation.of(at, 1), request);
            assert_eq!(row_error(verified).map(|verified| verified.token), cases[at].3);
            assert_eq!(request.position(), if cases[at].3.is_ok() { 2 } else { 0 });
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn trees_in_both_modes_agree_with_the_cpu_from_a_graph_on_the_gpu() {
    random_trees_agree_with_the_cpu(Rig::gpu().device(), true);
}

const TOKENS: usize = 12;
const TARGET: Settings = Settings::new().temperature(0.9).top_p(0.95);

/// A model whose logits depend on the last token. The draft model is the target with noise.
fn model(last: Option<&u32>, noise: f32) -> Vec<f32> {
    let mut rng = Rng::with_seed(last.map_or(99, |&token| token.into()));
    (0..TOKENS).map(|_| 3.0 * rng.f32() + noise * rng.f32()).collect()
}

/// How the draft model draws.
#[derive(Clone, Copy, Debug)]
enum Drafter {
    Independent,
    Greedy,
    TargetsSeed,
}

const CHAIN: &[i32] = &[-1, 0];
const TREE: &[i32] = &[-1, -1, -1, 0, 0, 1, 2];

/// A reply's first two tokens, and whether the first was an accepted draft.
fn speculate(
    cpu: &mut CpuSampler,
    target: Settings,
    drafter: Drafter,
    parents: &[i32],
) -> ([u32; 2], bool) {
    let (mut speculation, mut q) = (Speculation::default(), [0.0; TOKENS]);
    let mut histories = vec![vec![]];
    for (draft, &parent) in (1..).zip(parents) {
        let history: Vec<u32> = histories[(parent + 1) as usize].clone();
        let settings = match drafter {
            Drafter::Independent => target.seed(target.get_seed() + (draft << 32)),
            Drafter::Greedy => target.temperature(0.0),
            Drafter::TargetsSeed => target,
        };
        let (drafting, logits) =
            (request(settings).at(history.len() as u64), model(history.last(), 1.5));
        cpu.distribution(&logits, &drafting, &mut q).unwrap();
        let token = cpu.peek(&logits, &drafting).unwrap();
        speculation.push(token, parent, &q);
        histories.push([&history[..], &[token]].concat());
    }
    let logits: Vec<_> = histories.iter().map(|history| model(history.last(), 0.0)).collect();
    let (rows, mut request): (Vec<_>, _) =
        (logits.iter().map(Row::from).collect(), request(target));
    let verified =
        cpu.verify_drafts(&rows, speculation.of(0, parents.len()), &mut request).unwrap();
    if verified.accepted == 0 {
        cpu.sample(&model(request.history().last(), 0.0), &mut request).unwrap();
    }
    ([request.history()[0], request.history()[1]], verified.accepted > 0)
}

fn softmax(last: Option<&u32>, noise: f32) -> Vec<f32> {
    reference_distribution(&Rows::new(&[model(last, noise)]), 0, &request(TARGET))
}

/// Checks the joint distribution of two tokens, and returns the share of first drafts accepted.
fn follows_the_target(acceptance: Acceptance, drafter: Drafter, parents: &[i32]) -> f32 {
    const REPLIES: u64 = 12_000;
    let mut cpu = CpuSampler::new(TOKENS).unwrap();
    let (mut counts, mut accepted) = (vec![0; TOKENS * TOKENS], 0.0);
    for seed in 0..REPLIES {
        let target = TARGET.seed(seed).acceptance(acceptance);
        let ([first, second], was_draft) = speculate(&mut cpu, target, drafter, parents);
        counts[first as usize * TOKENS + second as usize] += 1;
        accepted += f32::from(was_draft);
        if acceptance == Acceptance::ExactMatch {
            let mut plain = request(target);
            assert_eq!(cpu.sample(&model(None, 0.0), &mut plain).unwrap(), first);
            assert_eq!(cpu.sample(&model(Some(&first), 0.0), &mut plain).unwrap(), second);
        }
    }
    let pairs = (0..).zip(softmax(None, 0.0)).flat_map(|(first, p)| {
        softmax(Some(&first), 0.0).into_iter().map(move |then| f64::from(p * then))
    });
    let expected: Vec<_> = pairs.enumerate().filter(|pair| pair.1 > 0.0).collect();
    assert_follows(&counts, &expected, &format!("{acceptance:?} {drafter:?} {parents:?}"));
    accepted / REPLIES as f32
}

#[test]
fn exact_match_keeps_the_seeded_tokens_and_accepts_most_with_the_targets_seed() {
    let rate = |drafter, parents| follows_the_target(Acceptance::ExactMatch, drafter, parents);
    let (independent, seeded) =
        (rate(Drafter::Independent, CHAIN), rate(Drafter::TargetsSeed, CHAIN));
    assert!(seeded > 2.0 * independent && seeded > rate(Drafter::Greedy, CHAIN));
    assert!(rate(Drafter::Independent, TREE) > 1.5 * independent);
}

#[test]
fn rejection_follows_the_target_and_accepts_the_overlap_of_the_two_models() {
    let rate = |drafter, parents| follows_the_target(Acceptance::Rejection, drafter, parents);
    let (p, q) = (softmax(None, 0.0), softmax(None, 1.5));
    let overlap: f32 = p.iter().zip(q).map(|(p, q)| p.min(q)).sum();
    for drafter in [Drafter::Independent, Drafter::TargetsSeed] {
        assert!((rate(drafter, CHAIN) - overlap).abs() < 0.02, "{drafter:?} {overlap}");
    }
    assert!(rate(Drafter::Independent, TREE) > overlap + 0.03);
    assert!(rate(Drafter::Greedy, CHAIN) < overlap);
}
