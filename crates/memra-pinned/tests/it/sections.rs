mod staging;

use std::ops::Range;

use memra_core::Stream;
use memra_core::testing::{Fault, Rig, on_every_backend};
use memra_pinned::{Checksum, Copier, Error, Piece, Section, Transfer, packing};

use crate::packing::damage;
use crate::transfer::{address, contents, memory};
use crate::{random_bytes, state_bytes};

/// Runs of a section's bytes, and where they lie in the device's buffer.
#[derive(Clone, Copy)]
struct Shape {
    offset: usize,
    place: usize,
    run: usize,
    rows: usize,
    offset_stride: usize,
    place_stride: usize,
}

impl Shape {
    /// Each row's range in the section, and in the buffer.
    fn rows(self) -> impl Iterator<Item = (Range<usize>, Range<usize>)> {
        let range = move |start: usize| start..start + self.run;
        (0..self.rows).map(move |row| {
            (
                range(self.offset + row * self.offset_stride),
                range(self.place + row * self.place_stride),
            )
        })
    }

    /// The same piece packs from the buffer at `base` and unpacks to it.
    fn piece(self, section: &Section<'_>, base: u64) -> Piece {
        let (address, stride) = (base + self.place as u64, self.place_stride as u64);
        Piece::new(section.page, section.positions.start + self.offset as u64, address, self.run)
            .to(address)
            .repeated(self.rows, stride, stride, self.offset_stride as u64)
    }
}

/// Cuts `len` bytes into single runs and interleaved rows, in multiples of `unit` and out of order.
fn shapes(rng: &mut fastrand::Rng, len: usize, unit: usize, place: &mut usize) -> Vec<Shape> {
    let (mut shapes, mut offset) = (Vec::new(), 0);
    while offset < len {
        let (mut run, mut rows, mut fragments) = match rng.u8(..3) {
            0 => (rng.usize(1..=300 / unit) * unit, rng.usize(1..40), rng.usize(1..50)),
            1 => (rng.usize(1..=3000 / unit) * unit, rng.usize(1..20), rng.usize(1..3)),
            _ => (rng.usize(1..=80_000 / unit) * unit, 1, 1),
        };
        if run * rows * fragments > len - offset {
            (run, rows, fragments) = (run.min(len - offset), 1, 1);
        }
        for fragment in 0..fragments {
            let (offset_stride, place_stride) = (run * fragments, run + rng.usize(..2) * unit);
            let offset = offset + fragment * run;
            shapes.push(Shape { offset, place: *place, run, rows, offset_stride, place_stride });
            *place = (*place + rows * place_stride).next_multiple_of(unit);
        }
        offset += run * rows * fragments;
    }
    rng.shuffle(&mut shapes);
    shapes
}

/// Ranges of a host buffer that add up to `len`, with gaps between some.
fn spans(rng: &mut fastrand::Rng, mut len: usize, end: &mut usize) -> Vec<Range<usize>> {
    let mut spans = Vec::new();
    while len > 0 {
        let longest = if rng.bool() { 200 } else { 60_000 };
        let (start, bytes) = (*end + rng.usize(..2) * 48, len.min(rng.usize(..longest) * 16));
        (*end, len) = (start + bytes, len - bytes);
        spans.push(start..*end);
    }
    spans
}

struct Case {
    plain: Vec<u8>,
    packed: Vec<u8>,
    position: u64,
    shapes: Vec<Shape>,
    spans: Vec<Range<usize>>,
}

impl Case {
    fn place(&self, device: &mut [u8], host: &mut [u8]) {
        for (offsets, places) in self.shapes.iter().flat_map(|shape| shape.rows()) {
            device[places].copy_from_slice(&self.plain[offsets]);
        }
        let places = self.spans.iter().cloned().flatten();
        places.zip(&self.packed).for_each(|(at, byte)| host[at] = *byte);
    }
}

/// Sections of several sizes, and what the device's and the host's buffers hold with them in place.
struct Cases {
    cases: Vec<Case>,
    device: Vec<u8>,
    host: Vec<u8>,
}

const UNTOUCHED: u8 = 0xee;

impl Cases {
    fn new(unit: usize, lens: &[usize]) -> Self {
        let mut rng = fastrand::Rng::with_seed(unit as u64);
        let (mut cases, mut device, mut host) = (Vec::new(), Vec::new(), Vec::new());
        for &len in lens {
            let (mut plain, mut packed) = (state_bytes(rng.u64(..), len), Vec::new());
            plain[len / 2..][..len / 8].copy_from_slice(&random_bytes(1, len / 8));
            plain[len / 4..][..len / 16].fill(0);
            let position = (rng.usize(..1 << 33) * unit) as u64;
            packing::pack(&plain, position, &mut packed);
            let (mut device_end, mut host_end) = (device.len(), host.len());
            let shapes = shapes(&mut rng, len, unit, &mut device_end);
            let spans = spans(&mut rng, packing::most_bytes(len as u64) as usize, &mut host_end);
            device.resize(device_end, UNTOUCHED);
            host.resize(host_end, UNTOUCHED);
            let case = Case { plain, packed, position, shapes, spans };
            case.place(&mut device, &mut host);
            cases.push(case);
        }
        Self { cases, device, host }
    }

