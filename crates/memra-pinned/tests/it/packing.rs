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
