//! Each request's own report, and the set of tokens that its filters kept.

use memra_core::testing::on_every_backend;
use memra_sampler::{CpuSampler, Report, Settings};

use crate::fixture::{INF, Rows, Stand, bits, request};

on_every_backend! {
    fn each_request_gets_its_own_report_or_else_the_batchs(rig) {
        let (rows, top_two) = (Rows::new(&[[3.0, 2.0, 1.0, 0.0]; 4]), Settings::new().top_k(2));
        let own = [None, Some(Report::Raw(3)), Some(Report::Processed(3)), Some(Report::Raw(0))];
        let mut requests = own.map(|report| request(top_two.logprobs(report)));
        let mut stand = Stand::new(rig.device(), &rows, &requests);
        let lengths = |draws: memra_sampler::Draws| -> Vec<_> {
            draws.iter().map(|draw| Some(draw.logprobs()?.top().count())).collect()
        };
        let with_default = stand.draw(|batch| batch.peek().logprobs(Report::Raw(1)));
        assert_eq!(lengths(with_default), [Some(1), Some(3), Some(2), Some(0)]);

        let mut cpu = CpuSampler::new(4).unwrap();
        for (draw, request) in stand.draw(|batch| batch).iter().zip(&mut requests) {
            let (token, logprobs) = cpu.sample_and_report(rows.row(0), request).unwrap();
            assert_eq!((draw.token(), draw.logprobs().map(bits)), (Ok(token), logprobs.map(bits)));
        }
        stand.sampler.configure(1, top_two).unwrap();
        assert_eq!(lengths(stand.draw(|batch| batch)), [None, None, Some(2), Some(0)]);
    }

    fn the_kept_set_is_a_mask_and_is_empty_for_a_row_that_failed(rig) {
        let mut ramp: Vec<f32> = (0..35).map(|id| 10.0 * id as f32).collect();
        ramp[1] = -INF;
        let rows = Rows::new(&[&ramp, &ramp, &vec![f32::NAN; 35]]);
        let requests = [0, 4, 4].map(|k| request(Settings::new().top_k(k)));
        let kept = Stand::new(rig.device(), &rows, &requests).kept();
        assert_eq!(kept, [!2, 0b111, 1 << 31, 0b111, 0, 0]);
    }
}
