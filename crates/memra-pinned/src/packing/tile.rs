//! One tile of a section, in its plain form and its stored one.

mod codec;
#[cfg(target_arch = "x86_64")]
mod x86;

use codec::Codec;
pub(super) use codec::LEAST_BYTES;

pub(crate) const TILE_BYTES: usize = 2048;
/// The table and each tile are padded with zeros to a multiple of this.
pub(crate) const ALIGNMENT: usize = 16;
/// What a damaged tile unpacks to. Zeros would add nothing to the checksum.
const DAMAGED: u8 = 0xa5;

/// Room for a tile in either form.
#[derive(Clone, Copy)]
#[repr(align(64))]
pub(crate) struct Tile(pub(crate) [u8; TILE_BYTES]);

impl Tile {
    pub(crate) const ZERO: Self = Self([0; TILE_BYTES]);
}

/// The plain size of tile number `index` in a section of `section_bytes`.
pub(crate) fn plain_bytes(section_bytes: u64, index: u64) -> usize {
    (section_bytes - index * TILE_BYTES as u64).min(TILE_BYTES as u64) as usize
}

/// The stored form of a tile's `plain` bytes. Only a section's last tile may be short.
pub(crate) fn pack<'a>(plain: &'a [u8], buffer: &'a mut Tile) -> &'a [u8] {
    let Ok(whole) = <&[u8; TILE_BYTES]>::try_from(plain) else {
        let padded = &mut buffer.0[..plain.len().next_multiple_of(ALIGNMENT)];
        padded[..plain.len()].copy_from_slice(plain);
        padded[plain.len()..].fill(0);
        return padded;
    };
    match Codec::fastest().encode(bytemuck::cast_ref(whole), bytemuck::cast_mut(&mut buffer.0)) {
        Some(bytes) => &buffer.0[..bytes],
        None => plain,
    }
}

/// The `plain_bytes` bytes of a tile, whatever `stored` holds. Its size tells its form.
pub(crate) fn unpack<'a>(stored: &'a [u8], plain_bytes: usize, buffer: &'a mut Tile) -> &'a [u8] {
    if stored.len() == plain_bytes.next_multiple_of(ALIGNMENT) {
        return &stored[..plain_bytes];
    }
    if plain_bytes == TILE_BYTES && (LEAST_BYTES..TILE_BYTES).contains(&stored.len()) {
        Codec::fastest().decode(stored.as_chunks().0, bytemuck::cast_mut(&mut buffer.0));
    } else {
        buffer.0.fill(DAMAGED);
    }
    &buffer.0[..plain_bytes]
}
