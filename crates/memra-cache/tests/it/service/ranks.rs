//! Schedulers and ranks that all stay alive.

use std::time::Duration;

use memra_cache::service::{Admin, Job, Lease, Owner, Scheduler};
use memra_cache::{Error, Layout, LoadStatus, Metadata, Model, Plane, PlaneProblem, State, Tier};
use memra_core::testing::{Fault, Simulator, on_every_backend};
use memra_core::{DType, Device, ErrorKind, Pinning};
use memra_pinned::wait;

use super::{
    Replica, WAIT, Worker, eventually, model, nothing_stays_leased, owner, place, two_ranks,
    wait_for_all,
};
use crate::engine::{PAGE, and_next, dense, text};
use crate::loads::block_on;
use crate::remote::Map;

/// Four ranks: two heads, a window on the last two, and state of their own.
fn hybrid(device: &Device) -> Layout {
    let heads = [0, 2].map(|first| {
        Plane::rows(format!("k{first}"), device, DType::BF16, 2048).on_ranks(first..first + 2)
    });
    let state = (0..4).map(|rank| {
        Plane::state(format!("ssm{rank}"), device, DType::F32).on_ranks(rank..rank + 1)
    });
    let window = Plane::rows("w/1/6", device, DType::F16, 13).window(6).on_ranks(2..4);
    Layout::new(PAGE, heads.into_iter().chain(state).chain([window])).unwrap()
}

on_every_backend! {
    fn each_rank_gets_its_own_planes_of_another_replicas_prompt(rig) {
        for (layout, hit) in [(dense as fn(&_) -> _, 20), (two_ranks, 20), (hybrid, 22)] {
            let ((_folder, socket), layout) = (place(), layout(rig.device()));
            let _owner = owner(&socket).start().unwrap();
            if rig.device().abilities().is_some_and(|card| card.pinning == Pinning::Allocated) {
                let refusal = Worker::connect(&socket, &layout, 0).err().unwrap();
                assert!(refusal.to_string().contains("memory that processes share"), "{refusal}");
                continue;
            }
            let [mut first, mut second] = [(); 2].map(|()| Replica::connect(&socket, &layout));
            assert_eq!(first.store(&text(1, 22)).unwrap(), 5 + usize::from(hit == 22));
            assert_eq!(second.store(&text(1, 22)).unwrap(), 0);
            assert_eq!([1, 2].map(|name| second.hit(&text(name, 22))), [hit, 0]);
            for start in [8, 10] {
                let restored = second.restore(&text(1, 22), start).unwrap();
                assert_eq!((restored.tokens(), restored.tokens_from(Tier::Host)), (hit, hit - 8));
            }
            nothing_stays_leased(first.scheduler.admin());
        }
    }
}

#[test]
fn replicated_planes_are_stored_once_and_packed() {
    let ((_folder, socket), layout) = (place(), two_ranks(&Device::cpu()));
    let _owner = owner(&socket).start().unwrap();
    let mut replica = Replica::connect(&socket, &layout);
    replica.store(&text(1, 40)).unwrap();
    let host = replica.scheduler.admin().stats().unwrap().host;
    assert_eq!(host.plain_bytes, 40 * 2 * (2 * 1024 + 1536));
    assert!(host.used_bytes < host.plain_bytes * 4 / 5, "{host:?}");
}

#[test]
fn an_entry_shows_only_once_every_rank_has_stored_it() {
    let ((_folder, socket), tokens) = (place(), text(1, 12));
    let _owner = owner(&socket).start().unwrap();
    let mut replica = Replica::connect(&socket, &two_ranks(&Device::cpu()));
    let (job, mut verdict) = replica.store_job(&tokens);
    let job = Job::from_bytes(job.to_bytes());
    for worker in &mut replica.workers {
        let early = verdict.wait_timeout(Duration::from_millis(50));
        assert!(matches!(early, Err(Error::Wait(wait::Error::Timeout(_)))));
        assert_eq!(
            replica.scheduler.probe(&replica.scope, &and_next(&tokens)).unwrap().tokens(),
            0
        );
        worker.compute(&tokens);
        worker.store(job).unwrap();
    }
    assert_eq!((block_on(verdict.into_future()).unwrap().tokens(), replica.hit(&tokens)), (12, 12));
}

#[test]
fn a_verdict_is_given_once() {
    let (_folder, socket) = place();
    let _owner = owner(&socket).start().unwrap();
    let mut replica = Replica::connect(&socket, &dense(&Device::cpu()));
    let (job, mut verdict) = replica.store_job(&text(1, 8));
    replica.workers[0].store(job).unwrap();
    assert_eq!(verdict.wait_timeout(Duration::MAX).unwrap().tokens(), 8);
    assert!(verdict.is_ready());
    for again in [verdict.poll().unwrap(), verdict.wait_timeout(WAIT), verdict.wait()] {
        assert!(matches!(again, Err(Error::Wait(wait::Error::Spent))));
    }
}

