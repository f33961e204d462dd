//! Checked hops between pipeline stages, beside the bare copies that they replace.

use std::collections::VecDeque;

use anyhow::Result;
use memra_core::{Device, HostMemory, Stream};
use memra_pp::{Config, Payload, Placement, Receiver, Sender, Verdict};
use memra_tensor::{DType, Root};

use crate::harness::{Bench, Figure, medians, seconds};

const SMALL: usize = 16 << 10;
const LARGE: usize = 64 << 20;
/// The chain collects each verdict this many hops late: one for each of its slots.
const VERDICTS_OWED: usize = 4;

pub(crate) fn run(bench: &Bench) {
    bench.on_gpu("pp-hop-16k", |gpu| {
        let (ours, baseline) = chain(gpu, SMALL, 1000)?;
        Ok(Figure::cost(ours * 1e6, baseline * 1e6, "us/hop"))
    });
    bench.on_gpu("pp-hop-64m", |gpu| {
        let (ours, baseline) = chain(gpu, LARGE, 20)?;
        Ok(Figure::bandwidth(LARGE, ours, baseline))
    });
    bench.on_gpu("pp-bounce-64m", bounce);
}

/// Seconds a hop, for a payload passed back and forth between two streams, each hop reading what
/// the last one delivered. Every verdict is collected inside the time.
fn chain(gpu: &Device, bytes: usize, hops: usize) -> Result<(f64, f64)> {
    let placement = Placement::new(&[gpu.clone(), gpu.clone()])?;
    let [a, b] = [&placement.stages()[0], &placement.stages()[1]];
    let config = Config::new().planned_bytes(bytes);
    let mut boundaries: [(Sender, Receiver); 2] = [a.connect(b, &config)?, b.connect(a, &config)?];
    let buffers = [filled(a.stream(), bytes)?, filled(a.stream(), bytes)?];
    let source = buffers[0].view(DType::U8, &[bytes])?;
    let mut verdicts = VecDeque::new();
    let ours = || {
        seconds(|| {
            let mut held: Option<Payload> = None;
            for hop in 0..hops {
                let (sender, receiver) = &mut boundaries[hop % 2];
                sender.send(&held.as_ref().map_or_else(|| source.clone(), |held| held.view()))?;
                drop(held.take());
                let (payload, verdict) = receiver.recv()?.provisional();
                held = Some(payload);
                verdicts.push_back(verdict);
                if verdicts.len() > VERDICTS_OWED {
                    verdicts.pop_front().map(Verdict::wait).transpose()?;
                }
            }
            verdicts.drain(..).try_for_each(|verdict| Ok(verdict.wait()?))
        })
    };
    let addresses = [source.address(), buffers[1].view(DType::U8, &[bytes])?.address()];
    let streams = [a.stream(), b.stream()];
    let bare = || {
        seconds(|| {
            for hop in 0..hops {
                let (from, to) = (hop % 2, 1 - hop % 2);
                // SAFETY: the buffers outlive the synchronisation below, and events order the hops.
                unsafe { streams[from].copy(addresses[to], addresses[from], bytes)? };
                streams[to].wait(&streams[from].record()?)?;
            }
            Ok(streams[hops % 2].synchronize()?)
        })
    };
    let copies_alone = || {
        seconds(|| {
            for hop in 0..hops {
                // SAFETY: as above, on one stream.
                unsafe { streams[0].copy(addresses[1 - hop % 2], addresses[hop % 2], bytes)? };
            }
            Ok(streams[0].synchronize()?)
        })
    };
    let (ours, baseline) =
        if bytes == SMALL { medians(21, ours, bare)? } else { medians(21, ours, copies_alone)? };
    Ok((ours / hops as f64, baseline / hops as f64))
}

/// One payload at a time, from the call that sends to its verdict.
fn bounce(gpu: &Device) -> Result<Figure> {
    let placement = Placement::new(&[gpu.clone(), gpu.clone()])?;
    let config = Config::new().planned_bytes(LARGE).host_bounce(true);
    let (mut sender, mut receiver) = placement.connect(&config)?.remove(0);
    let stream = placement.stages()[0].stream();
    let (source, target) = (filled(stream, LARGE)?, filled(stream, LARGE)?);
    let (source, target) = (source.view(DType::U8, &[LARGE])?, target.view(DType::U8, &[LARGE])?);
    let pinned = HostMemory::new(gpu, LARGE)?;
    let ours = || {
        seconds(|| {
            sender.send(&source)?;
            Ok(receiver.recv()?.verified()?)
        })
    };
    let down_then_up = || {
        seconds(|| {
            // SAFETY: all three buffers outlive the synchronisation.
            unsafe {
                stream.copy(pinned.address(), source.address(), LARGE)?;
                stream.copy(target.address(), pinned.address(), LARGE)?;
            }
            Ok(stream.synchronize()?)
        })
    };
    let (ours, baseline) = medians(41, ours, down_then_up)?;
    Ok(Figure::bandwidth(LARGE, ours, baseline))
}

fn filled(stream: &Stream, bytes: usize) -> Result<Root> {
    let mut contents = vec![0; bytes];
    fastrand::Rng::with_seed(bytes as u64).fill(&mut contents);
    let mut root = Root::alloc(stream.device(), bytes)?;
    root.view_mut(DType::U8, &[bytes])?.upload(&contents, stream)?;
    Ok(root)
}
