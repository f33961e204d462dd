use memra_pinned::Checksum;

use crate::random_bytes;

#[test]
fn every_single_bit_flip_is_caught() {
    for mut page in [random_bytes(1, 8200), vec![0; 8200]] {
        let good = Checksum::of(&page, 0);
        for bit in 0..page.len() * 8 {
            page[bit / 8] ^= 1 << (bit % 8);
            assert_ne!(Checksum::of(&page, 0), good, "bit {bit}");
            page[bit / 8] ^= 1 << (bit % 8);
        }
    }
}

#[test]
fn swapped_zeroed_and_stale_pieces_are_caught() {
    for piece in [4, 16, 256, 4096, 32 << 10] {
        let (page, older) = (random_bytes(1, piece * 8), random_bytes(2, piece * 8));
        let good = Checksum::of(&page, 0);
        for (a, b) in (0..8).flat_map(|a| (0..a).map(move |b| (a * piece, b * piece))) {
            let with = |changes: &[(usize, &[u8])]| {
                let mut page = page.clone();
                changes
                    .iter()
                    .for_each(|(at, bytes)| page[*at..][..piece].copy_from_slice(&bytes[..piece]));
                Checksum::of(&page, 0)
            };
            assert_ne!(with(&[(a, &page[b..]), (b, &page[a..])]), good);
            assert_ne!(with(&[(a, &vec![0; piece])]), good);
            assert_ne!(with(&[(a, &older[a..])]), good);
        }
    }
}

#[test]
fn a_page_cut_anywhere_sums_the_same() {
    let page = random_bytes(3, 9001);
    for cut in 0..=page.len() {
        let (head, tail) = page.split_at(cut);
        assert_eq!(Checksum::of(tail, cut as u64) + Checksum::of(head, 0), Checksum::of(&page, 0));
    }
}

/// Checksums are stored with pages. The value is from a separate implementation of the definition.
#[test]
fn the_value_never_changes() {
    let page: Vec<u8> = (0..10_000u32).map(|i| (i * i % 251) as u8).collect();
    assert_eq!(Checksum::of(&page, 3).to_bits(), 0xf8b4_0f0e_7fc2_1dee);
}
