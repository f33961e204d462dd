use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use memra_core::testing::{Fault, Rig, on_every_backend};
use memra_core::{DType, Device, Stream};
use memra_pinned::{
    Checksum, Column, Copier, Direction, Error, Part, Piece, PinnedBuf, Row, Transfer,
};
use memra_tensor::Root;

use crate::random_bytes;

pub(crate) fn memory(stream: &Stream, pinned: bool, bytes: &[u8]) -> Root {
    let mut root = match pinned {
        true => PinnedBuf::zeroed(stream.device(), bytes.len()).unwrap().into_root(),
        false => Root::alloc(stream.device(), bytes.len()).unwrap(),
    };
    root.view_mut(DType::U8, &[bytes.len()]).unwrap().upload(bytes, stream).unwrap();
    root
}

pub(crate) fn address(root: &Root) -> u64 {
    root.view(DType::U8, &[0]).unwrap().address()
}

pub(crate) fn contents(root: &Root, stream: &Stream) -> Vec<u8> {
    root.view(DType::U8, &[root.extent().len()]).unwrap().download(stream).unwrap()
}

/// Moves random pieces whose sizes are multiples of `unit`, and checks them against plain slices.
fn move_random_pieces(copier: &Copier, direction: Direction, unit: usize, longest_run: usize) {
    const BYTES: usize = 3 << 20;
    let stream = copier.device().stream().unwrap();
    let mut rng = fastrand::Rng::with_seed((unit + longest_run) as u64);
    let (source, mut expected) = (random_bytes(1, BYTES), vec![0xee; BYTES]);
    let from = memory(&stream, direction == Direction::Upload, &source);
    let to = memory(&stream, direction == Direction::Download, &expected);
    let mut sums = [Checksum::default(); 7];
    let mut transfer = copier.begin(&stream, sums.len()).unwrap();
    let (mut read, mut written) = (0, 0);
    loop {
        let (page, position) = (rng.usize(..sums.len()), rng.usize(..1 << 33) * unit);
        let run = rng.usize(..=longest_run / unit) * unit;
        let rows = if rng.bool() { 1 } else { rng.usize(..(longest_run / run.max(1)).min(40) + 2) };
        let [from_stride, to_stride, position_stride] =
            [(); 3].map(|()| run + rng.usize(..3) * unit);
        if read + rows * from_stride > BYTES || written + rows * to_stride > BYTES {
            break;
        }
        let copied = rng.u8(..8) != 0;
        for row in 0..rows {
            let bytes = &source[read + row * from_stride..][..run];
            sums[page] += Checksum::of(bytes, (position + row * position_stride) as u64);
            if copied {
                expected[written + row * to_stride..][..run].copy_from_slice(bytes);
            }
        }
        let piece = Piece::new(page, position as u64, address(&from) + read as u64, run).repeated(
            rows,
            from_stride as u64,
            to_stride as u64,
            position_stride as u64,
        );
        let piece = if copied { piece.to(address(&to) + written as u64) } else { piece };
        unsafe { transfer.push(direction, piece).unwrap() };
        (read, written) = (read + rows * from_stride, written + rows * to_stride);
    }
    assert_eq!(
        transfer.finish().unwrap().checksums().unwrap(),
        sums,
        "{direction:?} in units of {unit}"
    );
    assert!(contents(&to, &stream) == expected, "{direction:?} in units of {unit}");
}

