//! Draws and reports against a sort in f64 that shares no code with the sampler.

use fastrand::Rng;
use memra_core::testing::on_every_backend;
use memra_sampler::{CpuSampler, Report, Settings};

use crate::fixture::{Rows, Stand, request};

#[derive(Clone, Copy, Debug)]
struct Filters {
    temperature: f32,
    top_k: usize,
    top_p: f32,
    min_p: f32,
}

const FILTERS: [Filters; 6] = [
    Filters { temperature: 1.0, top_k: 0, top_p: 1.0, min_p: 0.0 },
    Filters { temperature: 0.8, top_k: 0, top_p: 0.9, min_p: 0.0 },
    // So little is kept that the proposals often run out.
    Filters { temperature: 3.0, top_k: 0, top_p: 0.031, min_p: 0.0 },
    Filters { temperature: 1.3, top_k: 50, top_p: 0.91, min_p: 0.0 },
    Filters { temperature: 2.0, top_k: 300, top_p: 1.0, min_p: 0.0 },
    Filters { temperature: 1.5, top_k: 0, top_p: 0.97, min_p: 0.1 },
];

impl Filters {
    fn settings(self) -> Settings {
        Settings::new()
            .temperature(self.temperature)
            .top_k(self.top_k)
            .top_p(self.top_p)
            .min_p(self.min_p)
    }

    /// The kept tokens in rank order, with their probabilities.
    fn expected(self, logits: &[f32]) -> Vec<(usize, f64)> {
        let mut ids: Vec<usize> = (0..logits.len()).collect();
        ids.sort_by(|&a, &b| logits[b].partial_cmp(&logits[a]).unwrap());
        ids.truncate(if self.top_k == 0 { usize::MAX } else { self.top_k });
        let gap = |id: usize| f64::from(logits[id]) - f64::from(logits[ids[0]]);
        let weight = |id| (gap(id) / f64::from(self.temperature)).exp();
        let mut left = f64::from(self.top_p) * ids.iter().map(|&id| weight(id)).sum::<f64>();
        let mut kept = Vec::new();
        for &id in &ids {
            if (left > 0.0 || self.top_p == 1.0) && weight(id) >= f64::from(self.min_p) {
                kept.push((id, weight(id)));
            }
            left -= weight(id);
        }
        let total: f64 = kept.iter().map(|(_, weight)| weight).sum();
        kept.into_iter().map(|(id, weight)| (id, weight / total)).collect()
    }
}

/// A smooth row, and one with five distinct values. Both give their last token real mass.
fn rows(vocabulary: usize) -> [Vec<f32>; 2] {
    let mut rng = Rng::with_seed(vocabulary as u64);
    let mut smooth: Vec<f32> = (0..vocabulary).map(|_| 4.0 * (rng.f32() + rng.f32())).collect();
    smooth[vocabulary - 1] = 8.0;
    let tied = smooth.iter().map(|logit| (logit / 2.0).round()).collect();
    [smooth, tied]
}

/// Pearson's test, with rare tokens pooled, at about one false alarm in a million.
pub(crate) fn assert_follows(counts: &[u32], expected: &[(usize, f64)], context: &str) {
    let draws = f64::from(counts.iter().sum::<u32>());
    let kept: u32 = expected.iter().map(|&(id, _)| counts[id]).sum();
    assert_eq!(f64::from(kept), draws, "a token that was not kept was drawn: {context}");
    let (mut statistic, mut cells, mut seen, mut due) = (0.0, 0.0f64, 0.0, 0.0);
    for &(id, probability) in expected {
        (seen, due) = (seen + f64::from(counts[id]), due + probability * draws);
        if due >= 10.0 {
            (statistic, cells) = (statistic + (seen - due).powi(2) / due, cells + 1.0);
            (seen, due) = (0.0, 0.0);
        }
    }
    // Wilson and Hilferty's approximation of the quantile.
    let spread = 2.0 / (9.0 * cells);
    let limit = cells * (1.0 - spread + 4.75 * spread.sqrt()).powi(3);
    assert!(statistic < limit, "chi-squared is {statistic} on {cells} cells: {context}");
}

