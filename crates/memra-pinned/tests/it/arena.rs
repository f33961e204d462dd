use std::num::NonZeroUsize;

use memra_core::testing::{Simulator, on_every_backend};
use memra_core::{DType, Device, ErrorKind};
use memra_pinned::{Arena, Error, Extents, PinnedBuf};
use memra_tensor::ProviderKind;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

on_every_backend! {
    fn an_arena_is_exactly_its_budget(rig) {
        let budget = (4 << 20) + 1;
        let arena = Arena::reserve(rig.device(), budget).unwrap();
        assert!(matches!(arena.lease(budget + 1), Err(Error::ArenaFull { .. })));
        let all = arena.lease(budget).unwrap().fill(1);
        let stats = arena.stats();
        assert_eq!((stats.capacity, stats.leased, stats.free), (budget, budget, 0));
        assert!(!stats.reserve_time.is_zero());
        assert!(arena.lease(0).unwrap().fill(0).is_empty());
        drop(all);
        assert_eq!(arena.stats().free, budget);
    }

    fn a_lease_becomes_a_root_and_returns_when_the_root_goes(rig) {
        let arena = Arena::reserve(rig.device(), 4096).unwrap();
        let root = arena.lease(8).unwrap().write(&[1.5f32, -2.0]).unwrap().into_root();
        assert_eq!(root.provider_kind(), ProviderKind::Pinned);
        assert_eq!(root.view(DType::F32, &[2]).unwrap().as_slice::<f32>().unwrap(), [1.5, -2.0]);
        let in_flight = root.into_keep_alive();
        assert_eq!(arena.stats().leased, Arena::ALIGNMENT);
        drop(in_flight);
        assert_eq!(arena.stats().leased, 0);
    }
}

#[test]
fn recycled_memory_is_not_zeroed() {
    let arena = Arena::reserve(&Device::cpu(), 64).unwrap();
    drop(arena.lease(64).unwrap().fill(7));
    assert_eq!(*unsafe { arena.lease(64).unwrap().assume_written() }, [7; 64]);
}

#[test]
fn a_partial_write_does_not_make_a_lease_readable() {
    let arena = Arena::reserve(&Device::cpu(), 64).unwrap();
    let partial = arena.lease(64).unwrap().write(&[0u8; 63]);
    assert!(matches!(partial, Err(Error::LengthMismatch { expected: 64, actual: 63 })));
}

#[test]
fn three_bytes_are_not_an_f32() {
    let buffer = PinnedBuf::zeroed(&Device::cpu(), 3).unwrap();
    assert_eq!(*buffer, [0; 3]);
    let root = buffer.into_root();
    let refused = root.slice::<f32>(root.extent());
    assert!(matches!(refused, Err(memra_tensor::Error::PartialElement { len: 3, .. })));
}

#[test]
fn a_budget_beyond_the_machine_is_refused_with_the_numbers() {
    let error = Arena::reserve(&Device::cpu(), 1 << 50).unwrap_err();
    let Error::NoHeadroom { headroom, .. } = &error else { panic!("{error}") };
    for number in [1 << 50, headroom.available, headroom.margin] {
        assert!(error.to_string().contains(&number.to_string()), "{error}");
    }
}

#[test]
fn a_refusal_to_pin_is_an_error_and_the_next_try_works() {
    let simulator = Simulator::new(0);
    let device = simulator.device();
    simulator.fail_call(0);
    assert_eq!(Arena::reserve(&device, 1 << 20).unwrap_err().kind(), ErrorKind::TryLater);
    assert_eq!(Arena::reserve(&device, 1 << 20).unwrap().stats().free, 1 << 20);
}

fn longest_free(taken: &[bool]) -> usize {
    taken.split(|&taken| taken).map(<[bool]>::len).max().unwrap_or(0)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn the_arena_agrees_with_a_map_of_its_bytes(
        budget in 0..6000usize,
        steps in prop::collection::vec((prop::collection::vec(0..1500usize, 0..4), any::<prop::sample::Index>()), 1..40),
    ) {
        let arena = Arena::reserve(&Device::cpu(), budget).unwrap();
        let base = arena.lease(budget).unwrap().address();
        let padded = |lease: &memra_pinned::Blank| {
            let start = (lease.address() - base) as usize;
            start..(start + lease.len().next_multiple_of(Arena::ALIGNMENT)).min(budget)
        };
        let (mut taken, mut held) = (vec![false; budget], Vec::new());
        for (sizes, victim) in steps {
            match arena.lease_all(&sizes) {
                Ok(leases) => {
                    prop_assert_eq!(leases.iter().map(|lease| lease.len()).collect::<Vec<_>>(), sizes);
                    for lease in leases {
                        prop_assert_eq!(lease.address() % Arena::ALIGNMENT as u64, 0);
                        prop_assert!(padded(&lease).len() >= lease.len());
                        prop_assert!(!taken[padded(&lease)].contains(&true));
                        taken[padded(&lease)].fill(true);
                        held.push(lease);
                    }
                }
                Err(Error::ArenaFull { largest, .. }) => {
                    prop_assert_eq!(largest, longest_free(&taken));
                    let needed: usize = sizes.iter().map(|size| size.next_multiple_of(Arena::ALIGNMENT)).sum();
                    prop_assert!(needed > largest);
                    if !held.is_empty() {
                        taken[padded(&held.swap_remove(victim.index(held.len())))].fill(false);
                    }
                }
                Err(other) => panic!("{other}"),
            }
            prop_assert_eq!(arena.stats().leased, taken.iter().filter(|&&taken| taken).count());
        }
        drop(held);
        prop_assert!(arena.lease(budget).is_ok());
    }

    #[test]
    fn taking_within_a_range_takes_just_what_was_free_there(
        ranges in prop::collection::vec((0..64usize, 0..16usize), 1..12),
    ) {
        let (mut extents, mut taken) = (Extents::new(80, NonZeroUsize::MIN), [false; 80]);
        for (start, len) in ranges {
            let free = taken[start..start + len].iter().filter(|&&taken| !taken).count();
            prop_assert_eq!(extents.take_within(start..start + len), free);
            taken[start..start + len].fill(true);
            prop_assert_eq!(extents.largest(), longest_free(&taken));
        }
    }
}