on_every_backend! {
    fn pieces_of_any_shape_arrive_with_the_cpus_checksums(rig) {
        let copier = Copier::new(rig.device()).unwrap();
        for direction in [Direction::Upload, Direction::Download, Direction::Local] {
            for (unit, longest_run) in [(16, 100_000), (16, 256), (4, 5000), (1, 5000)] {
                move_random_pieces(&copier, direction, unit, longest_run);
            }
        }
    }

    fn staged_transfers_arrive_whatever_the_buffers_size(rig) {
        for staging in [1, 600 << 10, (1 << 20) + 77, 16 << 20] {
            let copier = Copier::with_staging(rig.device(), staging).unwrap();
            for (unit, longest_run) in [(16, 400_000), (16, 2000), (1, 400_000)] {
                move_random_pieces(&copier, Direction::Upload, unit, longest_run);
                move_random_pieces(&copier, Direction::Download, unit, longest_run);
            }
        }
    }

    fn interleaved_rows_go_down_and_up_again_through_staging(rig) {
        const ROWS: u64 = 6000;
        let (copier, stream) = (Copier::with_staging(rig.device(), 2 << 20).unwrap(), rig.device().stream().unwrap());
        let (bytes, longest) = (random_bytes(1, ROWS as usize * 512), Arc::new(AtomicUsize::new(0)));
        let from = memory(&stream, false, &bytes);
        let [host, back] = [true, false].map(|pinned| memory(&stream, pinned, &vec![0; bytes.len()]));
        if let Some(simulator) = rig.simulator() {
            let longest = longest.clone();
            simulator.corrupt_copies(move |copy| (longest.fetch_max(copy.bytes, Ordering::Relaxed), None).1);
        }
        let mut transfer = copier.begin(&stream, 2).unwrap();
        for (page, direction, from, to) in [(0, Direction::Download, &from, &host), (1, Direction::Upload, &host, &back)] {
            for at in (0..ROWS).step_by(16).flat_map(|row| [row * 512, row * 512 + 256]) {
                let piece = Piece::new(page, at, address(from) + at, 256).to(address(to) + at);
                unsafe { transfer.push(direction, piece.repeated(16, 512, 512, 512)).unwrap() };
            }
            transfer.mark().unwrap().synchronize().unwrap();
            assert!(rig.simulator().is_none() || longest.swap(0, Ordering::Relaxed) == 1 << 20, "{direction:?}");
            assert!(contents(to, &rig.device().stream().unwrap()) == bytes, "{direction:?}");
            longest.store(0, Ordering::Relaxed);
        }
        assert_eq!(transfer.finish().unwrap().checksums().unwrap(), [Checksum::of(&bytes, 0); 2]);
    }

    fn a_transfer_long_enough_to_let_other_copies_in_arrives_whole(rig) {
        let (copier, stream) = (Copier::with_staging(rig.device(), 50 << 20).unwrap(), rig.device().stream().unwrap());
        let bytes = random_bytes(1, 70 << 20);
        let from = memory(&stream, false, &bytes);
        let [host, back] = [true, false].map(|pinned| memory(&stream, pinned, &vec![0; bytes.len()]));
        for (direction, from, to) in [(Direction::Download, &from, &host), (Direction::Upload, &host, &back)] {
            let mut transfer = copier.begin(&stream, 1).unwrap();
            unsafe { transfer.push(direction, Piece::new(0, 0, address(from), bytes.len()).to(address(to))).unwrap() };
            drop(transfer.finish().unwrap());
        }
        assert!(contents(&back, &stream) == bytes);
    }

    fn a_grid_of_any_size_moves_or_sums_each_cell(rig) {
        let (copier, stream) = (Copier::new(rig.device()).unwrap(), rig.device().stream().unwrap());
        for (rows, sizes) in [(3, vec![16, 5]), (400, vec![70_000, 0, 48, 7]), (9000, vec![16]), (2, vec![4; 5000])] {
            let page_bytes: usize = sizes.iter().sum();
            let bytes = random_bytes(1, rows * page_bytes);
            let (from, to) = (memory(&stream, false, &bytes), memory(&stream, false, &vec![0; bytes.len()]));
            // Pages go backwards into planes, but for the last column, which is only summed.
            let (mut columns, mut expected, mut position) = (Vec::new(), vec![0; bytes.len()], 0);
            for (number, &size) in sizes.iter().enumerate() {
                let copied = number == 0 || number + 1 < sizes.len();
                let plane = [address(&to) + (position * rows) as u64, size as u64];
                columns.push(Column { from: [position as u64, 1], to: if copied { plane } else { [0; 2] }, position: position as u64, bytes: size as u64 });
                for (row, page) in bytes.chunks(page_bytes).rev().enumerate().filter(|_| copied) {
                    expected[position * rows + row * size..][..size].copy_from_slice(&page[position..][..size]);
                }
                position += size;
            }
            let row = |page| Row::new(page, address(&from) + (page * page_bytes) as u64, (rows - 1 - page) as u64);
            let mut transfer = copier.begin(&stream, rows).unwrap();
            assert!(matches!(unsafe { transfer.push_grid(&columns, &[Row::new(rows, 0, 0)]) }, Err(Error::NoSuchPage { .. })));
            unsafe { transfer.push_grid(&columns, &(0..rows).map(row).collect::<Vec<_>>()).unwrap() };
            let sums: Vec<_> = bytes.chunks(page_bytes).map(|page| Checksum::of(page, 0)).collect();
            assert!(transfer.finish().unwrap().checksums().unwrap() == sums && contents(&to, &stream) == expected, "{rows}");
        }
    }

    fn a_forgotten_ticket_still_fences_its_roots(rig) {
        let (copier, stream) = (Copier::new(rig.device()).unwrap(), rig.device().stream().unwrap());
        let page = random_bytes(1, 1 << 20);
        let (from, mut to) = (memory(&stream, false, &page), memory(&stream, true, &vec![0; 1 << 20]));
        let views = (from.view(DType::U8, &[1 << 20]), to.view_mut(DType::U8, &[1 << 20]));
        let part = Part::new(views.0.unwrap(), views.1.unwrap()).unwrap();
        std::mem::forget(copier.copy(Direction::Download, &mut [part], &stream).unwrap());
        assert!(to.bytes(to.extent()).unwrap() == page);
    }

    fn a_transfer_of_nothing_completes(rig) {
        let (copier, stream) = (Copier::new(rig.device()).unwrap(), rig.device().stream().unwrap());
        for pages in [0, 3] {
            let transfer = copier.begin(&stream, pages).unwrap().finish().unwrap();
            assert_eq!(transfer.checksums().unwrap(), vec![Checksum::default(); pages]);
        }
    }
}

