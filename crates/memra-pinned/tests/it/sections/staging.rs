use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use memra_core::Stream;
use memra_core::testing::{Rig, on_every_backend};
use memra_pinned::{Checksum, Copier, Direction, Error, Piece, Section, Transfer, packing};
use memra_tensor::Root;

use super::packer;
use crate::state_bytes;
use crate::transfer::{address, contents, memory};

/// Pages of one size in a row on the device, and a slot for each on the host.
struct Pages {
    plain: Vec<u8>,
    page_bytes: usize,
    slot_bytes: u64,
    source: Root,
    host: Root,
    target: Root,
}

impl Pages {
    fn new(stream: &Stream, pages: usize, page_bytes: usize) -> Self {
        let sample = state_bytes(pages as u64, 1_000_002);
        let mut plain = sample.repeat((pages * page_bytes).div_ceil(sample.len()));
        plain.truncate(pages * page_bytes);
        let slot_bytes = packing::most_bytes(page_bytes as u64);
        let host = memory(stream, true, &vec![0; pages * slot_bytes as usize]);
        let [source, target] =
            [&plain, &vec![0; plain.len()]].map(|bytes| memory(stream, false, bytes));
        stream.synchronize().unwrap();
        Self { plain, page_bytes, slot_bytes, source, host, target }
    }

    fn sums(&self) -> Vec<Checksum> {
        self.plain.chunks(self.page_bytes).map(|page| Checksum::of(page, 0)).collect()
    }

    /// Lists each page in pieces of `piece_bytes`, as a section if `packs` says so.
    fn list<'a>(
        &self,
        (copier, stream): &'a (Copier, Stream),
        direction: Direction,
        piece_bytes: usize,
        packs: impl Fn(usize) -> bool,
    ) -> Result<Transfer<'a>, Error> {
        let pages = self.plain.len() / self.page_bytes;
        let mut transfer = copier.begin(stream, pages)?;
        for page in 0..pages {
            let [source, target] = [&self.source, &self.target]
                .map(|root| address(root) + (page * self.page_bytes) as u64);
            let slot = address(&self.host) + page as u64 * self.slot_bytes;
            let (from, to) =
                if direction == Direction::Upload { (slot, target) } else { (source, slot) };
            let (positions, span) = (0..self.page_bytes as u64, slot..slot + self.slot_bytes);
            let piece = |at| Piece::new(page, at, from + at, piece_bytes).to(to + at);
            let pieces: Vec<_> = positions.clone().step_by(piece_bytes).map(piece).collect();
            let section = Section { page, positions, spans: &[span] };
            unsafe {
                match direction {
                    _ if !packs(page) => {
                        pieces.iter().try_for_each(|piece| transfer.push(direction, *piece))?
                    }
                    Direction::Upload => transfer.unpack(section, &pieces)?,
                    _ => transfer.pack(section, &pieces)?,
                }
            }
        }
        Ok(transfer)
    }

    fn go_down_and_up(
        &self,
        packer: &(Copier, Stream),
        piece_bytes: usize,
        packs: fn(usize) -> bool,
    ) {
        let [down, up] = [Direction::Download, Direction::Upload].map(|direction| {
            self.list(packer, direction, piece_bytes, packs).unwrap().finish().unwrap()
        });
        assert_eq!(up.checksums().unwrap(), self.sums());
        assert_eq!(down.checksums().unwrap(), self.sums());
        assert!(contents(&self.target, &packer.1) == self.plain);
        let packed =
            self.plain.chunks(self.page_bytes).enumerate().filter(|(page, _)| packs(*page));
        let sizes: Vec<_> = packed.map(|(_, page)| packed_size(page) as u64).collect();
        assert_eq!(down.packed_sizes().unwrap(), sizes);
    }
}

fn packed_size(plain: &[u8]) -> usize {
    let mut packed = Vec::new();
    packing::pack(plain, 0, &mut packed);
    packed.len()
}

