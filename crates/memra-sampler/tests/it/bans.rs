//! Stop tokens and banned sequences.

use memra_core::DType;
use memra_core::testing::on_every_backend;
use memra_sampler::{RowError, Settings};

use crate::fixture::{INF, Rows, Stand, drawable, everywhere, request, upload};

const GREEDY: Settings = Settings::new().temperature(0.0);

on_every_backend! {
    fn stop_tokens_are_banned_until_enough_tokens_follow_the_prompt(rig) {
        let rows = Rows::new(&[[1.0, 9.0, 0.0, 8.0]]);
        let stopping = request(GREEDY.min_tokens(3)).with_history(&[2, 2, 2], 2);
        let stopping = stopping.with_stop_tokens([3, 1]).unwrap();
        // They need no history on the device.
        let builder = rows.builder().max_history(0);
        let mut stand = Stand::built(builder, rig.device(), &rows, &[stopping]);
        assert_eq!([(); 3].map(|()| stand.step()[0]), [Ok(0), Ok(0), Ok(1)]);
        stand.sampler.roll_back(0, 2).unwrap();
        assert_eq!([(); 2].map(|()| stand.step()[0]), [Ok(0), Ok(1)]);
    }

    fn a_sequence_bans_its_last_token_only_after_its_others(rig) {
        let banned: [&[u32]; 4] = [&[4], &[0, 1], &[2, 0, 3], &[9, 9, 9, 9, 2]];
        let after = |history: &[u32]| {
            let request = request(Settings::new()).with_history(history, history.len());
            drawable(rig.device(), &[0.0; 5], &request.with_banned_sequences(banned).unwrap())
        };
        assert_eq!(after(&[]), [0, 1, 2, 3]);
        assert_eq!(after(&[1, 0]), [0, 2, 3]);
        assert_eq!(after(&[2, 0]), [0, 2]);
        assert_eq!(after(&[9, 9, 9]), [0, 1, 2, 3]);
        assert_eq!(after(&[9, 9, 9, 9]), [0, 1, 3]);
    }

    fn a_banned_logit_can_be_anything_and_banning_all_fails_the_row(rig) {
        let banning = request(Settings::new()).with_banned_sequences([[0], [1]]).unwrap();
        assert_eq!(drawable(rig.device(), &[f32::NAN, INF, 0.0], &banning), [2]);
        let nothing = everywhere(rig.device(), &Rows::new(&[[0.0; 2]]), &banning);
        assert_eq!(nothing, Err(RowError::NothingAllowed));
    }

    fn drafts_count_towards_the_minimum_length_and_towards_a_sequence(rig) {
        let rows = Rows::new(&[[9.0, 8.0, 7.0]; 8]);
        let stopping = request(GREEDY.min_tokens(2)).with_stop_tokens([0]).unwrap();
        let banning = request(GREEDY).with_banned_sequences([[0, 0, 0]]).unwrap();
        let builder = rows.builder().max_drafts(3);
        let mut stand = Stand::built(builder, rig.device(), &rows, &[stopping, banning]);
        let drafts = upload(&[1u32, 1, 1, 0, 0, 0], &stand.stream);
        let batch = stand.resident.batch().drafts(drafts.view(DType::U32, &[2, 3]).unwrap());
        let draws = stand.sampler.sample(batch, &stand.stream).unwrap().wait().unwrap();
        let results = draws.iter().map(|draw| (draw.accepted(), draw.token()));
        assert!(results.eq([(2, Ok(0)), (2, Ok(1))]), "{draws:?}");
    }
}
