use std::time::Duration;

use memra_core::ErrorKind;
use memra_core::testing::{Rig, on_every_backend, on_every_pair};
use memra_pinned::wait::Executor;
use memra_pp::{Activity, Error, Route};
use memra_tensor::{DType, Root, bf16};

use crate::{Pair, pattern, read, small, stage, uploaded, whole};

/// Queues all of six payloads' work before waiting for any: the source is overwritten right after
/// each send, and each slot is read by a copy that is still queued when its guard drops.
fn delivers_with_nothing_waited_for(pair: &mut Pair, bytes: usize) -> bool {
    let source = Root::alloc(pair.from.device(), bytes).unwrap();
    let kept = Root::alloc(pair.to.device(), 6 * bytes).unwrap();
    let mut verdicts = Vec::new();
    for hop in 0..6 {
        unsafe { pair.from.stream().fill(whole(&source).address(), hop as u8 + 1, bytes).unwrap() };
        let Ok(_) = pair.sender.send(&whole(&source)) else { return false };
        let Ok(arrival) = pair.receiver.recv() else { return false };
        let (payload, verdict) = arrival.provisional();
        let place = whole(&kept).address() + (hop * bytes) as u64;
        // Compute that holds the reader back, so that the next send could overtake it.
        (0..40).for_each(|_| unsafe { pair.to.stream().fill(place, 0, 64).unwrap() });
        unsafe { pair.to.stream().copy(place, payload.view().address(), bytes).unwrap() };
        verdicts.push(verdict);
    }
    let passed = verdicts.into_iter().all(|verdict| verdict.wait().is_ok());
    let kept = whole(&kept).download::<u8>(pair.to.stream()).unwrap();
    passed && kept.iter().enumerate().all(|(at, &byte)| byte as usize == at / bytes + 1)
}

on_every_backend! {
    fn any_length_at_any_alignment_arrives_whole(rig) {
        let contents = pattern(1, (9 << 20) + 64);
        let mut pair = Pair::new(rig.device(), rig.device(), &small());
        let source = uploaded(&pair.from, &contents);
        for len in [0, 1, 15, 16, 17, 4096, 16384, 16385, 100_001, 256 << 10, (256 << 10) + 1, (9 << 20) + 3] {
            for start in [0, 1, 8] {
                pair.sender.send(&whole(&source).narrow(0, start, len).unwrap()).unwrap();
                assert!(pair.receive().unwrap() == contents[start..start + len], "{len} at {start}");
            }
        }
        assert_eq!(pair.sender.stats().failures, 0);
    }

    fn a_payload_keeps_its_dtype_and_shape(rig) {
        let mut pair = Pair::new(rig.device(), rig.device(), &small());
        let values = [1.0, 2.0, 3.0, 4.0, 5.0, 6.0].map(bf16::from_f32);
        let mut root = Root::alloc(rig.device(), 12).unwrap();
        let mut view = root.view_mut(DType::BF16, &[1, 2, 3]).unwrap();
        view.upload(&values, pair.from.stream()).unwrap();
        pair.sender.send(&view.as_view()).unwrap();
        let (payload, verdict) = pair.receiver.recv().unwrap().provisional();
        assert_eq!((payload.view().shape(), payload.view().address() % 256), (&[1, 2, 3][..], 0));
        assert_eq!(payload.view().download::<bf16>(pair.to.stream()).unwrap(), values);
        let mut executor = Executor::new();
        executor.spawn(verdict);
        executor.next().unwrap().unwrap();
    }

    fn one_bit_changed_in_the_slot_fails_the_check_on_the_device(rig) {
        const LEN: usize = (9 << 20) + 5;
        let mut pair = Pair::new(rig.device(), rig.device(), &small().slots(1).planned_bytes(LEN));
        let zeros = uploaded(&pair.from, &vec![0; LEN]);
        pair.sender.send(&whole(&zeros)).unwrap();
        let slot = pair.receiver.recv().unwrap().verified().unwrap().view().address();
        for (len, at) in [(1, 0), (100_001, 100_000), (LEN, 16383), (LEN, 5 << 20), (LEN, LEN - 1)] {
            let hop = pair.sender.send(&whole(&zeros).narrow(0, 0, len).unwrap()).unwrap();
            unsafe { pair.from.stream().fill(slot + at as u64, 0x80, 1).unwrap() };
            pair.from.stream().synchronize().unwrap();
            assert!(matches!(pair.receive(), Err(Error::NoCopy { hop: failed }) if failed == hop));
            pair.receiver.discard(hop).unwrap();
        }
        pair.assert_passes(1, 100);
    }
}

