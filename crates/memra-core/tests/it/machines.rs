//! What differs between machines: how memory is pinned, how words are written, and forks.

use memra_core::testing::{Rig, Simulator, on_every_backend};
use memra_core::{Device, HostMemory};

use crate::{filled, read};

/// Spans several of the parts that `Rig::gpu_fallback_parts` registers.
const BYTES: usize = (5 << 20) + 12_345;

on_every_backend! {
    fn pinned_memory_starts_zeroed_and_page_aligned_even_when_it_is_reused(rig) {
        let _neighbour = filled(rig.device(), 1, 100);
        for bytes in [1, 100, 5000, BYTES] {
            drop(filled(rig.device(), 0xff, bytes));
            let memory = HostMemory::new(rig.device(), bytes).unwrap();
            assert_eq!(memory.address() % 4096, 0);
            assert!(read(&memory) == vec![0; bytes]);
        }
    }

    fn copies_that_start_anywhere_cross_the_seams_of_pinned_memory(rig) {
        let (device, stream) = (rig.device(), rig.device().stream().unwrap());
        let pattern: Vec<u8> = (0..BYTES).map(|index| (index % 251) as u8).collect();
        let [first, second, third] = [(); 3].map(|()| filled(device, 0, BYTES));
        let on_device = device.alloc(BYTES).unwrap();
        let len = BYTES - 1000;
        unsafe {
            first.as_ptr().as_ptr().copy_from(pattern.as_ptr(), BYTES);
            stream.copy(on_device.address() + 3, first.address() + 1000, len).unwrap();
            stream.copy(second.address() + 77, on_device.address() + 3, len).unwrap();
            stream.copy(third.address(), second.address() + 77, len).unwrap();
        }
        stream.synchronize().unwrap();
        assert!(read(&third) == [&pattern[1000..], &[0; 1000]].concat());
    }

    fn a_word_arrives_only_after_the_bytes_before_it(rig) {
        let (device, stream) = (rig.device(), rig.device().stream().unwrap());
        let (source, seen) = (device.alloc(BYTES).unwrap(), filled(device, 0, BYTES));
        let word = filled(device, 0, 8);
        for round in 1..=20 {
            let value = u64::from(round) << 32 | 1;
            unsafe {
                stream.fill(source.address(), round, BYTES).unwrap();
                stream.copy(seen.address(), source.address(), BYTES).unwrap();
                stream.write_u64(word.address(), value).unwrap();
            }
            let backstop = stream.record().unwrap();
            let arrived = || unsafe { word.as_ptr().cast::<u64>().read_volatile() } == value;
            while !arrived() && !backstop.is_complete().unwrap() {}
            assert!(arrived());
            assert_eq!(unsafe { seen.as_ptr().add(BYTES - 1).read_volatile() }, round);
        }
        stream.synchronize().unwrap();
    }
}

/// Forks, and returns what `ask` says in the child.
fn in_a_child(ask: impl FnOnce() -> bool) -> bool {
    let mut status = 0;
    match unsafe { libc::fork() } {
        0 => unsafe { libc::_exit(i32::from(ask())) },
        child => assert_eq!(unsafe { libc::waitpid(child, &mut status, 0) }, child),
    }
    assert!(libc::WIFEXITED(status), "the child was killed");
    libc::WEXITSTATUS(status) == 1
}

fn is_mapped(address: u64) -> bool {
    unsafe { libc::msync(address as *mut _, 1, libc::MS_ASYNC) == 0 }
}

fn assert_a_fork_leaves_pinned_memory_behind(device: &Device) {
    let memory = filled(device, 7, BYTES);
    assert!(!in_a_child(|| is_mapped(memory.address())));
    let (stream, seen) = (device.stream().unwrap(), filled(device, 0, BYTES));
    unsafe { stream.copy(seen.address(), memory.address(), BYTES).unwrap() };
    stream.synchronize().unwrap();
    assert!(read(&seen) == vec![7; BYTES]);
}

#[test]
fn a_fork_leaves_pinned_memory_behind_and_shares_the_hosts_own() {
    assert_a_fork_leaves_pinned_memory_behind(&Simulator::new(0).device());
    let unpinned = filled(&Device::cpu(), 7, BYTES);
    assert!(in_a_child(|| is_mapped(unpinned.address())));
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_a_fork_leaves_pinned_memory_behind() {
    assert_a_fork_leaves_pinned_memory_behind(Rig::gpu().device());
}

#[test]
fn a_child_that_drops_pinned_memory_keeps_what_it_has_mapped_in_its_place() {
    let memory = filled(&Simulator::new(0).device(), 7, 4096);
    let address = memory.address();
    assert!(in_a_child(move || {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED;
        unsafe { libc::mmap(address as *mut _, 4096, libc::PROT_READ, flags, -1, 0) };
        drop(memory);
        is_mapped(address)
    }));
}
