//! Seeded rows and requests that reach every branch of every path.

use fastrand::Rng;
use memra_core::DType;
use memra_sampler::{Request, Settings};

use crate::fixture::{INF, Rows, request};

pub(crate) fn one_of<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

fn bell(rng: &mut Rng) -> f32 {
    (rng.f32() + rng.f32() + rng.f32() + rng.f32() - 2.0) * 1.7
}

pub(crate) fn logits(rng: &mut Rng, vocabulary: usize) -> Vec<f32> {
    let (kind, offset) = (rng.u8(..10), one_of(rng, &[0.0, 0.0, 20.0, -300.0]));
    let mut logit = |id: usize| match kind {
        0 | 1 => 2.0 * bell(rng),
        2 | 3 => -1.4 * (1.0 + rng.f32() * vocabulary as f32).ln(),
        4 => -1.2 * (1.0 + id as f32).ln() + 0.3 * bell(rng),
        5 => (2.0 * bell(rng)).round(),
        6 => one_of(rng, &[0.0, -0.0]),
        7 => 1e-4 * bell(rng),
        8 => 40.0 * bell(rng),
        _ => one_of(rng, &[1.0, 0.5, -INF, f32::MIN, 1e-40, -1e-45]),
    };
    let mut logits: Vec<f32> = (0..vocabulary).map(&mut logit).collect();
    if offset != 0.0 {
        logits.iter_mut().for_each(|logit| *logit += offset);
    }
    match rng.u8(..40) {
        0 => logits[rng.usize(..vocabulary)] = one_of(rng, &[f32::NAN, -f32::NAN, INF, f32::MAX]),
        1..=4 => logits[..rng.usize(..vocabulary)].fill(-INF),
        _ => {}
    }
    logits
}

pub(crate) fn settings(rng: &mut Rng, vocabulary: usize) -> Settings {
    let mut settings = Settings::new().seed(rng.u64(..));
    settings = match rng.u8(..8) {
        0 => settings.temperature(one_of(rng, &[0.0, 0.0, 1e-40, 1e-4, 100.0, INF])),
        _ => settings.temperature(0.2 + 1.6 * rng.f32()),
    };
    if rng.u8(..5) < 2 {
        let any = rng.usize(..=vocabulary + 1);
        settings = settings.top_k(one_of(rng, &[1, 2, 20, 50, 256, 257, any, any]));
    }
    if rng.u8(..3) < 2 {
        let any = 1.0 - rng.f32();
        settings = settings.top_p(one_of(rng, &[0.9, 0.95, 0.5, 1e-6, 0.999_999, any, any, any]));
    }
    if rng.u8(..4) == 0 {
        settings = settings.min_p(one_of(rng, &[0.02, 0.1, 0.5, 1.0, 1e-20]));
    }
    if rng.u8(..3) == 0 {
        settings = settings
            .repetition_penalty(one_of(rng, &[1.0, 1.3, 0.7]))
            .frequency_penalty(one_of(rng, &[0.0, 0.3, -0.1]))
            .presence_penalty(one_of(rng, &[0.0, 0.6]));
    }
    let windows = [usize::MAX, usize::MAX, 0, 1, 3, 16, 600];
    if rng.u8(..4) == 0 {
        settings = settings
            .dry_multiplier(one_of(rng, &[0.8, 3.0, 1e30]))
            .dry_base(one_of(rng, &[1.75, 1.0, 1.01, 1e20]))
            .dry_allowed_length(rng.usize(..4))
            .dry_window(one_of(rng, &windows));
    }
    if rng.u8(..3) == 0 {
        settings = shaped(rng, settings);
    }
    settings.penalty_window(one_of(rng, &windows)).min_tokens(one_of(rng, &[0, 2, 30]))
}

/// With some of top-n-sigma, typical and XTC.
fn shaped(rng: &mut Rng, settings: Settings) -> Settings {
    settings
        .top_n_sigma(one_of(rng, &[0.0, 0.0, 0.0, 0.3, 2.0, 50.0]))
        .typical_p(one_of(rng, &[1.0, 1.0, 1.0, 0.0, 0.2, 0.95]))
        .xtc_probability(one_of(rng, &[0.0, 0.5, 1.0]))
        .xtc_threshold(one_of(rng, &[0.1, 0.01, 1e-4, 0.0, 0.5]))
}

/// Short ones that a history of `tokens` often ends with the start of.
fn sequences(rng: &mut Rng, vocabulary: usize, shortest: usize) -> Vec<Vec<u32>> {
    let count = one_of(rng, &[0, 0, 0, 2, 9, 170]);
    let mut sequence = |_| {
        let ids = one_of(rng, &[8, 8, vocabulary]).min(vocabulary) as u32;
        (0..rng.usize(shortest..4)).map(|_| rng.u32(..ids)).collect()
    };
    (0..count).map(&mut sequence).collect()
}

/// Mostly a few ids again and again, and some outside the vocabulary.
pub(crate) fn tokens(rng: &mut Rng, vocabulary: usize, count: usize) -> Vec<u32> {
    let mut token = |_| match rng.u8(..10) {
        0 => one_of(rng, &[vocabulary as u32, u32::MAX]),
        1..=5 => rng.u32(..8),
        _ => rng.u32(..vocabulary as u32),
    };
    (0..count).map(&mut token).collect()
}

pub(crate) fn any_request(rng: &mut Rng, vocabulary: usize) -> Request {
    let (length, biases) = (one_of(rng, &[0, 0, 5, 40, 700]), one_of(rng, &[0, 0, 0, 0, 3, 300]));
    let period = one_of(rng, &[length, length, 1, 3, 150]);
    let history: Vec<_> =
        tokens(rng, vocabulary, period).into_iter().cycle().take(length).collect();
    let request = request(settings(rng, vocabulary)).with_history(&history, rng.usize(..=length));
    let stops: Vec<_> =
        (0..one_of(rng, &[0, 0, 3])).map(|_| rng.u32(..vocabulary as u32)).collect();
    let request = (request.with_stop_tokens(stops))
        .and_then(|request| request.with_banned_sequences(sequences(rng, vocabulary, 2)))
        .and_then(|request| request.with_dry_breakers(sequences(rng, vocabulary, 1)))
        .unwrap();
    let position = one_of(rng, &[0, 77, u64::MAX - 1]);
    let bias = |_| (rng.u32(..vocabulary as u32), one_of(rng, &[-INF, 4.0, -2.5, 0.25]));
    request.at(position).with_bias((0..biases).map(bias)).unwrap()
}

pub(crate) fn rows(rng: &mut Rng, vocabulary: usize, count: usize) -> Rows {
    let rows: Vec<_> = (0..count).map(|_| logits(rng, vocabulary)).collect();
    let dtype = one_of(rng, &[DType::F32, DType::F32, DType::F16, DType::BF16]);
    let padding = one_of(rng, &[0, 1, vocabulary.next_multiple_of(64) - vocabulary]);
    let words = vocabulary.div_ceil(32) + rng.usize(..2);
    let masked = rng.u8(..3) == 0;
    let mut mask = |_| -> Vec<u32> {
        let sparseness = one_of(rng, &[0, 0, 1, 3, 9]);
        (0..words).map(|_| (0..sparseness).fold(!0, |word, _| word & rng.u32(..))).collect()
    };
    let masks = masked.then(|| (0..count).flat_map(&mut mask).collect());
    Rows::stored_as(&rows, dtype, padding).masked(masks)
}
