use memra_core::ErrorKind;
use memra_core::testing::{Fault, Simulator};

use crate::{filled, read};

/// Fills a buffer on one stream, copies it on another behind a fence, and returns the copy.
fn hand_over(simulator: &Simulator) -> Vec<u8> {
    let device = simulator.device();
    let (producer, consumer) = (device.stream().unwrap(), device.stream().unwrap());
    let (from, to) = (filled(&device, 1, 64), filled(&device, 0, 64));
    unsafe { producer.fill(from.address(), 2, 64).unwrap() };
    consumer.wait(&producer.record().unwrap()).unwrap();
    unsafe { consumer.copy(to.address(), from.address(), 64).unwrap() };
    assert_eq!(read(&to), [0; 64], "nothing runs until the host waits");
    consumer.synchronize().unwrap();
    read(&to)
}

#[test]
fn a_missing_fence_shows_as_stale_bytes() {
    let simulator = Simulator::new(0);
    assert_eq!(hand_over(&simulator), [2; 64]);
    simulator.break_fences();
    assert_eq!(hand_over(&simulator), [1; 64]);
}

#[test]
fn odd_seeds_order_unfenced_streams_both_ways_and_repeatably() {
    let race = |seed| {
        let simulator = Simulator::new(seed);
        simulator.break_fences();
        hand_over(&simulator)[0]
    };
    let outcomes = || (1..64).step_by(2).map(race).collect::<Vec<_>>();
    assert!(outcomes().contains(&1) && outcomes().contains(&2));
    assert_eq!(outcomes(), outcomes());
}

#[test]
fn each_fault_damages_one_copy_in_its_own_way() {
    let simulator = Simulator::new(0);
    simulator.corrupt_copy(0, Fault::FlipBit);
    let flipped: u32 = hand_over(&simulator).iter().map(|byte| (byte ^ 2).count_ones()).sum();
    assert_eq!(flipped, 1);
    simulator.corrupt_copy(0, Fault::Garble);
    assert!(!hand_over(&simulator).contains(&2));
    simulator.corrupt_copy(1, Fault::Drop);
    assert_eq!(hand_over(&simulator), [2; 64]);
    assert_eq!(hand_over(&simulator), [0; 64]);
    assert_eq!(simulator.faults_injected(), 3);
}

#[test]
fn only_the_chosen_call_fails() {
    let simulator = Simulator::new(0);
    let device = simulator.device();
    simulator.fail_call(1);
    let outcomes = [(); 3].map(|()| device.alloc(8).map(drop).map_err(|error| error.kind()));
    assert_eq!(outcomes, [Ok(()), Err(ErrorKind::TryLater), Ok(())]);
}

#[test]
fn a_lost_device_runs_nothing_and_fails_its_waits() {
    let simulator = Simulator::new(0);
    let device = simulator.device();
    let (stream, word) = (device.stream().unwrap(), filled(&device, 0, 8));
    unsafe { stream.write_u64(word.address(), 1).unwrap() };
    let event = stream.record().unwrap();
    simulator.lose(&device);
    assert_eq!(event.is_complete().unwrap_err().kind(), ErrorKind::DeviceLost);
    assert_eq!(event.synchronize().unwrap_err().kind(), ErrorKind::DeviceLost);
    assert_eq!(read(&word), [0; 8]);
}
