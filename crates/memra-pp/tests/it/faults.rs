//! Links that lie, and calls that fail.

use std::time::Duration;

use memra_core::ErrorKind;
use memra_core::testing::{Fault, Rig, Simulator};
use memra_pp::{Activity, Config, Error, Payload, Placement, Receiver, Route, Sender};

use crate::{Pair, pattern, read, small, stage, uploaded, whole};

fn across(rig: &Rig, config: &Config) -> Pair {
    Pair::new(&rig.devices()[0], &rig.devices()[1], config)
}

fn spoil_peer_copies(rig: &Rig, fault: Fault) {
    rig.simulator().unwrap().corrupt_copies(move |copy| copy.peer.then_some(fault));
}

fn peer_copies(rig: &Rig) -> u64 {
    rig.simulator().unwrap().peer_copies()
}

#[test]
fn a_link_that_is_bad_from_the_start_in_either_direction_is_never_used() {
    for (skip, fault) in [(0, Fault::Garble), (0, Fault::Drop), (1, Fault::FlipBit)] {
        let (rig, mut seen) = (Rig::simulated(0), 0);
        rig.simulator().unwrap().corrupt_copies(move |copy| {
            seen += u64::from(copy.peer);
            (copy.peer && seen % 2 != skip).then_some(fault)
        });
        let mut pair = across(&rig, &small());
        let before = peer_copies(&rig);
        pair.assert_passes(1, 5000);
        assert_eq!((pair.sender.stats().route, peer_copies(&rig)), (Route::Host, before));
    }
}

#[test]
fn a_link_that_spoils_only_large_copies_is_found_at_start_up() {
    let rig = Rig::simulated(0);
    let large = |copy: memra_core::testing::Crossing| copy.peer && copy.bytes > 2 << 20;
    rig.simulator().unwrap().corrupt_copies(move |copy| large(copy).then_some(Fault::FlipBit));
    assert_eq!(across(&rig, &Config::new()).sender.stats().route, Route::Host);
}

#[test]
fn a_link_that_goes_bad_later_has_its_payloads_sent_again_and_is_left_for_good() {
    for rig in Rig::simulations() {
        let mut pair = across(&rig, &small());
        (0..5).for_each(|seed| pair.assert_passes(seed, 900));
        spoil_peer_copies(&rig, Fault::Garble);
        pair.send(&pattern(5, 900)).and(pair.send(&pattern(6, 900))).unwrap();
        pair.sources.clear();
        assert!([5, 6].iter().all(|&seed| pair.receive().unwrap() == pattern(seed, 900)));
        let before = peer_copies(&rig);
        (7..11).for_each(|seed| pair.assert_passes(seed, 900));
        let stats = pair.sender.stats();
        assert_eq!((stats.route, stats.failures, stats.resends), (Route::Host, 2, 2));
        assert_eq!(peer_copies(&rig), before);
    }
}

#[test]
fn a_dropped_copy_that_leaves_the_previous_payload_and_its_sum_is_caught() {
    let rig = Rig::simulated(0);
    let mut pair = across(&rig, &small().slots(1));
    pair.assert_passes(1, 900);
    spoil_peer_copies(&rig, Fault::Drop);
    pair.send(&pattern(2, 900)).unwrap();
    let (payload, verdict) = pair.receiver.recv().unwrap().provisional();
    assert_eq!(read(&payload, &pair.to), pattern(1, 900));
    assert!(matches!(verdict.wait(), Err(Error::Corrupt { hop: 1 })));
    assert!(matches!(pair.receiver.redeliver(1), Err(Error::NotFailed { .. })), "it is still held");
    drop(payload);
    let again = pair.receiver.redeliver(1).unwrap().verified().unwrap();
    assert_eq!(read(&again, &pair.to), pattern(2, 900));
}

#[test]
fn an_ignored_verdict_stops_the_boundary_and_still_tells_the_truth_later() {
    let rig = Rig::simulated(0);
    let mut pair = across(&rig, &small().slots(1));
    spoil_peer_copies(&rig, Fault::Garble);
    pair.send(&[1, 2, 3]).unwrap();
    let (_, ignored) = pair.receiver.recv().unwrap().provisional();
    rig.simulator().unwrap().drain();
    assert!(matches!(pair.sender.try_send(&whole(&pair.sources[0])), Err(Error::Full { .. })));
    assert!(matches!(pair.receive(), Err(Error::Corrupt { hop: 0 })));
    pair.receiver.discard(0).unwrap();
    pair.assert_passes(1, 100);
    assert_eq!(pair.sender.stats().route, Route::Host);
    assert!(matches!(ignored.wait(), Err(Error::Corrupt { hop: 0 })));
}

