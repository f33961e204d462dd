//! Each check builds a boundary of its own between two stages.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use memra_pp::{Activity, Config, Error, Stage, Stats};
use memra_tensor::{DType, Root, View};
use serde_json::json;

use crate::report::Finding;

const PLANNED_BYTES: usize = 64 << 10;
const CYCLE_COPIES: u64 = 32_768;
const CYCLE_PROBES: u64 = 4;

/// The driver's own peer copy, with none of the transport around it.
pub(crate) fn peer_copy([from, to]: [&Stage; 2], limit: Duration) -> Result<Finding> {
    if from.device().is_cuda() != to.device().is_cuda() {
        let text = "skipped between the host and a GPU".into();
        return Ok(Finding { text, figures: json!({"skipped": true}) });
    }
    let sent = pattern(0, 1 << 20);
    let inverse: Vec<u8> = sent.iter().map(|byte| !byte).collect();
    let (source, target) = (uploaded(from, &sent)?, uploaded(to, &inverse)?);
    let (source_at, target_at) = (whole(&source)?.address(), whole(&target)?.address());
    // SAFETY: both roots are idle and hold that many bytes, and are fenced before they are used.
    unsafe {
        from.stream().copy_peer((to.device(), target_at), (from.device(), source_at), sent.len())?
    };
    let copied = from.stream().record()?;
    for root in [&source, &target] {
        root.keep_alive().fence(&copied);
    }
    let start = Instant::now();
    while !copied.is_complete()? {
        if start.elapsed() > limit {
            // Freeing them would wait for the copy.
            std::mem::forget((source, target));
            return Err(Error::Timeout { what: "end of the copy", after: limit }.into());
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    compare(&whole(&target)?.download(to.stream())?, &sent)?;
    Ok(Finding {
        text: format!("{} bytes, bit-exact", sent.len()),
        figures: json!({"bytes": sent.len()}),
    })
}

/// Four payloads, each larger than planned.
pub(crate) fn payloads([from, to]: [&Stage; 2], config: &Config, slots: usize) -> Result<Finding> {
    let (mut sender, mut receiver) =
        from.connect(to, &config.clone().planned_bytes(PLANNED_BYTES))?;
    let mut used = Vec::new();
    for hop in 0..4 {
        let sent = pattern(hop as u64 + 1, (PLANNED_BYTES << (2 * hop)) + 4099);
        sender.send(&whole(&uploaded(from, &sent)?)?)?;
        let payload = receiver.recv()?.verified()?;
        compare(&payload.view().download(to.stream())?, &sent)?;
        used.push(payload.slot());
    }
    ensure!(used.iter().copied().eq((0..4).map(|hop| hop % slots)), "the slots were {used:?}");
    let route = clean(sender.stats())?.route.to_string();
    let text = format!("4 bit-exact by the {route} route, in slots {used:?}");
    Ok(Finding { text, figures: json!({"route": route, "slots": used}) })
}

/// Median times from the call that sends to the verdict on the host.
pub(crate) fn speed([from, to]: [&Stage; 2], config: &Config) -> Result<Finding> {
    const LARGE: usize = 32 << 20;
    let (mut sender, mut receiver) = from.connect(to, &config.clone().slots(1))?;
    let source = uploaded(from, &pattern(5, LARGE))?;
    let mut median = |bytes: usize, runs: usize| -> Result<f64> {
        let mut seconds = Vec::new();
        for _ in 0..runs {
            let start = Instant::now();
            sender.send(&source.view(DType::U8, &[bytes])?)?;
            receiver.recv()?.verified()?;
            seconds.push(start.elapsed().as_secs_f64());
        }
        seconds.sort_by(f64::total_cmp);
        Ok(seconds[runs / 2])
    };
    let (latency, bandwidth) =
        (median(16 << 10, 51)? * 1e6, LARGE as f64 / median(LARGE, 5)? / 1e9);
    let route = clean(sender.stats())?.route.to_string();
    Ok(Finding {
        text: format!("{route} route, {latency:.1} us for 16 KiB, {bandwidth:.1} GB/s for 32 MiB"),
        figures: json!({"route": route, "latency_us": latency, "bandwidth_gb_s": bandwidth}),
    })
}

pub(crate) fn probe_cycle([from, to]: [&Stage; 2], config: &Config) -> Result<Finding> {
    // Two contexts on a card take turns in time slices, so many hops should share one.
    const SLOTS: u64 = 64;
    let config = config.clone().slots(SLOTS as usize).planned_bytes(2 << 20);
    let (mut sender, mut receiver) = from.connect(to, &config)?;
    let source = uploaded(from, &pattern(6, 1024))?;
    for _ in 0..CYCLE_COPIES / SLOTS {
        for _ in 0..SLOTS {
            sender.send(&whole(&source)?)?;
        }
        let verdicts = (0..SLOTS).map(|_| Ok(receiver.recv()?.provisional().1));
        for verdict in verdicts.collect::<Result<Vec<_>>>()? {
            verdict.wait()?;
        }
        sender.probe(Activity::Idle)?;
    }
    let Stats { copies, probes, .. } = clean(sender.stats())?;
    ensure!(probes == CYCLE_PROBES, "{probes} probes ran in {copies} copies, not {CYCLE_PROBES}");
    let text = format!("{copies} copies, {probes} probes, no failure");
    Ok(Finding { text, figures: json!({"copies": copies, "probes": probes}) })
}

/// The transport survives a bad link, but a host that has one does not qualify.
fn clean(stats: Stats) -> Result<Stats> {
    let Stats { failures, route, .. } = stats;
    ensure!(failures == 0, "{failures} copies were wrong, and the route is now {route}");
    Ok(stats)
}

fn compare(arrived: &[u8], sent: &[u8]) -> Result<()> {
    let wrong = || arrived.iter().zip(sent).filter(|(got, sent)| got != sent).count();
    ensure!(arrived == sent, "{} of {} bytes arrived wrong", wrong(), sent.len());
    Ok(())
}

fn pattern(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

fn uploaded(stage: &Stage, bytes: &[u8]) -> Result<Root> {
    let mut root = Root::alloc(stage.device(), bytes.len())?;
    root.view_mut(DType::U8, &[bytes.len()])?.upload(bytes, stage.stream())?;
    Ok(root)
}

fn whole(root: &Root) -> Result<View<'_>> {
    Ok(root.view(DType::U8, &[root.extent().len()])?)
}

#[cfg(test)]
mod tests {
    use memra_core::testing::{Fault, Simulator};
    use memra_pp::Census;

    use super::*;
    use crate::report::Report;

    #[test]
    fn a_peer_copy_that_hangs_is_a_failure_and_the_last_check() {
        let simulator = Simulator::new(0);
        let stages = [(); 2].map(|()| Stage::new(simulator.device().stream().unwrap()));
        simulator.hang_at_peer_copy(0);
        let mut report = Report::new(&Census::of([]).unwrap(), true);
        report.add(0, "peer copy", || peer_copy(stages.each_ref(), Duration::ZERO));
        report.add(0, "payloads", || payloads(stages.each_ref(), &Config::new(), 2));
        assert_eq!(report.finish(), 1);
    }

    #[test]
    fn a_host_whose_peer_copies_are_wrong_fails_every_check_that_uses_them() {
        let simulator = Simulator::new(0);
        let stages = [(); 2].map(|()| Stage::new(simulator.device().stream().unwrap()));
        simulator.corrupt_copies(|copy| copy.peer.then_some(Fault::FlipBit));
        let (pair, config) = (stages.each_ref(), Config::new());
        assert!(peer_copy(pair, Duration::MAX).is_err() && payloads(pair, &config, 2).is_err());
        assert!(payloads(pair, &config.host_bounce(true), 2).is_ok());
    }
}