#[test]
fn a_store_with_nothing_to_copy_says_at_once_how_much_is_cached() {
    let (_folder, socket) = place();
    // It has room for 32 pages.
    let _owner = Owner::builder(&socket, 8 << 10).start().unwrap();
    let mut replica = Replica::connect(&socket, &dense(&Device::cpu()));
    let (scheduler, scope) = (replica.scheduler.clone(), replica.scope.clone());
    let look_up = |tokens: &[u32]| scheduler.lookup(&scope, tokens).unwrap();
    let covered = |lease: &mut Lease, tokens: &[u32]| {
        let (job, mut verdict) = lease.store(tokens).unwrap();
        let stored = verdict.poll().unwrap().unwrap();
        assert_eq!((job, stored.new_entries()), (None, 0));
        stored.tokens()
    };
    replica.store(&text(1, 8)).unwrap();
    assert_eq!(covered(&mut look_up(&text(1, 10)), &text(1, 10)), 8);

    let long = text(1, 128);
    let (mut writer, mut other) = (look_up(&long), look_up(&long));
    let job = writer.store(&long).unwrap().0.unwrap();
    assert_eq!([&mut writer, &mut other].map(|lease| covered(lease, &long)), [8; 2]);
    replica.workers[0].store(job).unwrap().wait().unwrap();
    assert_eq!([&mut writer, &mut other].map(|lease| covered(lease, &long)), [128; 2]);

    assert_eq!(covered(&mut look_up(&text(2, 8)), &text(2, 8)), 0, "leases hold all the room");
    scheduler.admin().purge("").unwrap();
    assert_eq!(covered(&mut writer, &long), 0);
}

#[test]
fn a_checkpoint_that_is_still_being_stored_is_not_reported_as_cached() {
    let (_folder, socket) = place();
    let _owner = owner(&socket).start().unwrap();
    let mut replica = Replica::connect(&socket, &crate::engine::hybrid(&Device::cpu()));
    replica.store(&text(1, 9)).unwrap();
    let (job, _) = replica.store_job(&text(1, 11));
    let again = |replica: &Replica| {
        let stored = replica.offer(&text(1, 11)).unwrap().1.poll().unwrap().unwrap();
        (stored.tokens(), stored.has_checkpoint())
    };
    assert_eq!(again(&replica), (8, false));
    replica.workers[0].store(job).unwrap().wait().unwrap();
    assert_eq!(again(&replica), (11, true));
}

#[test]
fn a_lease_that_is_still_loading_can_be_restored_later() {
    let ((_folder, socket), remote) = (place(), Map::default());
    let store = remote.clone();
    let _owner =
        owner(&socket).configure(move |cache| Ok(cache.remote(store.clone()))).start().unwrap();
    let replica = Replica::connect(&socket, &dense(&Device::cpu()));
    let stalled = remote.values.lock().unwrap();
    let mut lease = replica.scheduler.lookup_remote(&replica.scope, &text(1, 9), WAIT).unwrap();
    let refusal = lease.restore(0).map(drop);
    drop(stalled);
    assert!(matches!(refusal, Err(error @ Error::Loading) if error.kind() == ErrorKind::TryLater));
    eventually("the same call succeeds", || lease.restore(0).is_ok());
}

#[test]
fn a_hit_is_good_only_as_far_as_every_rank_verified_it() {
    let ((_folder, socket), simulator) = (place(), Simulator::new(1));
    let _owner = owner(&socket).configure(|cache| Ok(cache.packing(false))).start().unwrap();
    let mut replica = Replica::connect(&socket, &two_ranks(&Device::cpu()));
    replica.workers[1] = Worker::connect(&socket, &two_ranks(&simulator.device()), 1).unwrap();
    // Rank 1 copies three pages of its head, and then the same pages of the latent rows.
    for copy in 0..6 {
        let tokens = text(copy, 12);
        replica.store(&tokens).unwrap();
        let mut lease = replica.scheduler.lookup(&replica.scope, &and_next(&tokens)).unwrap();
        let (job, verdict) = lease.restore(0).unwrap();
        replica.workers[1].engine.scribble();
        simulator.drain();
        let mut copies = 0..;
        simulator.corrupt_copies(move |crossing| {
            let is_of_a_page = [PAGE * 2048, PAGE * 3072].contains(&crossing.bytes);
            (is_of_a_page && copies.next() == Some(copy)).then_some(Fault::FlipBit)
        });
        let ranks =
            wait_for_all(replica.workers.iter_mut().map(|worker| worker.restore(job, 0)).collect());
        let good = copy as usize % 3 * PAGE;
        for restored in ranks.unwrap().into_iter().chain(verdict.wait()) {
            assert_eq!((restored.tokens(), restored.failed()), (good, true), "copy {copy}");
        }
        replica.workers.iter().for_each(|worker| worker.check(&tokens[..good], 0));
        assert!(
            matches!(lease.store(&text(copy, 20)), Err(error) if error.kind() == ErrorKind::Corrupt)
        );
    }
}

