//! Reading settings back, storing them, and fresh seeds.

use std::collections::HashSet;

use memra_sampler::{Acceptance, CpuSampler, Report, Settings};

use crate::fixture::request;

#[test]
fn fresh_seeds_give_different_replies_that_can_be_replayed() {
    let mut sampler = CpuSampler::new(1000).unwrap();
    let mut reply = |settings| {
        let mut request = request(settings);
        [(); 8].map(|()| sampler.sample(&[0.0f32; 1000], &mut request).unwrap())
    };
    let mut replies = HashSet::new();
    for _ in 0..100 {
        let seed = request(Settings::new().fresh_seed()).settings().get_seed();
        assert!(seed < 1 << 53 && replies.insert(reply(Settings::new().seed(seed))));
    }
    assert_eq!(Settings::new().get_seed(), 0);
}

#[test]
fn getters_give_back_what_was_set() {
    let settings = Settings::new().top_k(5).dry_window(9).logprobs(Some(Report::Raw(2)));
    assert_eq!((settings.get_top_k(), settings.get_top_p()), (5, 1.0));
    assert_eq!((settings.get_dry_window(), settings.get_penalty_window()), (9, usize::MAX));
    assert_eq!(settings.get_logprobs(), Some(Report::Raw(2)));
    assert_eq!(settings.get_acceptance(), Acceptance::ExactMatch);
    assert_eq!(Settings::new().penalty_window(usize::MAX), Settings::new());
}

#[cfg(feature = "serde")]
#[test]
fn settings_survive_json_and_an_unknown_key_is_refused_by_name() {
    let parse = serde_json::from_str::<Settings>;
    let given = r#"{"top_p": 0.9, "logprobs": {"raw": 5}, "acceptance": "rejection"}"#;
    let expected = Settings::new().top_p(0.9).logprobs(Some(Report::Raw(5)));
    assert_eq!(parse(given).unwrap(), expected.acceptance(Acceptance::Rejection));
    assert!(parse(r#"{"top-p": 0.9}"#).unwrap_err().to_string().contains("`top-p`"));

    let rng = &mut fastrand::Rng::with_seed(1);
    let all = (0..200).map(|_| crate::random::settings(rng, 100));
    // JSON has no infinity.
    for settings in all.filter(|settings| settings.get_temperature().is_finite()) {
        let json = serde_json::to_string(&settings).unwrap();
        assert_eq!(serde_json::from_str::<Settings>(&json).unwrap(), settings);
    }
}
