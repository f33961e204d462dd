//! Pinning memory, and the checked copy on a CPU.

use anyhow::{Result, ensure};
use cudarc::driver::sys;
use memra_core::{DType, Device};
use memra_pinned::{Arena, Checksum, Copier, Direction, Piece};
use memra_tensor::Root;

use crate::harness::{Bench, Figure, medians, seconds};

pub(crate) fn run(bench: &Bench) {
    bench.on_gpu("pin", pin);
    bench.on_cpu("checked-copy-cpu", checked_copy);
}

fn pin(gpu: &Device) -> Result<Figure> {
    const BYTES: usize = 4 << 30;
    let _bound = gpu.bind()?;
    let driver = || {
        let (mut memory, flags) =
            (std::ptr::null_mut(), sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP);
        // SAFETY: the context is current, and the call writes one pointer.
        let time =
            seconds(|| Ok(unsafe { sys::cuMemHostAlloc(&mut memory, BYTES, flags) }.result()?))?;
        // SAFETY: it was just allocated, and nothing uses it.
        unsafe { sys::cuMemFreeHost(memory) }.result()?;
        Ok(time)
    };
    let (ours, baseline) = medians(3, || seconds(|| Ok(Arena::reserve(gpu, BYTES)?)), driver)?;
    Ok(Figure::cost(ours * 1e3, baseline * 1e3, "ms"))
}

/// Scatters 512 MiB, which no CPU's cache holds.
fn checked_copy() -> Result<Figure> {
    const PIECE: usize = 32 << 10;
    const PIECES: usize = 16 << 10;
    let (mut rng, cpu) = (fastrand::Rng::with_seed(1), Device::cpu());
    let (copier, stream) = (Copier::new(&cpu)?, cpu.stream()?);
    let (mut from, to) = (Root::alloc(&cpu, PIECE * PIECES)?, Root::alloc(&cpu, PIECE * PIECES)?);
    let source = from.bytes_mut(from.extent())?;
    rng.fill(source);
    let expected = Checksum::of(source, 0);
    let (source, target) = (source.as_ptr(), to.view(DType::U8, &[0])?.address() as *mut u8);
    let mut order: Vec<usize> = (0..PIECES).collect();
    rng.shuffle(&mut order);
    let pieces = || order.iter().enumerate().map(|(piece, place)| (piece * PIECE, place * PIECE));

    let checked = || {
        let mut transfer = copier.begin(&stream, 1)?;
        for (from, to) in pieces() {
            let piece = Piece::new(0, from as u64, source as u64 + from as u64, PIECE)
                .to(target as u64 + to as u64);
            // SAFETY: the pieces are inside the two roots, which nothing else is using.
            unsafe { transfer.push(Direction::Upload, piece)? };
        }
        ensure!(transfer.finish()?.checksums()? == [expected], "the checksum is wrong");
        Ok(())
    };
    let plain = || {
        // SAFETY: as above.
        pieces().for_each(|(from, to)| unsafe {
            source.add(from).copy_to_nonoverlapping(target.add(to), std::hint::black_box(PIECE))
        });
        Ok(())
    };
    let (ours, baseline) = medians(9, || seconds(checked), || seconds(plain))?;
    Ok(Figure::bandwidth(PIECE * PIECES, ours, baseline))
}