#[test]
fn a_rank_that_refuses_its_memory_fails_the_job_for_all() {
    let ((_folder, socket), layout) = (place(), two_ranks(&Device::cpu()));
    let _owner = owner(&socket).start().unwrap();
    let mut replica = Replica::connect(&socket, &layout);
    let (job, verdict) = replica.store_job(&text(1, 12));
    let first = replica.workers[0].store(job).unwrap();
    assert!(replica.workers[0].store(job).unwrap_err().to_string().contains("already"));
    assert!(replica.workers[1].restore(job, 0).unwrap_err().to_string().contains("store's"));
    let Worker { rank, engine, .. } = &replica.workers[1];
    let refusal = rank.store(job, &State::new(&layout), &engine.streams[0]).unwrap_err();
    assert!(matches!(refusal, Error::Plane { problem: PlaneProblem::Unbound, .. }));
    assert!(
        verdict.wait().unwrap_err().to_string().contains("on rank 1, plane `heads@1` is not bound")
    );
    assert!(first.wait().is_err());
    assert_eq!((replica.hit(&text(1, 12)), replica.store(&text(1, 12)).unwrap()), (0, 3));

    let (job, verdict) =
        replica.scheduler.lookup(&replica.scope, &text(1, 13)).unwrap().restore(4).unwrap();
    assert!(matches!(replica.workers[0].restore(job, 0), Err(Error::WrongEngine(_))));
    assert!(verdict.wait().is_err());
    nothing_stays_leased(replica.scheduler.admin());
}

#[test]
fn a_lease_stores_as_its_request_grows_and_refuses_other_tokens() {
    let (_folder, socket) = place();
    let _owner = owner(&socket).start().unwrap();
    let mut replica = Replica::connect(&socket, &dense(&Device::cpu()));
    let mut lease = replica.scheduler.lookup(&replica.scope, &text(1, 6)).unwrap();
    for (tokens, new_entries) in [(6, 1), (7, 0), (17, 3), (9, 0), (20, 1)] {
        let stored = lease.store(&text(1, tokens)).unwrap().0.map(|job| {
            replica.workers[0].compute(&text(1, tokens));
            replica.workers[0].store(job).unwrap().wait().unwrap().new_entries()
        });
        assert_eq!(stored.unwrap_or(0), new_entries);
    }
    let diverged = lease.store(&[text(1, 8), text(2, 20)].concat()).unwrap_err();
    assert!(diverged.to_string().contains("from token 8"), "{diverged}");
    let mut lease = replica.scheduler.lookup(&replica.scope, &text(1, 21)).unwrap();
    assert_eq!((lease.tokens(), lease.truncate(9), replica.hit(&text(1, 20))), (20, 9, 20));
}

#[test]
fn a_checkpoint_keeps_its_sizes_and_metadata() {
    let (_folder, socket) = place();
    let _owner = owner(&socket).start().unwrap();
    let mut replica = Replica::connect(&socket, &crate::engine::hybrid(&Device::cpu()));
    let mut lease = replica.scheduler.lookup(&replica.scope, &text(1, 14)).unwrap();
    assert_eq!(lease.plan_checkpoints(3), [11]);
    assert!(
        lease
            .store_with_checkpoint(&text(1, 11), |_| None)
            .unwrap_err()
            .to_string()
            .contains("`ssm`")
    );
    let metadata = Metadata::new().with("base", 7).unwrap();
    lease.set_metadata(metadata.clone());
    let job = lease.store_with_checkpoint(&text(1, 11), |_| Some(1000)).unwrap().0.unwrap();
    replica.workers[0].compute(&text(1, 11));
    assert!(replica.workers[0].store(job).unwrap().wait().unwrap().has_checkpoint());
    let lease = replica.scheduler.lookup(&replica.scope, &text(1, 14)).unwrap();
    let checkpoint = lease.checkpoint().unwrap();
    assert_eq!(
        (checkpoint.position(), checkpoint.plane_bytes(2), checkpoint.metadata()),
        (11, Some(1000), &metadata)
    );
}

