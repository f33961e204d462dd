//! A packer and an unpacker that follow `docs/packing.md` word for word.

fn words(bytes: &[u8]) -> Vec<u16> {
    bytes.chunks(2).map(|word| u16::from_le_bytes([word[0], word[1]])).collect()
}

fn bytes(words: &[u16]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

pub(super) fn unpack(packed: &[u8], n: usize) -> Vec<u8> {
    let tiles = n.div_ceil(2048);
    let end = |tile: usize| {
        let word = packed.get(4 * tile..4 * tile + 4)?;
        Some(u32::from_le_bytes(word.try_into().unwrap()) as usize * 16)
    };
    let stored = |tile: usize| {
        let start = if tile == 0 { (4 * tiles).next_multiple_of(16) } else { end(tile - 1)? };
        packed.get(start..end(tile)?)
    };
    let unpack = |tile: usize| match ((n - 2048 * tile).min(2048), stored(tile)) {
        (plain, Some(stored)) if stored.len() == plain.next_multiple_of(16) => {
            stored[..plain].to_vec()
        }
        (2048, Some(stored)) if (1424..=2032).contains(&stored.len()) => {
            bytes(&unpack_tile(&words(stored)))
        }
        (plain, _) => vec![0xa5; plain],
    };
    (0..tiles).flat_map(unpack).collect()
}

fn unpack_tile(w: &[u16]) -> Vec<u16> {
    let mut v: Vec<u16> = (0..704).map(|i| (w[i] & 0x83ff).wrapping_add(w[704])).collect();
    for f in 0..5 {
        for c in 0..64 {
            let low = w[128 * f + c] >> 10 & 31;
            let high = w[128 * f + 64 + c] >> 10 & 31;
            let sign = w[640 + c] >> (10 + f) & 1;
            v.push((low | high << 5 | sign << 15).wrapping_add(w[704]));
        }
    }
    for e in &w[705..] {
        v[usize::from(e & 0x03ff)] ^= e & 0xfc00;
    }
    v
}

pub(super) fn pack(plain: &[u8]) -> Vec<u8> {
    let mut packed = vec![0; (4 * plain.len().div_ceil(2048)).next_multiple_of(16)];
    for (index, tile) in plain.chunks(2048).enumerate() {
        let shrunk = if tile.len() == 2048 { pack_tile(&words(tile)) } else { None };
        packed.extend(shrunk.map_or(tile.to_vec(), |w| bytes(&w)));
        packed.resize(packed.len().next_multiple_of(16), 0);
        let end = packed.len() as u32 / 16;
        packed[4 * index..][..4].copy_from_slice(&end.to_le_bytes());
    }
    packed
}

fn pack_tile(v: &[u16]) -> Option<Vec<u16>> {
    let magnitudes: Vec<_> =
        v.iter().map(|v| usize::from(v & 0x7fff)).filter(|&m| m != 0).collect();
    let mean = magnitudes.iter().sum::<usize>().checked_div(magnitudes.len()).unwrap_or(0);
    let base = mean.saturating_sub(608) as u16;
    let d = |i: usize| v[i].wrapping_sub(base);
    let mut w: Vec<u16> = (0..704).map(|i| d(i) & 0x83ff).chain([base]).collect();
    for f in 0..5 {
        for c in 0..64 {
            let d = d(704 + 64 * f + c);
            w[128 * f + c] |= (d & 31) << 10;
            w[128 * f + 64 + c] |= (d >> 5 & 31) << 10;
            w[640 + c] |= (d >> 15) << (10 + f);
        }
    }
    let outside = (0..1024).filter(|&i| d(i) & 0x7c00 != 0);
    w.extend(outside.map(|i| ((d(i) & 0x83ff).wrapping_add(base) ^ v[i]) | i as u16));
    (w.len() - 705 <= 311).then_some(w)
}
