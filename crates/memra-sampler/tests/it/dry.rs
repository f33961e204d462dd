//! DRY's penalties, read back from the distribution of a row of zeros.

use fastrand::Rng;
use memra_core::Device;
use memra_core::testing::on_every_backend;
use memra_sampler::{MAX_REPEAT, Request, RowError, Settings};

use crate::fixture::{INF, Rows, Stand, drawable, everywhere, request};

const DRY: Settings = Settings::new().dry_multiplier(0.5).dry_base(2.0);

fn after(settings: Settings, history: &[u32], breakers: &[&[u32]]) -> Request {
    request(settings).with_history(history, 0).with_dry_breakers(breakers).unwrap()
}

/// Those of tokens 0 to 5, to two places. Token 6 must have none.
fn penalties(device: &Device, request: &Request) -> Vec<f32> {
    let (_, p) = everywhere(device, &Rows::new(&[[0.0; 7]]), request).unwrap();
    p[..6].iter().map(|own| ((p[6] / own).ln() * 100.0).round() / 100.0).collect()
}

on_every_backend! {
    fn a_token_pays_for_the_longest_repeat_that_it_would_extend(rig) {
        let history = [2, 3, 0, 1, 2, 3, 4, 3, 5, 2, 3, 4, 1, 2, 3];
        let with = |settings| penalties(rig.device(), &after(settings, &history, &[]));
        assert_eq!(with(DRY), [0.5, 0.0, 0.0, 0.0, 1.0, 0.0]);
        assert_eq!(with(DRY.dry_allowed_length(1)), [1.0, 0.0, 0.0, 0.0, 2.0, 0.5]);
        assert_eq!(with(DRY.dry_window(11)), [0.0, 0.0, 0.0, 0.0, 0.5, 0.0]);
        assert_eq!(with(DRY.dry_window(0)), [0.0; 6]);
    }

    fn a_breaker_ends_a_repeat_and_is_not_penalised_itself(rig) {
        let history = [0, 1, 2, 3, 4, 5, 0, 1, 2, 3, 4];
        let with = |breakers| penalties(rig.device(), &after(DRY, &history, breakers))[5];
        assert_eq!(with(&[]), 4.0);
        assert_eq!(with(&[&[0]]), 2.0);
        assert_eq!(with(&[&[0], &[0, 1, 2]]), 0.5);
        assert_eq!(with(&[&[1, 3], &[3, 4]]), 0.0);
        assert_eq!(with(&[&[1, 3], &[5, 5]]), 4.0);
        assert_eq!(with(&[&[3]]), 0.0);
        assert_eq!(with(&[&[5]]), 0.0);
    }

    fn a_long_repeat_counts_as_the_longest_and_never_rules_out_the_only_token(rig) {
        let slow = after(DRY.dry_base(1.001), &[0; 2000], &[]);
        let expected = 0.5 * 1.001f32.powi(MAX_REPEAT as i32 - 2);
        assert!((penalties(rig.device(), &slow)[0] - expected).abs() < 0.01);
        assert_eq!(drawable(rig.device(), &[-3e38, -INF], &after(DRY, &[0; 2000], &[])), [0]);
    }

    // Periodic stretches are where the linear search reuses what it has already compared.
    fn nearly_periodic_histories_agree_with_the_reference(rig) {
        let mut rng = Rng::with_seed(2);
        for _ in 0..30 {
            let mut history = vec![rng.u32(..3)];
            while history.len() < 1500 {
                let start = history.len() - rng.usize(1..=history.len().min(400));
                (start..start + rng.usize(..500)).for_each(|at| history.push(history[at]));
                history.extend(rng.bool().then(|| rng.u32(..6)));
            }
            let request = after(DRY.dry_base(1.003).dry_allowed_length(0), &history, &[]);
            assert!(penalties(rig.device(), &request).iter().any(|&penalty| penalty >= 0.5));
        }
    }

    fn a_full_history_fails_the_row_alone(rig) {
        let rows = Rows::new(&[[0.0, -INF]; 2]);
        let requests = [DRY, Settings::new()].map(|settings| after(settings, &[0; 3], &[]));
        let mut stand = Stand::built(rows.builder().max_history(3), rig.device(), &rows, &requests);
        assert_eq!(stand.step(), [Ok(0), Ok(0)]);
        assert_eq!(stand.step(), [Err(RowError::HistoryFull), Ok(0)]);
    }
}