#[test]
fn damage_on_the_way_up_changes_the_sum() {
    for fault in [Fault::FlipBit, Fault::Garble, Fault::Drop] {
        for staging in [0, 4 << 20] {
            let rig = Rig::simulated(0);
            let (copier, stream) = (
                Copier::with_staging(rig.device(), staging).unwrap(),
                rig.device().stream().unwrap(),
            );
            let page = random_bytes(1, 1 << 20);
            let (from, to) =
                (memory(&stream, true, &page), memory(&stream, false, &vec![0; page.len()]));
            rig.simulator().unwrap().corrupt_copy(0, fault);
            let mut transfer = copier.begin(&stream, 1).unwrap();
            let piece = Piece::new(0, 0, address(&from), page.len()).to(address(&to));
            unsafe { transfer.push(Direction::Upload, piece).unwrap() };
            assert_ne!(transfer.finish().unwrap().checksums().unwrap(), [Checksum::of(&page, 0)]);
        }
    }
}

/// Lists all of `from`, as page 0.
fn whole<'a>(
    copier: &'a Copier,
    stream: &'a Stream,
    direction: Direction,
    [from, to]: [&Root; 2],
) -> Result<Transfer<'a>, Error> {
    let mut transfer = copier.begin(stream, 1)?;
    let piece = Piece::new(0, 0, address(from), from.extent().len()).to(address(to));
    unsafe { transfer.push(direction, piece)? };
    Ok(transfer)
}

#[test]
fn a_staged_transfer_that_fails_at_any_call_leaves_nothing_running_and_spoils_no_other() {
    const BYTES: usize = 3 << 19;
    let pages = [1, 2].map(|seed| random_bytes(seed, BYTES));
    for direction in [Direction::Upload, Direction::Download] {
        for call in 0.. {
            let rig = Rig::simulated(call);
            let (simulator, device) = (rig.simulator().unwrap(), rig.device());
            let copier = Copier::with_staging(device, 1 << 20).unwrap();
            let [ours, theirs] = [(); 2].map(|()| device.stream().unwrap());
            let up = direction == Direction::Upload;
            let from = pages.each_ref().map(|page| memory(&ours, up, page));
            let to = [(); 2].map(|()| memory(&ours, !up, &vec![0; BYTES]));
            simulator.fail_call(call);
            let first = whole(&copier, &ours, direction, [&from[0], &to[0]]);
            if first.and_then(Transfer::finish).is_ok() {
                assert!(call > 15, "it was staged in three rounds");
                break;
            }
            let copies = Arc::new(AtomicUsize::new(0));
            let counter = copies.clone();
            simulator.corrupt_copies(move |_| (counter.fetch_add(1, Ordering::Relaxed), None).1);
            simulator.drain();
            assert_eq!(copies.load(Ordering::Relaxed), 0, "{direction:?}, call {call}");
            let second = whole(&copier, &theirs, direction, [&from[1], &to[1]]).unwrap();
            assert_eq!(second.finish().unwrap().checksums().unwrap(), [Checksum::of(&pages[1], 0)]);
            assert!(contents(&to[1], &theirs) == pages[1], "{direction:?}, call {call}");
        }
    }
}

#[test]
fn dropping_a_transfer_does_not_wait_for_another_streams_staged_copies() {
    let ran_to_its_end = |seed| {
        let rig = Rig::simulated(seed);
        let copier = Copier::with_staging(rig.device(), 1 << 20).unwrap();
        let [ours, theirs] = [(); 2].map(|()| rig.device().stream().unwrap());
        let [from, to] = [false, true].map(|pinned| memory(&theirs, pinned, &vec![0; 2 << 20]));
        let copies = Arc::new(AtomicUsize::new(0));
        let counter = copies.clone();
        let count = move |_: _| (counter.fetch_add(1, Ordering::Relaxed), None).1;
        rig.simulator().unwrap().corrupt_copies(count);
        let download = whole(&copier, &theirs, Direction::Download, [&from, &to]).unwrap();
        let download = download.finish().unwrap();
        drop(copier.begin(&ours, 0).unwrap());
        let so_far = copies.load(Ordering::Relaxed);
        download.checksums().unwrap();
        so_far == copies.load(Ordering::Relaxed)
    };
    assert!(!(0..8).all(ran_to_its_end));
}

#[test]
fn a_foreign_stream_and_a_page_out_of_range_are_refused() {
    let copier = Copier::new(&Device::cpu()).unwrap();
    let (ours, foreign) =
        (Device::cpu().stream().unwrap(), Device::separate_cpu().stream().unwrap());
    assert!(matches!(
        copier.begin(&foreign, 1),
        Err(Error::Device(memra_core::Error::WrongDevice { .. }))
    ));
    assert!(matches!(copier.begin(&ours, usize::MAX), Err(Error::TooManyPages(_))));
    let refused =
        unsafe { copier.begin(&ours, 1).unwrap().push(Direction::Local, Piece::new(1, 0, 0, 0)) };
    assert!(matches!(refused, Err(Error::NoSuchPage { page: 1, pages: 1 })));
}