on_every_backend! {
    fn packed_and_plain_pages_share_a_transfer_of_many_launches(rig) {
        let packer = packer(rig, 3 << 20);
        Pages::new(&packer.1, 12, 512 << 10).go_down_and_up(&packer, 512, |page| page % 3 != 1);
        Pages::new(&packer.1, 300, 16 << 10).go_down_and_up(&packer, 4096, |_| true);
    }

    fn state_that_shrinks_follows_state_that_did_not(rig) {
        let packer = packer(rig, 3 << 20);
        let mut noise = Pages::new(&packer.1, 4, 512 << 10);
        noise.plain = crate::random_bytes(1, noise.plain.len());
        noise.source = memory(&packer.1, false, &noise.plain);
        for pages in [&noise, &noise, &Pages::new(&packer.1, 4, 512 << 10)] {
            pages.go_down_and_up(&packer, 4096, |_| true);
        }
    }

    fn a_transfer_without_sums_still_gives_its_bytes_and_sizes(rig) {
        let packer = packer(rig, 3 << 20);
        let pages = Pages::new(&packer.1, 4, 512 << 10);
        let list = |direction| pages.list(&packer, direction, 4096, |_| true).unwrap();
        let down = list(Direction::Download).finish_without_sums().unwrap();
        let sizes: Vec<_> = pages.plain.chunks(512 << 10).map(|page| packed_size(page) as u64).collect();
        assert_eq!(down.packed_sizes().unwrap(), sizes);
        assert!(down.checksums().unwrap().is_empty());
        assert_eq!(list(Direction::Upload).finish().unwrap().checksums().unwrap(), pages.sums());
    }

    fn a_section_larger_than_the_staging_buffer_goes_down_and_up(rig) {
        let packer = packer(rig, 8 << 20);
        // More chunks than a block of the kernel has threads.
        Pages::new(&packer.1, 1, 17 << 20).go_down_and_up(&packer, 17 << 20, |_| true);
    }
}

#[test]
fn the_copy_engine_carries_nearly_all_of_a_large_section() {
    let rig = Rig::simulated(1);
    let packer = packer(&rig, 8 << 20);
    let pages = Pages::new(&packer.1, 1, 2 << 20);
    for direction in [Direction::Download, Direction::Upload] {
        let longest = Arc::new(AtomicUsize::new(0));
        let seen = longest.clone();
        rig.simulator()
            .unwrap()
            .corrupt_copies(move |copy| (seen.fetch_max(copy.bytes, Ordering::Relaxed), None).1);
        let done = pages.list(&packer, direction, 32 << 10, |_| true).unwrap().finish().unwrap();
        assert_eq!(done.checksums().unwrap(), pages.sums());
        assert!(
            longest.load(Ordering::Relaxed) > packed_size(&pages.plain) * 95 / 100,
            "{direction:?}"
        );
    }
}

#[test]
fn the_copy_engine_carries_all_of_a_section_that_packs_as_the_last_did() {
    let rig = Rig::simulated(1);
    let packer = packer(&rig, 8 << 20);
    let pages = Pages::new(&packer.1, 1, 2 << 20);
    pages.go_down_and_up(&packer, 32 << 10, |_| true);
    let (report, copies) = std::sync::mpsc::channel();
    rig.simulator().unwrap().corrupt_copies(move |copy| (report.send(copy.bytes), None).1);
    let done =
        pages.list(&packer, Direction::Download, 32 << 10, |_| true).unwrap().finish().unwrap();
    assert_eq!(done.checksums().unwrap(), pages.sums());
    assert_eq!(copies.try_iter().max(), Some(packed_size(&pages.plain)));
}

#[test]
fn a_packed_transfer_that_fails_at_any_call_leaves_nothing_running_and_spoils_no_other() {
    for direction in [Direction::Download, Direction::Upload] {
        for call in 0.. {
            let rig = Rig::simulated(call);
            let (simulator, packer) = (rig.simulator().unwrap(), packer(&rig, 1 << 20));
            let pages = Pages::new(&packer.1, 3, 400 << 10);
            simulator.fail_call(call);
            if pages.list(&packer, direction, 4096, |_| true).and_then(Transfer::finish).is_ok() {
                assert!(call > 15, "it was staged in three rounds");
                break;
            }
            let copies = Arc::new(AtomicUsize::new(0));
            let counter = copies.clone();
            simulator.corrupt_copies(move |_| (counter.fetch_add(1, Ordering::Relaxed), None).1);
            simulator.drain();
            assert_eq!(copies.load(Ordering::Relaxed), 0, "{direction:?}, call {call}");
            pages.go_down_and_up(&(packer.0, rig.device().stream().unwrap()), 4096, |_| true);
        }
    }
}
