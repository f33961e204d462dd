// Packing and unpacking one tile in place. A whole warp calls each function.
// Rust twin: memra-pinned/src/packing/tile/codec.rs, which explains it.
//
// Each lane has two columns of the tile's 16 rows, as the halves of 32-bit words.
#pragma once

#include <cstdint>

namespace packing {

constexpr uint32_t WARP = 32;
constexpr uint32_t TILE_BYTES = 2048;
constexpr uint32_t ALIGNMENT = 16;

constexpr uint32_t ROWS = 16, STORED_ROWS = 11, FOLDED_ROWS = ROWS - STORED_ROWS;
constexpr uint32_t BASE_WORD = STORED_ROWS * 2 * WARP;
constexpr uint32_t LEAST_BYTES = 2 * BASE_WORD + ALIGNMENT;
constexpr uint32_t BELOW_MEAN = 608;

// Multiplying by this puts a 16-bit value in both halves of a word.
constexpr uint32_t BOTH = 0x10001;
constexpr uint32_t SIGNS = 0x8000 * BOTH, SPARES = 0x7c00 * BOTH, INDEX = 0x03ff;
constexpr uint32_t DAMAGED = 0xa5a5 * BOTH;

__device__ inline uint32_t lane() { return threadIdx.x % WARP; }
__device__ inline uint32_t warp() { return threadIdx.x / WARP; }

template <typename Bytes>
__device__ inline Bytes padded(Bytes bytes) {
  return (bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
}

union Tile {
  uint4 vectors[TILE_BYTES / 16];
  uint32_t pairs[TILE_BYTES / 4];
  uint16_t words[TILE_BYTES / 2];
  uint8_t bytes[TILE_BYTES];

  __device__ uint32_t& row(uint32_t row) { return pairs[row * WARP + lane()]; }

  __device__ void fill(uint32_t pair) {
    for (uint32_t i = 0; i < ROWS; i++) row(i) = pair;
    __syncwarp();
  }
};

__device__ inline uint32_t nonzero_halves(uint32_t pair) { return (pair << 16 != 0) + (pair >> 16 != 0); }

struct Survey {
  uint32_t bases;  // the base, in both halves
  uint32_t stored_bytes;
  bool shrinks;
};

__device__ inline Survey survey(Tile& tile, uint32_t plain_bytes) {
  if (plain_bytes < TILE_BYTES) return {0, padded(plain_bytes), false};
  uint32_t total = 0, count = 0, exceptions = 0;
#pragma unroll
  for (uint32_t row = 0; row < ROWS; row++) {
    const uint32_t magnitudes = tile.row(row) & ~SIGNS;
    total += (magnitudes & 0xffff) + (magnitudes >> 16);
    count += nonzero_halves(magnitudes);
  }
  const uint32_t mean = __reduce_add_sync(~0u, total) / max(__reduce_add_sync(~0u, count), 1u);
  const uint32_t bases = (max(mean, BELOW_MEAN) - BELOW_MEAN) * BOTH;
#pragma unroll
  for (uint32_t row = 0; row < ROWS; row++) exceptions += nonzero_halves(__vsub2(tile.row(row), bases) & SPARES);
  const uint32_t bytes = padded(2 * (BASE_WORD + 1 + __reduce_add_sync(~0u, exceptions)));
  return {bases, min(bytes, TILE_BYTES), bytes < TILE_BYTES};
}

// Writes the exceptions in order of index, and returns the word after the last.
__device__ inline uint32_t list_exceptions(Tile& tile, const uint32_t (&values)[ROWS], uint32_t bases) {
  const uint32_t earlier_lanes = (1u << lane()) - 1;
  uint32_t end = BASE_WORD + 1;
#pragma unroll
  for (uint32_t row = 0; row < ROWS; row++) {
    const uint32_t flips = __vadd2(__vsub2(values[row], bases) & ~SPARES, bases) ^ values[row];
    const uint32_t low = flips & 0xffff, high = flips >> 16, index = 2 * (row * WARP + lane());
    const uint32_t lows = __ballot_sync(~0u, low != 0), highs = __ballot_sync(~0u, high != 0);
    uint32_t word = end + __popc(lows & earlier_lanes) + __popc(highs & earlier_lanes);
    if (low) tile.words[word++] = low | index;
    if (high) tile.words[word] = high | (index + 1);
    end += __popc(lows) + __popc(highs);
  }
  return end;
}

// Turns plain bytes, padded with zeros, into their stored form. Returns its size.
__device__ inline uint32_t pack(Tile& tile, uint32_t plain_bytes) {
  const auto [bases, stored_bytes, shrinks] = survey(tile, plain_bytes);
  if (!shrinks) return stored_bytes;
  uint32_t values[ROWS], signs = 0;
#pragma unroll
  for (uint32_t row = 0; row < ROWS; row++) values[row] = tile.row(row);
  __syncwarp();
  auto store = [&, bases = bases](uint32_t row, uint32_t spare) {
    tile.row(row) = (__vsub2(values[row], bases) & ~SPARES) | (spare & SPARES);
  };
#pragma unroll
  for (uint32_t fold = 0; fold < FOLDED_ROWS; fold++) {
    const uint32_t folded = __vsub2(values[STORED_ROWS + fold], bases);
    store(2 * fold, folded << 10);
    store(2 * fold + 1, folded << 5);
    signs |= (folded & SIGNS) >> (5 - fold);
  }
  store(STORED_ROWS - 1, signs);
  if (lane() == 0) tile.words[BASE_WORD] = bases;
  const uint32_t padding = list_exceptions(tile, values, bases) + lane();
  if (2 * padding < stored_bytes) tile.words[padding] = 0;
  __syncwarp();
  return stored_bytes;
}

// Exceptions may repeat an index, and two values share a word, so the flip is atomic.
__device__ inline void apply_exception(Tile& tile, uint32_t exception) {
  const uint32_t index = exception & INDEX, flips = exception & ~INDEX;
  if (flips) atomicXor(&tile.pairs[index / 2], flips << index % 2 * 16);
}

__device__ inline void decode(Tile& tile, uint32_t stored_bytes) {
  const uint32_t bases = tile.words[BASE_WORD] * BOTH;
  // The rows after the stored ones hold the base and the exceptions, as far as the tile goes.
  uint32_t stored[ROWS];
#pragma unroll
  for (uint32_t row = 0; row < ROWS; row++) stored[row] = 4 * (row * WARP + lane()) < stored_bytes ? tile.row(row) : 0;
  if (lane() == 0) stored[STORED_ROWS] &= 0xffff0000;
  __syncwarp();
#pragma unroll
  for (uint32_t row = 0; row < STORED_ROWS; row++) tile.row(row) = __vadd2(stored[row] & ~SPARES, bases);
#pragma unroll
  for (uint32_t fold = 0; fold < FOLDED_ROWS; fold++) {
    const uint32_t low = (stored[2 * fold] & SPARES) >> 10 | (stored[2 * fold + 1] & SPARES) >> 5;
    tile.row(STORED_ROWS + fold) = __vadd2(low | (stored[STORED_ROWS - 1] << (5 - fold) & SIGNS), bases);
  }
  __syncwarp();
#pragma unroll
  for (uint32_t row = STORED_ROWS; row < ROWS; row++) {
    apply_exception(tile, stored[row] & 0xffff);
    apply_exception(tile, stored[row] >> 16);
  }
  __syncwarp();
}

// Turns stored bytes, whatever they hold, into plain ones. Their size tells their form.
__device__ inline void unpack(Tile& tile, uint32_t stored_bytes, uint32_t plain_bytes) {
  if (stored_bytes == padded(plain_bytes)) return;
  if (plain_bytes == TILE_BYTES && stored_bytes >= LEAST_BYTES) return decode(tile, stored_bytes);
  tile.fill(DAMAGED);
}

}  // namespace packing
