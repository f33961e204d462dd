//! The prefix cache: moving entries, and finding them.

mod busy;
mod capacity;
mod compute;
mod disk;
mod engine;
mod lookups;
mod packed;
mod remote;
mod roles;
mod service;
mod steps;
mod transfers;

pub(crate) use roles::play_role;

use crate::harness::Bench;
use crate::state::Sample;

pub(crate) fn run(bench: &Bench) {
    bench.on_gpu("busy-copying", |gpu| busy::copying(gpu, None));
    bench.on_gpu("busy-paged", |gpu| busy::paged(gpu, None));
    bench.on_gpu("decode-beside-demotion", |gpu| busy::decode_beside_demotion(gpu, None));
    bench.on_gpu("decode-beside-demotion/no-write-ahead", |gpu| {
        busy::decode_beside_demotion(gpu, Some(0))
    });
    bench.on_gpu("publish-growth", steps::publish_growth);
    bench.on_gpu("scheduler-step", |gpu| steps::scheduler_step(bench, gpu));
    bench.on_gpu("restore-32k", |gpu| transfers::restore_from_host(gpu, 8, None));
    bench.on_gpu("restore-32k/unstaged", |gpu| transfers::restore_from_host(gpu, 8, Some(0)));
    bench.on_gpu("restore-4k", |gpu| transfers::restore_from_host(gpu, 1, None));
    bench.on_gpu("restore-4k/unstaged", |gpu| transfers::restore_from_host(gpu, 1, Some(0)));
    bench.on_gpu("demote-32k", |gpu| transfers::demote(bench, "demote-32k", gpu, None));
    bench.on_gpu("restore-device", transfers::restore_from_device);
    bench.on_gpu("restore-hybrid", transfers::restore_hybrid);
    bench.on_gpu("compute-beside-restore", |gpu| {
        compute::beside_restore(bench, "compute-beside-restore", gpu, None)
    });
    let sample = || Sample::of(bench.state.as_deref());
    bench.on_gpu("restore-packed", |gpu| busy::copying(gpu, Some(&sample()?)));
    bench.on_gpu("restore-packed/paged", |gpu| busy::paged(gpu, Some(&sample()?)));
    bench.on_gpu("demote-packed", |gpu| {
        transfers::demote(bench, "demote-packed", gpu, Some(&sample()?))
    });
    bench.on_gpu("compute-beside-packed", |gpu| {
        compute::beside_restore(bench, "compute-beside-packed", gpu, Some(&sample()?))
    });
    bench.on_gpu("packed-by-layer", |gpu| {
        packed::by_layer(bench, "packed-by-layer", gpu, &sample()?)
    });
    for (name, pages) in [
        ("packed-churn/2m", disk::LARGE),
        ("packed-churn/256k", (32, 1)),
        ("packed-churn/64k", disk::SMALL),
    ] {
        bench.on_gpu(name, |gpu| packed::after_churn(bench, name, gpu, pages, &sample()?, true));
        let name = &format!("{name}/plain");
        bench.on_gpu(name, |gpu| packed::after_churn(bench, name, gpu, pages, &sample()?, false));
    }
    bench.on_gpu("restore-shared", |gpu| service::restore(gpu, &sample()?));
    bench.on_gpu("restore-shared/two-ranks-one-card", |gpu| {
        service::two_ranks(bench, gpu, &sample()?)
    });
    bench.on_gpu("restore-after-restart", |gpu| service::after_restart(gpu, &sample()?));
    bench.on_cpu("lookup-shared", || service::lookup(bench));
    bench.on_cpu("packed-capacity", || capacity::full_host(&sample()?));
    bench.on_cpu("spill-disk", || disk::spill(bench, "spill-disk", disk::LARGE));
    bench.on_cpu("spill-disk/small", || disk::spill(bench, "spill-disk/small", disk::SMALL));
    bench.on_cpu("restore-disk", || disk::restore(bench, "restore-disk", disk::LARGE, None));
    bench.on_cpu("restore-disk/small", || {
        disk::restore(bench, "restore-disk/small", disk::SMALL, None)
    });
    bench.on_cpu("restore-disk/fast", || {
        disk::restore(bench, "restore-disk/fast", disk::LARGE, Some("/dev/shm"))
    });
    bench.on_cpu("reopen-growth", disk::reopen_growth);
    bench.on_cpu("restore-remote", remote::restore);
    bench.on_cpu("remote-full", || remote::full(32));
    bench.on_cpu("remote-full/5-samples", || remote::full(5));
    bench.on_cpu("lookup-growth", lookups::growth);
    bench.on_gpu("lookup-during-transfers", lookups::during_transfers);
}