#[test]
fn a_run_time_probe_finds_a_link_that_has_gone_bad() {
    let rig = Rig::simulated(0);
    let mut pair = across(&rig, &small().probe_every(1));
    pair.assert_passes(1, 100);
    spoil_peer_copies(&rig, Fault::Drop);
    assert!(pair.sender.probe(Activity::Busy).unwrap());
    pair.assert_passes(2, 100);
    let stats = pair.sender.stats();
    assert_eq!((stats.route, stats.failures, stats.resends), (Route::Host, 1, 0));
}

#[test]
fn a_host_route_that_fails_too_is_a_typed_error_and_loses_nothing() {
    let rig = Rig::simulated(0);
    let (simulator, mut pair) = (rig.simulator().unwrap(), across(&rig, &small()));
    pair.send(&pattern(1, 100)).unwrap();
    pair.from.stream().synchronize().unwrap();
    simulator.corrupt_copies(|_| Some(Fault::Garble));
    assert!(matches!(pair.receive(), Err(Error::NoRoute { route: Route::Host, .. })));
    let refused = stage(&rig.devices()[0]).connect(&pair.to, &small());
    assert_eq!(refused.unwrap_err().kind(), ErrorKind::Corrupt);

    // Probes are of another size, so they now pass.
    simulator.corrupt_copies(|copy| (copy.bytes == 256 + 100).then_some(Fault::Garble));
    let again = pair.receiver.redeliver(0).unwrap().verified();
    assert!(matches!(again, Err(Error::ResendFailed { hop: 0 })));
    simulator.corrupt_copies(|_| None);
    let again = pair.receiver.redeliver(0).unwrap().verified().unwrap();
    assert_eq!(read(&again, &pair.to), pattern(1, 100));
}

#[test]
fn a_forced_bounce_issues_no_peer_copy_not_even_to_probe() {
    let rig = Rig::simulated(1);
    let mut pair = across(&rig, &small().host_bounce(true).probe_every(1));
    pair.assert_passes(1, 5000);
    assert!(pair.sender.probe(Activity::Idle).unwrap());
    assert_eq!(peer_copies(&rig), 0);
}

#[test]
fn any_one_failed_call_can_be_retried() {
    for route in 0..3 {
        for skip in 0.. {
            let rig = Rig::simulated(skip);
            let simulator = rig.simulator().unwrap();
            let pair = &mut Pair::on_each_route(rig.devices(), &small().slots(1))[route];
            pair.assert_passes(1, 100);
            let (source, before) = (uploaded(&pair.from, &pattern(2, 5000)), simulator.calls());
            simulator.fail_call(skip);
            let mut send = || pair.sender.send(&whole(&source));
            assert_eq!(send().or_else(|_| send()).unwrap(), 1);
            let mut receive = || pair.receiver.recv()?.verified().map(|payload| payload.hop());
            assert_eq!(receive().or_else(|_| receive()).unwrap(), 1);
            if simulator.calls() - before <= skip {
                break;
            }
            pair.assert_passes(3, 100);
            assert_eq!(pair.sender.stats().failures, 0);
        }
    }
}

#[test]
fn a_lost_device_is_an_error_and_never_a_pass_or_a_hang() {
    for lost in 0..2 {
        let rig = Rig::simulated(0);
        let mut pair = across(&rig, &small());
        pair.send(&[1, 2, 3]).unwrap();
        rig.simulator().unwrap().lose(&rig.devices()[lost]);
        assert_eq!(pair.receive().unwrap_err().kind(), ErrorKind::DeviceLost);
    }
}

#[test]
fn a_peer_copy_that_hangs_in_either_direction_makes_connect_time_out() {
    for skip in 0..2 {
        let rig = Rig::simulated(skip);
        rig.simulator().unwrap().hang_at_peer_copy(skip);
        let [from, to] = [0, 1].map(|index| stage(&rig.devices()[index]));
        let outcome = from.connect(&to, &small().timeout(Duration::from_millis(20)));
        assert!(matches!(outcome, Err(Error::Timeout { .. })), "{outcome:?}");
        // The copy may yet run, so its memory must still be there.
        rig.simulator().unwrap().resume();
        rig.simulator().unwrap().drain();
        assert_eq!(peer_copies(&rig), skip + 1);
    }
}

