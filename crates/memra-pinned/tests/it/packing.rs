mod specification;

use memra_pinned::{Checksum, packing};

use crate::{random_bytes, state_bytes};

/// Packs `plain`, checks all that holds for any section, and returns the packed bytes.
fn round_trip(plain: &[u8]) -> Vec<u8> {
    let position = plain.len() as u64 * 3 % 5000;
    let (expected, mut packed) = (Checksum::of(plain, position), vec![9; 3]);
    assert_eq!(packing::pack(plain, position, &mut packed), expected);
    assert_eq!(packed.drain(..3).as_slice(), [9; 3]);
    let most = packing::most_bytes(plain.len() as u64);
    assert!(packed.len().is_multiple_of(16) && packed.len() as u64 <= most);
    assert!(most as usize <= plain.len() + plain.len() / 500 + 32);
    assert!(packed == specification::pack(plain), "{} bytes", plain.len());
    assert!(specification::unpack(&packed, plain.len()) == plain, "{} bytes", plain.len());
    for slice_bytes in [16, 1008, 1 << 30] {
        let slices: Vec<_> = packed.chunks(slice_bytes).chain([&[][..], &[7; 100]]).collect();
        let mut back = vec![0xee; plain.len()];
        assert_eq!(packing::unpack(&slices, position, &mut back), expected);
        assert_eq!(packing::checksum(&slices, position, plain.len() as u64), expected);
        assert!(back == plain, "{} bytes in slices of {slice_bytes}", plain.len());
    }
    packed
}

#[test]
fn sections_of_any_length_come_back() {
    for len in (0..40).chain([2047, 2048, 2049, 4095, 8192, 8193, 100_001]) {
        round_trip(&state_bytes(1, len));
        assert_eq!(round_trip(&random_bytes(1, len)).len() as u64, packing::most_bytes(len as u64));
    }
}

fn values(values: impl IntoIterator<Item = u16>) -> Vec<u8> {
    values.into_iter().flat_map(u16::to_le_bytes).collect()
}

#[test]
fn every_bf16_value_comes_back_among_its_like_and_as_an_exception() {
    assert!(round_trip(&values(0..=u16::MAX)).len() < (128 << 10) * 4 / 5);
    let mut rng = fastrand::Rng::with_seed(1);
    // Tiles of zeros, subnormals, ones, the largest numbers, and infinities with NaNs.
    for usual in [0..1, 0..0x80, 0x3f80..0x4000, 0x7f00..0x7f80, 0x7f80..0x8000] {
        let mut tiles = Vec::new();
        for value in 0..=u16::MAX {
            tiles.extend((0..15).map(|_| rng.u16(usual.clone()) | rng.u16(..) & 0x8000));
            tiles.push(value.wrapping_mul(40_503));
        }
        round_trip(&values(tiles));
    }
}

#[test]
fn zeros_do_not_stop_a_tile_from_shrinking_until_it_has_too_many_exceptions() {
    let stored = |zeros: usize| {
        let tile = (0..1024).map(|index| if index * 7 % 1024 < zeros { 0x8000 } else { 0x3f80 });
        round_trip(&values(tile)).len() - 16
    };
    assert_eq!([0, 7, 8, 311, 312, 1024].map(stored), [1424, 1424, 1440, 2032, 2048, 1424]);
}

/// Tiles with a few exceptions, with none, and of noise, and then a short one.
#[test]
fn the_fixture_unpacks_and_is_what_packing_gives() {
    let plain = include_bytes!("../fixtures/section.plain");
    let packed = include_bytes!("../fixtures/section.packed");
    assert!(round_trip(plain) == packed);
    assert_eq!(
        packing::checksum(&[packed], 0, plain.len() as u64).to_bits(),
        0xe1d2_2066_10f8_7d9c
    );
}

/// Changes bits, table words or whole stretches of a packed section, or cuts it short.
pub(crate) fn damage(rng: &mut fastrand::Rng, packed: &mut Vec<u8>, plain_bytes: usize) {
    let (at, word) = (rng.usize(..packed.len()), 4 * rng.usize(..plain_bytes.div_ceil(2048)));
    match rng.u8(..6) {
        0 => packed[at] ^= 1 << rng.u8(..8),
        1 => packed[word] = packed[word].wrapping_add_signed(rng.i8(..)),
        2 => packed[word..][..4].copy_from_slice(&(u32::MAX >> rng.u8(..32)).to_le_bytes()),
        3 => rng.fill(&mut packed[at..]),
        4 => packed[..=at].fill(rng.choice([0, 0xff]).unwrap()),
        _ => packed.truncate(at),
    }
}

fn fuzz(rounds: usize) {
    let (mut rng, mut caught) = (fastrand::Rng::with_seed(rounds as u64), 0);
    let source = [state_bytes(1, 20_000), random_bytes(1, 4000), vec![0; 6000]].concat();
    for round in 0..rounds {
        let plain = &source[rng.usize(..source.len() / 2) * 2..];
        let (plain, mut packed) = (&plain[..rng.usize(1..=plain.len().min(12_000))], Vec::new());
        let expected = packing::pack(plain, 0, &mut packed);
        damage(&mut rng, &mut packed, plain.len());
        let slices: Vec<_> = packed.chunks(rng.usize(1..4000)).collect();
        let mut back = vec![0xee; plain.len()];
        let sum = packing::unpack(&slices, 0, &mut back);
        assert!(back == specification::unpack(&packed, plain.len()), "round {round}");
        assert_eq!(sum, Checksum::of(&back, 0), "round {round}");
        assert_eq!(sum, packing::checksum(&slices, 0, plain.len() as u64), "round {round}");
        assert_eq!(sum == expected, back == plain, "round {round}");
        caught += usize::from(sum != expected);
    }
    assert!(caught > rounds * 9 / 10, "only {caught} of {rounds} changed the plain bytes");
}

#[test]
fn damaged_sections_unpack_as_specified_and_fail_their_check() {
    fuzz(5000);
}

#[test]
#[ignore = "takes minutes"]
fn a_million_damaged_sections_unpack_as_specified_and_fail_their_check() {
    fuzz(1_000_000);
}