    /// Damages each section, ends its spans where it ends, and expects what the CPU unpacks.
    fn damage(&mut self, rng: &mut fastrand::Rng) {
        for case in &mut self.cases {
            damage(rng, &mut case.packed, case.plain.len());
            case.packed.truncate(case.packed.len() / 16 * 16);
            packing::unpack(&[&case.packed], 0, &mut case.plain);
            let mut left = case.packed.len();
            for span in &mut case.spans {
                span.end = span.end.min(span.start + left);
                left -= span.len();
            }
            case.place(&mut self.device, &mut self.host);
        }
    }

    fn sums(&self) -> Vec<Checksum> {
        self.cases.iter().map(|case| Checksum::of(&case.plain, case.position)).collect()
    }

    /// Calls `add` with each section and the pieces of it that `wanted` picks.
    fn list(
        &self,
        [device, host]: [u64; 2],
        wanted: impl Fn(&Case, &Shape) -> bool,
        mut add: impl FnMut(Section<'_>, &[Piece]),
    ) {
        for (page, case) in self.cases.iter().enumerate() {
            let span = |span: &Range<usize>| host + span.start as u64..host + span.end as u64;
            let spans: Vec<_> = case.spans.iter().map(span).collect();
            let positions = case.position..case.position + case.plain.len() as u64;
            let section = Section { page, positions, spans: &spans };
            let shapes = case.shapes.iter().filter(|shape| wanted(case, shape));
            let pieces: Vec<_> = shapes.map(|shape| shape.piece(&section, device)).collect();
            add(section, &pieces);
        }
    }
}

fn packer(rig: &Rig, staging: usize) -> (Copier, Stream) {
    (Copier::with_staging(rig.device(), staging).unwrap(), rig.device().stream().unwrap())
}

const LENS: [usize; 8] = [1 << 20, 0, 1, 2048, 70_001, 900_000, 64 << 10, 2064];

on_every_backend! {
    fn a_device_packs_the_same_bytes_as_the_cpu(rig) {
        for (unit, staging) in [(16, 0), (16, 1), (16, (1 << 20) + 77), (16, 16 << 20), (4, 3 << 20), (1, 3 << 20)] {
            let (copier, stream) = packer(rig, staging);
            let all = Cases::new(unit, &LENS);
            let (device, host) = (memory(&stream, false, &all.device), memory(&stream, true, &vec![UNTOUCHED; all.host.len()]));
            let mut transfer = copier.begin(&stream, LENS.len()).unwrap();
            all.list([&device, &host].map(address), |_, _| true, |section, pieces| unsafe { transfer.pack(section, pieces).unwrap() });
            let done = transfer.finish().unwrap();
            let sizes: Vec<_> = all.cases.iter().map(|case| case.packed.len() as u64).collect();
            assert_eq!(done.packed_sizes().unwrap(), sizes, "units of {unit}, staging {staging}");
            assert_eq!(done.checksums().unwrap(), all.sums(), "units of {unit}, staging {staging}");
            assert!(contents(&host, &stream) == all.host, "units of {unit}, staging {staging}");
        }
    }

    fn a_device_unpacks_what_the_cpu_packed_whole_or_in_parts(rig) {
        for (unit, staging, parts) in [(16, 0, 1), (16, 1, 1), (16, (1 << 20) + 77, 1), (16, 16 << 20, 1), (16, 3 << 20, 5), (4, 3 << 20, 1), (1, 3 << 20, 3)] {
            let (copier, stream) = packer(rig, staging);
            let all = Cases::new(unit, &LENS);
            let mut expected = vec![UNTOUCHED; all.device.len()];
            let (device, host) = (memory(&stream, false, &expected), memory(&stream, true, &all.host));
            let mut transfer = copier.begin(&stream, LENS.len()).unwrap();
            for part in 0..parts {
                let wanted = |case: &Case, shape: &Shape| shape.offset * parts / case.plain.len() == part;
                all.list([&device, &host].map(address), wanted, |section, pieces| unsafe { transfer.unpack(section, pieces).unwrap() });
                transfer.mark().unwrap().synchronize().unwrap();
                for case in &all.cases {
                    for (_, places) in case.shapes.iter().filter(|shape| wanted(case, shape)).flat_map(|shape| shape.rows()) {
                        expected[places.clone()].copy_from_slice(&all.device[places]);
                    }
                }
                assert!(contents(&device, &stream) == expected, "units of {unit}, staging {staging}, part {part}");
            }
            assert_eq!(transfer.finish().unwrap().checksums().unwrap(), all.sums());
        }
    }

    fn a_device_unpacks_damaged_sections_as_the_cpu_does_and_touches_nothing_else(rig) {
        let mut rng = fastrand::Rng::with_seed(1);
        for (unit, staging) in [(16, 0), (16, 3 << 20), (1, 3 << 20)] {
            let (copier, stream) = packer(rig, staging);
            let lens: Vec<_> = (0..60).map(|case| if case % 20 == 0 { 600_000 } else { rng.usize(1..40_000) }).collect();
            let mut all = Cases::new(unit, &lens);
            let intact = all.sums();
            all.damage(&mut rng);
            let (device, host) = (memory(&stream, false, &vec![UNTOUCHED; all.device.len()]), memory(&stream, true, &all.host));
            let mut transfer = copier.begin(&stream, lens.len()).unwrap();
            all.list([&device, &host].map(address), |_, _| true, |section, pieces| unsafe { transfer.unpack(section, pieces).unwrap() });
            assert_eq!(transfer.finish().unwrap().checksums().unwrap(), all.sums());
            assert!(contents(&device, &stream) == all.device, "units of {unit}, staging {staging}");
            assert!(intact.iter().zip(all.sums()).filter(|(intact, sum)| *intact != sum).count() > 50);
        }
    }

    fn pieces_with_no_destination_are_only_summed(rig) {
        let (copier, stream) = packer(rig, 0);
        let (plain, mut packed) = (state_bytes(1, 100_000), Vec::new());
        packing::pack(&plain, 0, &mut packed);
        let host = memory(&stream, true, &packed);
        let span = address(&host)..address(&host) + packed.len() as u64;
        let section = Section { page: 0, positions: 64..100_064, spans: &[span] };
        let mut transfer = copier.begin(&stream, 1).unwrap();
        unsafe { transfer.unpack(section, &[Piece::new(0, 5064, 0, 70_001)]).unwrap() };
        assert_eq!(transfer.finish().unwrap().checksums().unwrap(), [Checksum::of(&plain[5000..75_001], 5064)]);
    }

    fn sections_that_do_not_fit_their_pieces_or_spans_are_refused(rig) {
        let (copier, stream) = packer(rig, 0);
        let (device, host) = (memory(&stream, false, &[1; 4096]), memory(&stream, true, &[UNTOUCHED; 8192]));
        let (from, to) = (address(&device), address(&host));
        let mut transfer = copier.begin(&stream, 2).unwrap();
        let mut pack = |page, positions, span: Range<u64>, piece| {
            let spans = &[Range { start: to + span.start, end: to + span.end }];
            unsafe { transfer.pack(Section { page, positions, spans }, &[piece]) }.unwrap_err()
        };
        let whole = Piece::new(0, 16, from, 4096);
        assert!(matches!(pack(2, 16..4112, 0..4112, whole), Error::NoSuchPage { page: 2, pages: 2 }));
        for (error, reason) in [
            (pack(1, 16..4112, 0..4112, whole), "another page"),
            (pack(0, 17..4113, 0..4112, whole), "outside"),
            (pack(0, 15..4111, 0..4112, whole), "outside"),
            (pack(0, 16..4112, 0..4112, Piece::new(0, 16, from, 2048).repeated(2, 2048, 0, 16)), "overlap"),
            (pack(0, 16..4113, 0..8192, whole), "add up"),
            (pack(0, 16..4112, 0..4096, whole), "no room"),
            (pack(0, 16..4112, 8..8008, whole), "aligned"),
            (pack(0, 0..u64::MAX, 0..4112, whole), "limit"),
        ] {
            assert!(error.to_string().contains(reason), "{error}");
        }
        assert_eq!(transfer.finish().unwrap().packed_sizes().unwrap(), []);
        assert!(contents(&host, &stream) == [UNTOUCHED; 8192]);
    }

    fn damage_on_the_link_fails_the_check(rig) {
        let Some(simulator) = rig.simulator() else { return };
        let (copier, stream) = packer(rig, 0);
        let (plain, room) = (state_bytes(1, 8192), packing::most_bytes(8192));
        let (device, host) = (memory(&stream, false, &plain), memory(&stream, true, &vec![0; room as usize]));
        let (span, piece) = (address(&host)..address(&host) + room, Piece::new(0, 0, address(&device), 8192));
        let section = Section { page: 0, positions: 0..8192, spans: &[span] };
        stream.synchronize().unwrap();
        for faults in [[false, false], [true, false], [false, true]] {
            let sums = [0, 1].map(|step| {
                simulator.corrupt_copies(move |copy| (faults[step] && copy.bytes > 1000).then_some(Fault::Garble));
                let mut transfer = copier.begin(&stream, 1).unwrap();
                let add = [Transfer::pack, Transfer::unpack][step];
                unsafe { add(&mut transfer, section.clone(), &[piece]).unwrap() };
                transfer.finish().unwrap().checksums().unwrap()[0]
            });
            assert_eq!(sums[0], Checksum::of(&plain, 0));
            assert_eq!(sums[0] == sums[1], faults == [false; 2], "{faults:?}");
        }
    }
}
