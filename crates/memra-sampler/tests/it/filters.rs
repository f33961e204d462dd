//! Top-n-sigma, typical and XTC, against a chain in f64 that shares no code with the sampler.

use fastrand::Rng;
use memra_core::testing::on_every_backend;
use memra_sampler::{CpuSampler, Settings};

use crate::distribution::assert_follows;
use crate::fixture::{INF, Rows, drawable, everywhere, request};
use crate::random::one_of;

/// Ids with their probabilities.
type Tokens = Vec<(usize, f64)>;

fn normalised(tokens: &[(usize, f64)]) -> Tokens {
    let total: f64 = tokens.iter().map(|token| token.1).sum();
    tokens.iter().map(|&(id, weight)| (id, weight / total)).collect()
}

/// The first tokens whose mass reaches `p`, likeliest first.
fn reaching(tokens: &[(usize, f64)], p: f32) -> Tokens {
    let (mut kept, mut mass) = (Vec::new(), 0.0);
    for &token in tokens {
        kept.extend((p == 1.0 || mass < f64::from(p)).then_some(token));
        mass += token.1;
    }
    kept.sort_by(|a, b| b.1.total_cmp(&a.1));
    normalised(&kept)
}

/// The whole chain, with XTC applied if it can be.
fn expected(logits: &[f32], settings: Settings) -> Tokens {
    let scaled = logits.iter().map(|&logit| f64::from(logit / settings.get_temperature()));
    let mean = |values: Vec<f64>| values.iter().sum::<f64>() / values.len() as f64;
    let (top, centre) = (scaled.clone().fold(f64::MIN, f64::max), mean(scaled.clone().collect()));
    let sigma = mean(scaled.clone().map(|logit| (logit - centre).powi(2)).collect()).sqrt();
    let sigmas = f64::from(settings.get_top_n_sigma());
    let near = scaled.enumerate().filter(|token| sigmas == 0.0 || top - token.1 <= sigmas * sigma);
    let mut tokens = reaching(&near.map(|(id, logit)| (id, logit.exp())).collect::<Tokens>(), 1.0);
    tokens.truncate(settings.get_top_k());

    tokens = normalised(&tokens);
    let entropy: f64 = tokens.iter().map(|token| -token.1 * token.1.ln()).sum();
    tokens.sort_by(|a, b| (a.1.ln() + entropy).abs().total_cmp(&(b.1.ln() + entropy).abs()));
    tokens = reaching(&reaching(&tokens, settings.get_typical_p()), settings.get_top_p());
    let least = tokens[0].1 * f64::from(settings.get_min_p());
    tokens.retain(|token| token.1 >= least);

    tokens = normalised(&tokens);
    let likely = |token: &(usize, f64)| {
        settings.get_xtc_probability() > 0.0 && token.1 >= f64::from(settings.get_xtc_threshold())
    };
    normalised(&tokens[tokens.iter().rposition(likely).unwrap_or(0)..])
}

fn case(rng: &mut Rng) -> (Vec<f32>, Settings) {
    let logits = (0..one_of(rng, &[30, 700])).map(|_| 7.0 * (rng.f32() + rng.f32())).collect();
    let settings = Settings::new()
        .temperature(one_of(rng, &[1.0, 0.5, 2.0]))
        .top_n_sigma(one_of(rng, &[0.0, 1.0, 2.5]))
        .top_k(one_of(rng, &[usize::MAX, 20, 300]))
        .typical_p(one_of(rng, &[1.0, 0.3, 0.9]))
        .top_p(one_of(rng, &[1.0, 0.8]))
        .min_p(one_of(rng, &[0.0, 0.2]))
        .xtc_probability(one_of(rng, &[0.0, 1.0]))
        .xtc_threshold(one_of(rng, &[0.02, 0.1]));
    (logits, settings)
}

#[test]
fn draws_follow_the_chain_and_xtc_applies_to_its_share_of_them() {
    let rng = &mut Rng::with_seed(2);
    for _ in 0..12 {
        let (logits, settings) = case(rng);
        let mut mixture = vec![0.0; logits.len()];
        for (applies, share) in [(0.0, 0.7), (1.0, 0.3)] {
            let tokens = expected(&logits, settings.xtc_probability(applies));
            tokens.iter().for_each(|&(id, p)| mixture[id] += share * p);
        }
        let mixture: Tokens =
            mixture.into_iter().enumerate().filter(|token| token.1 > 0.0).collect();
        let mut sampler = CpuSampler::new(logits.len()).unwrap();
        let (mut request, mut counts) =
            (request(settings.xtc_probability(0.3)), vec![0; logits.len()]);
        (0..4000)
            .for_each(|_| counts[sampler.sample(&logits, &mut request).unwrap() as usize] += 1);
        assert_follows(&counts, &mixture, &format!("{settings:?}"));
    }
}

on_every_backend! {
    fn the_filters_run_in_llama_cpps_order_after_the_temperature(rig) {
        let rng = &mut Rng::with_seed(1);
        for _ in 0..80 {
            let (logits, settings) = case(rng);
            let (_, mut left) =
                everywhere(rig.device(), &Rows::new(&[&logits]), &request(settings)).unwrap();
            for (id, p) in expected(&logits, settings) {
                let actual = std::mem::take(&mut left[id]);
                assert!((f64::from(actual) - p).abs() < 1e-5, "{settings:?}");
            }
            assert!(left.iter().all(|&p| p == 0.0), "{settings:?}");
        }
    }

    fn ties_and_forbidden_tokens_follow_the_stated_rules(rig) {
        let kept = |logits: &[f32], settings| drawable(rig.device(), logits, &request(settings));
        let (base, xtc) = (Settings::new(), Settings::new().xtc_probability(1.0));
        assert_eq!(kept(&[3.0; 4], base.typical_p(0.1)), [0, 1, 2, 3]);
        assert_eq!(kept(&[3.0; 4], base.top_n_sigma(0.1)), [0, 1, 2, 3]);
        assert_eq!(kept(&[1.0, -INF, 0.0], base.top_n_sigma(2.0)), [0, 2]);
        assert_eq!(kept(&[1.0, -INF, 0.0], base.top_n_sigma(1.9)), [0]);
        assert_eq!(kept(&[0.0; 10], xtc), [9]);
        assert_eq!(kept(&[0.0; 11], xtc).len(), 11);
        assert_eq!(kept(&[0.0; 2], xtc.xtc_threshold(0.5)), [1]);
        assert_eq!(kept(&[1.0, 0.9], xtc.temperature(0.0)), [0]);
    }
}
