//! Draws replayed from a CUDA graph.

use fastrand::Rng;
use memra_core::testing::Rig;
use memra_sampler::{CpuSampler, Error, Report};

use crate::fixture::{Stand, bits, row_error};
use crate::random;

fn replays_advance_requests_and_see_changes(rig: &Rig) {
    const VOCABULARY: usize = 9000;
    let rng = &mut Rng::with_seed(11);
    let rows = random::rows(rng, VOCABULARY, 12);
    let mut requests: Vec<_> = (0..12).map(|_| random::any_request(rng, VOCABULARY)).collect();
    let Stand { stream, mut sampler, resident, .. } = Stand::new(rig.device(), &rows, &requests);
    let two_steps = || {
        assert!(matches!(sampler.read(), Err(Error::Device(memra_core::Error::Capturing { .. }))));
        assert!(matches!(
            sampler.push(0, &[1]),
            Err(Error::Device(memra_core::Error::Capturing { .. }))
        ));
        assert!(matches!(
            sampler.sample(resident.batch(), &stream),
            Err(Error::Device(memra_core::Error::Capturing { .. }))
        ));
        sampler.queue(resident.batch(), &stream)?;
        sampler.queue(resident.batch().logprobs(Report::Processed(3)), &stream)
    };
    let graph = stream.capture(two_steps).unwrap();
    assert_eq!(sampler.rows_drawn().unwrap(), 0);

    let mut cpu = CpuSampler::new(VOCABULARY).unwrap();
    let mut order: Vec<usize> = (0..12).collect();
    for replay in 0..12 {
        requests[replay] = random::any_request(rng, VOCABULARY);
        sampler.load(replay, &requests[replay]).unwrap();
        rng.shuffle(&mut order);
        sampler.arrange(&order).unwrap();
        // SAFETY: the sampler and the rows outlive the wait below.
        unsafe { stream.replay(&graph) }.unwrap();
        let draws = sampler.read().unwrap().wait().unwrap();
        assert_eq!(draws.len(), 12);
        for (at, draw) in draws.iter().enumerate() {
            let (row, request) = (rows.row(at), &mut requests[order[at]]);
            let _ = cpu.sample(row, request);
            let expected = row_error(cpu.sample_with_logprobs(row, request, Report::Processed(3)));
            assert_eq!(draw.token(), expected.map(|(token, _)| token));
            assert_eq!(
                draw.logprobs().map(bits),
                expected.ok().map(|(_, logprobs)| bits(logprobs))
            );
        }
    }
    assert_eq!(sampler.rows_drawn().unwrap(), 12 * 2 * 12);
    sampler.check_guards().unwrap();
}

#[test]
#[ignore = "needs a GPU"]
fn replays_advance_requests_and_see_changes_on_both_gpu_builds() {
    [Rig::gpu(), Rig::gpu_sm80()].iter().for_each(replays_advance_requests_and_see_changes);
}
