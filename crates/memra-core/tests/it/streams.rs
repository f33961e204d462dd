use std::panic::{AssertUnwindSafe, catch_unwind};

use memra_core::testing::{Rig, on_every_backend, on_every_pair};
use memra_core::{Device, Error, ErrorKind};

use crate::{filled, read};

const BYTES: usize = 3 << 20;

on_every_backend! {
    fn an_event_orders_two_streams(rig) {
        let device = rig.device();
        let (up, down) = (device.stream().unwrap(), device.urgent_stream().unwrap());
        let (from, to) = (filled(device, 7, BYTES), filled(device, 0, BYTES));
        let between = device.alloc(BYTES).unwrap();
        unsafe { up.copy(between.address(), from.address(), BYTES).unwrap() };
        down.wait(&up.record().unwrap()).unwrap();
        unsafe { down.copy(to.address(), between.address(), BYTES).unwrap() };
        down.record_blocking().unwrap().synchronize().unwrap();
        assert_eq!(read(&to), vec![7; BYTES]);
    }

    fn a_batch_of_copies_moves_each_range_and_nothing_else(rig) {
        let (device, stream) = (rig.device(), rig.device().stream().unwrap());
        let (from, to) = (filled(device, 7, BYTES), filled(device, 0, BYTES));
        let between = device.alloc(BYTES).unwrap();
        let ranges = [1..2, 5..(2 << 20) + 3, BYTES - 4096..BYTES];
        for (to, from) in [(between.address(), from.address()), (to.address(), between.address())] {
            let copies = ranges.clone().map(|range| (to + range.start as u64, from + range.start as u64, range.len()));
            unsafe { stream.copy_all(&copies).unwrap() };
        }
        stream.synchronize().unwrap();
        let mut expected = vec![0; BYTES];
        ranges.into_iter().for_each(|range| expected[range].fill(7));
        assert!(read(&to) == expected);
    }

    fn an_event_covers_itself_and_the_earlier_ones_of_its_stream(rig) {
        let (stream, other) = (rig.device().stream().unwrap(), rig.device().stream().unwrap());
        let [first, second, foreign] = [&stream, &stream, &other].map(|on| on.record().unwrap());
        assert!(first.covers(&first.clone()) && second.covers(&first));
        assert!(!first.covers(&second) && !foreign.covers(&first));
    }

    fn polling_an_event_ends_with_the_word_written(rig) {
        let stream = rig.device().stream().unwrap();
        let word = filled(rig.device(), 0, 8);
        unsafe { stream.write_u64(word.address(), u64::MAX).unwrap() };
        let event = stream.record().unwrap();
        while !event.is_complete().unwrap() {}
        assert_eq!(read(&word), [0xff; 8]);
    }

    fn a_device_can_address_its_own_memory(rig) {
        assert!(rig.device().can_access_peer(rig.device()).unwrap());
        rig.device().enable_peer_access(rig.device()).unwrap();
    }

    fn empty_allocations_work_and_absurd_ones_are_refused(rig) {
        assert!(rig.device().alloc(0).unwrap().is_empty());
        assert!(filled(rig.device(), 0, 0).is_empty());
        let error = rig.device().alloc(1 << 60).unwrap_err();
        assert!(matches!(error, Error::OutOfMemory { bytes, .. } if bytes == 1 << 60), "{error}");
    }
}

on_every_pair! {
    fn a_peer_copy_crosses_devices(rig) {
        let [first, second] = rig.devices() else { panic!() };
        assert_ne!(first, second);
        let (sender, receiver) = (first.stream().unwrap(), second.stream().unwrap());
        let (from, to) = (first.alloc(BYTES).unwrap(), second.alloc(BYTES).unwrap());
        let seen = filled(first, 0, BYTES);
        unsafe {
            sender.fill(from.address(), 9, BYTES).unwrap();
            sender.copy_peer((second, to.address()), (first, from.address()), BYTES).unwrap();
            receiver.wait(&sender.record().unwrap()).unwrap();
            receiver.copy(seen.address(), to.address(), BYTES).unwrap();
        }
        second.synchronize().unwrap();
        assert_eq!(read(&seen), vec![9; BYTES]);
    }
}

#[test]
fn a_gpu_that_is_not_there_is_an_error_not_a_fallback() {
    let error = Device::cuda(4096).unwrap_err();
    assert!(matches!(error, Error::CudaUnavailable { .. } | Error::NoSuchDevice { .. }));
    assert!(error.to_string().contains("CUDA"), "{error}");
}

#[test]
fn a_driver_error_prints_and_classifies_itself_without_a_driver() {
    let error = Error::Driver { call: "cuEventQuery", code: 700 };
    assert_eq!(error.to_string(), "cuEventQuery failed with CUDA_ERROR_ILLEGAL_ADDRESS (700)");
    assert_eq!(error.kind(), ErrorKind::DeviceLost);
}

#[test]
fn every_status_that_cuda_calls_sticky_loses_the_device() {
    for code in [226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911] {
        assert_eq!(Error::Driver { call: "cuEventQuery", code }.kind(), ErrorKind::DeviceLost);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_a_panic_ends_the_capture() {
    let stream = Rig::gpu().device().stream().unwrap();
    let capture = AssertUnwindSafe(|| stream.capture::<Error>(|| panic!("the work failed")));
    assert!(catch_unwind(capture).is_err());
    assert!(!stream.is_capturing().unwrap());
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_capture_survives_our_calls_on_another_thread() {
    let rig = Rig::gpu();
    let (device, stream) = (rig.device(), rig.device().stream().unwrap());
    let (memory, seen) = (device.alloc(64).unwrap(), filled(device, 0, 64));
    let earlier = device.stream().unwrap().record().unwrap();
    let graph = stream.capture(|| {
        assert!(stream.is_capturing()?);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                earlier.synchronize().unwrap();
                assert!(earlier.is_complete().unwrap());
                std::mem::forget(device.alloc(1 << 20).unwrap());
            });
        });
        unsafe { stream.fill(memory.address(), 5, 64) }
    });
    let start = stream.record_timed().unwrap();
    unsafe {
        stream.replay(&graph.unwrap()).unwrap();
        stream.copy(seen.address(), memory.address(), 64).unwrap();
    }
    let end = stream.record_timed().unwrap();
    end.synchronize().unwrap();
    assert_eq!(read(&seen), [5; 64]);
    assert!(!end.elapsed_since(&start).unwrap().is_zero());
}
