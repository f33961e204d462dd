//! The prefix cache: moving entries, and finding them.

mod busy;
mod capacity;
mod compute;
mod engine;
mod lookups;
mod lower;
mod steps;
mod transfers;

use crate::harness::Bench;
use crate::state::Sample;

pub(crate) fn run(bench: &Bench) {
    bench.on_gpu("busy-copying", busy::copying);
    bench.on_gpu("busy-paged", busy::paged);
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
    bench.on_gpu("demote-32k", |gpu| transfers::demote(bench, gpu));
    bench.on_gpu("restore-device", transfers::restore_from_device);
    bench.on_gpu("restore-hybrid", transfers::restore_hybrid);
    bench.on_gpu("compute-beside-restore", |gpu| compute::beside_restore(bench, gpu));
    bench.on_cpu("packed-capacity", || capacity::full_host(&Sample::of(bench)?));
    bench.on_cpu("spill-disk", lower::spill_disk);
    bench.on_cpu("restore-disk", lower::restore_disk);
    bench.on_cpu("restore-remote", lower::restore_remote);
    bench.on_cpu("reopen-growth", lower::reopen_growth);
    bench.on_cpu("lookup-growth", lookups::growth);
    bench.on_gpu("lookup-during-transfers", lookups::during_transfers);
}