#[test]
fn only_equal_scopes_and_digests_share() {
    let (_folder, socket) = place();
    let _owner = owner(&socket).start().unwrap();
    let planes = [Plane::rows("k", &Device::cpu(), DType::F16, 8)];
    let layout = Layout::new(16, planes).unwrap().with_digest_keys().unwrap();
    let mut replica = Replica::connect(&socket, &layout);
    let (scheduler, plain) = (replica.scheduler.clone(), replica.scope.clone());
    let prompt = layout.digest_prompt(&[[1; 32], [2; 32], [3; 32]], 50).unwrap();
    replica.scope = plain.tenant("acme").adapter(16, "lora");
    replica.store(&prompt).unwrap();

    let other_weights = scheduler.scope(Model::new("model").with_fingerprint("other")).unwrap();
    let scopes =
        [other_weights.tenant("acme"), plain.clone(), plain.tenant("acme"), replica.scope.clone()];
    assert_eq!(
        scopes.map(|scope| scheduler.probe(&scope, &prompt).unwrap().tokens()),
        [0, 0, 16, 48]
    );
    // The second of these is not a digest's word, and must count all the same.
    for changed in [32 + 7, 32 + 8] {
        let mut other = prompt.clone();
        other[changed] ^= 1;
        assert_eq!(scheduler.lookup(&replica.scope, &other).unwrap().tokens(), 32);
    }
    assert!(matches!(scheduler.scope(Model::new("model")), Err(Error::NoFingerprint(_))));
    let stranger = Scheduler::connect(&socket, &layout, WAIT).unwrap().scope(model()).unwrap();
    assert!(matches!(scheduler.probe(&stranger, &prompt), Err(Error::Foreign(_))));
    assert!(matches!(
        scheduler.probe(&plain, &vec![0; (1 << 23) + 1]),
        Err(Error::TooLarge { .. })
    ));
}

#[test]
fn the_lower_tiers_outlive_an_owner_and_are_purged_through_it() {
    let ((folder, socket), layout, remote) = (place(), hybrid(&Device::cpu()), Map::default());
    let start = |has_disk: bool| {
        let (disk, remote) = (folder.path().join("disk"), remote.clone());
        let tiers = move |cache: memra_cache::Builder| {
            Ok(if has_disk { cache.disk(&disk, 64 << 20) } else { cache }.remote(remote.clone()))
        };
        owner(&socket).configure(tiers).start().unwrap()
    };
    let first = start(true);
    let admin = Admin::connect(&socket, WAIT).unwrap();
    assert_eq!(admin.purge("").unwrap_err().kind(), ErrorKind::TryLater);
    let mut replica = Replica::connect(&socket, &layout);
    replica.store(&text(1, 22)).unwrap();
    assert_eq!(replica.scheduler.share(&replica.scope, &text(1, 22)).unwrap().wait().unwrap(), 22);
    first.close().unwrap();

    let second = start(false);
    let mut replica = Replica::connect(&socket, &layout);
    let mut lease = replica.scheduler.lookup_remote(&replica.scope, &text(1, 23), WAIT).unwrap();
    assert_eq!(
        (lease.wait(), lease.tokens(), replica.hit(&text(1, 22))),
        (LoadStatus::Resident, 22, 22)
    );
    drop(second);

    let _third = start(true);
    let mut replica = Replica::connect(&socket, &layout);
    assert_eq!(replica.restore(&text(1, 22), 0).unwrap().tokens_from(Tier::Disk), 22);
    replica.scheduler.admin().clear().unwrap();
    assert_eq!(replica.restore(&text(1, 22), 0).unwrap().tokens_from(Tier::Disk), 22);
    replica.scheduler.admin().purge("").unwrap();
    assert_eq!(replica.hit(&text(1, 22)), 0);
}

#[test]
fn each_follower_of_events_starts_with_a_snapshot_and_gets_another_after_a_gap() {
    let (_folder, socket) = place();
    let _owner = owner(&socket).configure(|cache| Ok(cache.events(4))).start().unwrap();
    let mut replica = Replica::connect(&socket, &dense(&Device::cpu()));
    let [early, late] = [(); 2].map(|()| Admin::connect(&socket, WAIT).unwrap());
    let take = |admin: &Admin| {
        admin.take_events().map(|taken| (taken.is_snapshot, taken.events.len())).unwrap()
    };
    assert_eq!(take(&early), (true, 0));
    replica.store(&text(1, 12)).unwrap();
    assert_eq!([&late, &early, &early].map(take), [(true, 3), (false, 3), (false, 0)]);
    replica.store(&text(2, 8)).unwrap();
    assert_eq!([&late, &early].map(take), [(false, 2); 2]);
    replica.store(&text(3, 20)).unwrap();
    assert_eq!([&late, &early, &late].map(take), [(true, 10), (true, 10), (false, 0)]);
}
