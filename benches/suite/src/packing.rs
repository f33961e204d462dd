//! How much state shrinks, and how fast one core packs and unpacks it.

use std::hint::black_box;

use anyhow::{Result, ensure};
use memra_pinned::{Checksum, packing};
use rustix::time::{ClockId, clock_gettime};

use crate::harness::{Bench, Figure, medians};
use crate::state::Sample;

/// No CPU's cache holds this much.
const BYTES: usize = 512 << 20;
const PAGE: usize = 2 << 20;
const RUNS: usize = 9;

pub(crate) fn run(bench: &Bench) {
    bench.on_cpu("pack-ratio/2m", || ratio(&Sample::of(bench.state.as_deref())?, PAGE));
    bench.on_cpu("pack-ratio/64k", || ratio(&Sample::of(bench.state.as_deref())?, 64 << 10));
    bench.on_cpu("pack-cpu", || pack(&Sample::of(bench.state.as_deref())?.repeated(BYTES)));
    bench.on_cpu("unpack-cpu", || unpack(&Sample::of(bench.state.as_deref())?.repeated(BYTES)));
    bench.on_cpu("unpack-cpu/noise", || {
        let mut noise = vec![0; BYTES];
        fastrand::Rng::with_seed(1).fill(&mut noise);
        unpack(&noise)
    });
}

fn pack_sections(plain: &[u8], section_bytes: usize) -> Vec<(Checksum, Vec<u8>)> {
    let pack = |section| {
        let mut packed = Vec::new();
        (packing::pack(section, 0, &mut packed), packed)
    };
    plain.chunks(section_bytes).map(pack).collect()
}

fn ratio(sample: &Sample, section_bytes: usize) -> Result<Figure> {
    let sections = pack_sections(sample.bytes(), section_bytes);
    let stored: usize = sections.iter().map(|(_, packed)| packed.len()).sum();
    Ok(Figure::cost(stored as f64 / 1024.0, sample.bytes().len() as f64 / 1024.0, "KiB"))
}

fn pack(plain: &[u8]) -> Result<Figure> {
    let mut sections = pack_sections(plain, PAGE);
    against_memcpy(plain, || {
        for (page, (sum, packed)) in plain.chunks(PAGE).zip(&mut sections) {
            packed.clear();
            ensure!(packing::pack(page, 0, packed) == *sum, "the checksum is wrong");
        }
        Ok(())
    })
}

fn unpack(plain: &[u8]) -> Result<Figure> {
    let (sections, mut back) = (pack_sections(plain, PAGE), vec![0; plain.len()]);
    let figure = against_memcpy(plain, || {
        for (page, (sum, packed)) in back.chunks_mut(PAGE).zip(&sections) {
            ensure!(packing::unpack(&[packed], 0, page) == *sum, "the checksum is wrong");
        }
        Ok(())
    })?;
    ensure!(back == plain, "the bytes are wrong");
    Ok(figure)
}

/// Times `work` against copying `plain` a page at a time.
fn against_memcpy(plain: &[u8], mut work: impl FnMut() -> Result<()>) -> Result<Figure> {
    let mut copy = vec![0; plain.len()];
    let mut memcpy = || {
        let pages = copy.chunks_mut(PAGE).zip(plain.chunks(PAGE));
        pages.for_each(|(to, from)| black_box(to).copy_from_slice(from));
        Ok(())
    };
    let (ours, baseline) = medians(RUNS, || cpu_seconds(&mut work), || cpu_seconds(&mut memcpy))?;
    Ok(Figure::bandwidth(plain.len(), ours, baseline))
}

/// This thread's CPU time, which leaves out the time that other programs have its core.
fn cpu_seconds(work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let start = clock_gettime(ClockId::ThreadCPUTime);
    work()?;
    let spent = clock_gettime(ClockId::ThreadCPUTime) - start;
    Ok(spent.tv_sec as f64 + spent.tv_nsec as f64 / 1e9)
}