#[test]
fn draws_follow_the_distribution_around_chunk_edges_and_with_ties() {
    for vocabulary in [3, 511, 512, 513, 1024, 1025] {
        let mut sampler = CpuSampler::new(vocabulary).unwrap();
        for (logits, filters) in rows(vocabulary).iter().flat_map(|row| FILTERS.map(|f| (row, f))) {
            let mut request = request(filters.settings().seed(9).penalty_window(0));
            let mut counts = vec![0; vocabulary];
            for _ in 0..6000 {
                counts[sampler.sample(logits, &mut request).unwrap() as usize] += 1;
            }
            assert_follows(
                &counts,
                &filters.expected(logits),
                &format!("{vocabulary} {filters:?}"),
            );
        }
    }
}

#[test]
#[should_panic = "chi-squared is"]
fn the_test_notices_a_temperature_that_is_a_fifth_too_high() {
    let [logits, _] = rows(513);
    let (mut sampler, mut counts) = (CpuSampler::new(513).unwrap(), vec![0; 513]);
    let mut request = request(Settings::new().temperature(1.2));
    (0..6000).for_each(|_| counts[sampler.sample(&logits, &mut request).unwrap() as usize] += 1);
    assert_follows(&counts, &FILTERS[0].expected(&logits), "");
}

on_every_backend! {
    fn neighbouring_seeds_in_a_batch_follow_the_distribution(rig) {
        let [_, tied] = rows(1025);
        let requests: Vec<_> =
            (0..120).map(|at| request(FILTERS[at % 6].settings().seed(at as u64))).collect();
        let mut stand = Stand::new(rig.device(), &Rows::new(&[&tied; 120]), &requests);
        let mut counts = vec![vec![0; 1025]; 6];
        for (at, token) in (0..100).flat_map(|_| stand.step()).enumerate() {
            counts[at % 6][token.unwrap() as usize] += 1;
        }
        for (counts, filters) in counts.iter().zip(FILTERS) {
            assert_follows(counts, &filters.expected(&tied), &format!("{filters:?}"));
        }
    }

    fn reports_match_a_sort_in_f64_and_leave_the_token_alone(rig) {
        for logits in rows(20_000) {
            let requests = FILTERS.map(|filters| request(filters.settings()));
            let mut stand = Stand::new(rig.device(), &Rows::new(&[&logits; 6]), &requests);
            let distributions = stand.distributions();
            let raw = stand.draw(|batch| batch.peek().logprobs(Report::Raw(8)));
            let processed = stand.draw(|batch| batch.peek().logprobs(Report::Processed(8)));
            let tokens = stand.step();
            for (at, filters) in FILTERS.into_iter().enumerate() {
                let distribution = &distributions[at * 20_000..][..20_000];
                let expected = filters.expected(&logits);
                assert_eq!(distribution.iter().filter(|&&p| p > 0.0).count(), expected.len());
                let error = |&(id, p): &(usize, f64)| (f64::from(distribution[id]) - p).abs();
                assert!(expected.iter().map(error).sum::<f64>() < 2e-6, "{filters:?}");

                for (draws, expected) in
                    [(&raw, FILTERS[0].expected(&logits)), (&processed, expected)]
                {
                    let draw = draws.get(at).unwrap();
                    assert_eq!(draw.token(), tokens[at]);
                    let (token, logprobs) = (draw.token().unwrap(), draw.logprobs().unwrap());
                    let ids: Vec<_> = logprobs.top().map(|(id, _)| id as usize).collect();
                    assert!(expected.iter().take(8).map(|(id, _)| id).eq(&ids));
                    for (id, logprob) in logprobs.top().chain([(token, logprobs.chosen())]) {
                        let (_, p) =
                            expected.iter().find(|(kept, _)| *kept == id as usize).unwrap();
                        assert!((f64::from(logprob) - p.ln()).abs() < 5e-6);
                    }
                }
            }
        }
    }
}