#[test]
fn a_run_time_probe_that_hangs_times_out_and_ends_the_boundary() {
    let rig = Rig::simulated(0);
    let mut pair = across(&rig, &small().probe_every(1).timeout(Duration::from_millis(20)));
    pair.assert_passes(1, 100);
    rig.simulator().unwrap().hang_at_peer_copy(0);
    assert!(matches!(pair.sender.probe(Activity::Idle), Err(Error::Timeout { .. })));
    assert!(matches!(pair.sender.send(&whole(&pair.sources[0])), Err(Error::Timeout { .. })));
    drop((pair.sender, pair.receiver));
    rig.simulator().unwrap().resume();
}

#[test]
fn a_boundary_whose_hop_has_hung_can_be_dropped() {
    let rig = Rig::simulated(0);
    let mut pair = across(&rig, &small().timeout(Duration::from_millis(20)));
    let before = peer_copies(&rig);
    rig.simulator().unwrap().hang_at_peer_copy(0);
    pair.send(&[1, 2, 3]).unwrap();
    drop((pair.sender, pair.receiver));
    assert_eq!(peer_copies(&rig), before);
    rig.simulator().unwrap().resume();
}

/// One payload over one boundary, in whichever way of checking `rng` picks. `None` if it was lost.
fn cross(
    (sender, receiver): &mut (Sender, Receiver),
    view: &memra_tensor::View<'_>,
    rng: &mut fastrand::Rng,
) -> Option<Payload> {
    let hop = sender.send(view).unwrap();
    for attempt in 0..3 {
        let arrival = if attempt == 0 { receiver.recv() } else { receiver.redeliver(hop) };
        let outcome = arrival.and_then(|arrival| {
            if rng.bool() {
                return arrival.verified();
            }
            let (payload, verdict) = arrival.provisional();
            verdict.wait().map(|()| payload)
        });
        match outcome {
            Ok(payload) => return Some(payload),
            Err(error) => assert_eq!(error.kind(), ErrorKind::Corrupt, "{error}"),
        }
    }
    (0..100).find(|_| receiver.discard(hop).is_ok()).unwrap();
    None
}

#[test]
fn under_random_corruption_every_accepted_payload_is_right() {
    let (mut accepted, mut failures, mut peer_hops) = (0, 0, 0);
    // A boundary leaves the peer route at its first failure, so there are many short-lived ones.
    for seed in 0.. {
        let (simulator, mut rng) = (Simulator::new(seed), fastrand::Rng::with_seed(seed));
        let [a, b, c] = [(); 3].map(|()| simulator.device());
        let placement = Placement::new(&[a, b.clone(), b, c]).unwrap();
        let mut boundaries = placement.connect(&small()).unwrap();
        let contents = pattern(seed, 3000);
        let source = uploaded(&placement.stages()[0], &contents);
        let mut dice = rng.fork();
        let faults = [Fault::FlipBit, Fault::Garble, Fault::Drop];
        simulator.corrupt_copies(move |_| faults.get(dice.usize(..75)).copied());
        for _ in 0..40 {
            let (start, len) = (rng.usize(..1000), *rng.choice(&[1, 500, 500, 2000]).unwrap());
            let mut trail = Vec::<Payload>::new();
            for boundary in &mut boundaries {
                peer_hops += usize::from(boundary.0.stats().route == Route::Peer);
                let first = whole(&source).narrow(0, start, len).unwrap();
                let input = trail.last().map_or(first, Payload::view);
                let Some(payload) = cross(boundary, &input, &mut rng) else { break };
                // Read in place, since a download could be corrupted too.
                let bytes = unsafe {
                    std::slice::from_raw_parts(payload.view().address() as *const u8, len)
                };
                assert_eq!(bytes, &contents[start..start + len]);
                trail.push(payload);
                accepted += 1;
            }
        }
        failures += boundaries.iter().map(|(sender, _)| sender.stats().failures).sum::<u64>();
        if accepted >= 10_000 {
            break;
        }
    }
    assert!(failures > 500 && peer_hops > 1000, "{failures} failures, {peer_hops} peer hops");
}