on_every_pair! {
    fn each_route_delivers_through_alternating_slots_that_grow(rig) {
        let routes = [Route::SameDevice, Route::Peer, Route::Host];
        for (mut pair, route) in Pair::on_each_route(rig.devices(), &small()).into_iter().zip(routes) {
            let lens = [1000, 5000, 0, (3 << 20) + 1, 7];
            for (hop, len) in lens.into_iter().enumerate() {
                assert_eq!(pair.send(&pattern(hop as u64, len)).unwrap(), hop as u64);
                let payload = pair.receiver.recv().unwrap().verified().unwrap();
                assert_eq!((payload.hop(), payload.slot()), (hop as u64, hop % 2));
                assert!(read(&payload, &pair.to) == pattern(hop as u64, len));
            }
            let stats = pair.receiver.stats();
            assert_eq!((stats.route, stats.copies, stats.failures), (route, 5, 0));
            assert_eq!(stats.bytes, lens.iter().sum::<usize>() as u64);
        }
    }

    fn sources_and_slots_are_reused_only_after_their_readers(rig) {
        for slots in [1, 2] {
            let config = small().slots(slots).planned_bytes(2 << 20);
            for mut pair in Pair::on_each_route(rig.devices(), &config) {
                assert!(delivers_with_nothing_waited_for(&mut pair, 2 << 20));
                assert!(delivers_with_nothing_waited_for(&mut pair, 40_000));
            }
        }
    }

    fn a_slot_grows_while_the_first_send_is_queued_and_the_receiver_is_busy(rig) {
        for mut pair in Pair::on_each_route(rig.devices(), &small().planned_bytes(0)) {
            let busy = pair.to.device().alloc(8 << 20).unwrap();
            let sources = [1, 2].map(|seed| uploaded(&pair.from, &pattern(seed, 70_000)));
            for source in &sources {
                unsafe { pair.to.stream().fill(busy.address(), 0, busy.len()).unwrap() };
                pair.sender.send(&whole(source)).unwrap();
            }
            assert!([1, 2].iter().all(|&seed| pair.receive().unwrap() == pattern(seed, 70_000)));
            assert_eq!(pair.sender.stats().failures, 0);
        }
    }

    fn a_sender_that_runs_ahead_is_told_and_overwrites_nothing(rig) {
        for mut pair in Pair::on_each_route(rig.devices(), &small()) {
            let third = uploaded(&pair.from, &[3]);
            assert!(pair.receiver.try_recv().unwrap().is_none());
            pair.send(&[1]).and(pair.send(&[2])).unwrap();
            assert!(matches!(pair.sender.try_send(&whole(&third)), Err(Error::Full { slots: 2 })));
            let held = pair.receiver.recv().unwrap().verified().unwrap();
            assert!(matches!(pair.sender.try_send(&whole(&third)), Err(Error::Full { .. })));
            assert_eq!(read(&held, &pair.to), [1]);
            drop(held);
            assert_eq!(pair.sender.try_send(&whole(&third)).unwrap(), 2);
            assert_eq!([pair.receive().unwrap(), pair.receive().unwrap()], [[2], [3]]);
        }
    }

    fn stages_on_threads_of_their_own_wait_for_each_other(rig) {
        for Pair { from, to, mut sender, mut receiver, .. } in Pair::on_each_route(rig.devices(), &small()) {
            let source = uploaded(&from, &pattern(1, 200));
            std::thread::scope(|scope| {
                scope.spawn(move || {
                    let _inside = from.enter().unwrap();
                    for start in 0..100 {
                        sender.send(&whole(&source).narrow(0, start, 100).unwrap()).unwrap();
                    }
                });
                for expected in pattern(1, 200).windows(100).take(100) {
                    assert_eq!(read(&receiver.recv().unwrap().verified().unwrap(), &to), expected);
                }
                assert!(matches!(receiver.recv(), Err(Error::Disconnected)));
            });
        }
    }

    fn bad_payloads_are_refused_and_cost_no_hop(rig) {
        let mut pair = Pair::new(&rig.devices()[0], &rig.devices()[1], &small());
        let (ours, theirs) = (uploaded(&pair.from, &[0; 4]), uploaded(&pair.to, &[0; 4]));
        for view in [whole(&theirs), whole(&ours).flip(0).unwrap(), ours.view(DType::U8, &[1; 9]).unwrap()] {
            assert_eq!(pair.sender.send(&view).unwrap_err().kind(), ErrorKind::Invalid);
        }
        assert!(matches!(pair.receiver.redeliver(0), Err(Error::NotFailed { hop: 0 })));
        assert_eq!(pair.send(&[1]).unwrap(), 0);
    }

    fn probes_fall_due_by_copies_and_large_ones_wait_for_idle_time(rig) {
        let config = small().planned_bytes(1 << 20).probe_every(2);
        let [mut same, peer, bounced] = Pair::on_each_route(rig.devices(), &config);
        for mut pair in [peer, bounced] {
            let step = |seed| {
                pair.assert_passes(seed, 100);
                pair.sender.probe(Activity::Busy).unwrap()
            };
            assert_eq!([1, 2, 3, 4, 5, 6].map(step), [false, true, false, true, false, false]);
            assert!(pair.sender.probe(Activity::Idle).unwrap());
            let stats = pair.sender.stats();
            assert_eq!((stats.probes, stats.deferrals, stats.failures), (3, 1, 0));
            pair.assert_passes(7, 100);
        }
        (0..2).for_each(|seed| same.assert_passes(seed, 100));
        assert!(!same.sender.probe(Activity::Idle).unwrap());
    }
}

#[test]
fn the_ordering_test_notices_broken_fences() {
    for route in 0..3 {
        let rig = Rig::simulated(0);
        let config = small().timeout(Duration::from_millis(50));
        let mut pairs = Pair::on_each_route(rig.devices(), &config);
        rig.simulator().unwrap().break_fences();
        assert!(!delivers_with_nothing_waited_for(&mut pairs[route], 100));
    }
}

#[test]
fn waits_end_with_a_timeout_or_when_the_other_end_is_dropped() {
    let (rig, config) = (Rig::host(), small().slots(1).timeout(Duration::from_millis(2)));
    let mut pair = Pair::new(rig.device(), rig.device(), &config);
    assert!(matches!(pair.receive(), Err(Error::Timeout { .. })));
    pair.send(&[1]).unwrap();
    assert!(matches!(pair.send(&[2]), Err(Error::Full { slots: 1 })));
    drop(pair.receiver);
    assert!(matches!(pair.sender.send(&whole(&pair.sources[0])), Err(Error::Disconnected)));
}

#[test]
fn settings_past_their_limits_are_refused() {
    let stage = stage(Rig::host().device());
    for config in [small().slots(0), small().slots(257), small().planned_bytes(usize::MAX)] {
        assert!(matches!(stage.connect(&stage, &config), Err(Error::OutOfRange { .. })));
    }
}
