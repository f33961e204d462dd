// Moving a tile's plain bytes between shared memory and the strips that hold them on the device,
// and summing them on the way. Rust twin: memra-pinned/src/transfer/section/strip.rs.
#pragma once

#include "../checksum.cuh"
#include "plan.cuh"
#include "tile.cuh"

namespace packing {

enum class Way { GATHER, SCATTER };

// Where a tile lies in its section.
struct Place {
  uint64_t index;
  uint64_t section_position;
  uint32_t bytes;

  __device__ uint64_t start() const { return index * TILE_BYTES; }
};

// How many of a strip's bytes lie before `offset` in the section.
__device__ inline uint32_t bytes_before(const Strip& strip, uint64_t offset) {
  if (offset <= strip.offset) return 0;
  const uint64_t distance = offset - strip.offset, row = strip.rows > 1 ? distance / strip.offset_stride : 0;
  if (row >= strip.rows) return strip.rows * strip.run;
  const uint64_t in_row = distance - row * strip.offset_stride;
  return row * strip.run + (in_row < strip.run ? in_row : strip.run);
}

// Moves a strip's bytes from `first` to `end` in units of `Unit`. Returns this lane's share of their sum.
template <Way WAY, typename Unit, bool STRIDED>
__device__ inline uint64_t move_units(const Strip& strip, uint32_t first, uint32_t end, const Place& place, Tile& tile,
                                      const checksum::WordKeys* keys) {
  // Loads that each lane has in flight. In the widest unit they cover a tile.
  constexpr uint32_t DEPTH = 4, STEP = WARP * sizeof(Unit);
  auto distance = [&](uint32_t at, uint32_t stride) -> uint64_t {
    return STRIDED ? uint64_t(at / strip.run) * stride + at % strip.run : at;
  };
  auto offset = [&](uint32_t at) { return strip.offset + distance(at, strip.offset_stride); };
  auto in_tile = [&](uint32_t at) { return reinterpret_cast<Unit*>(tile.bytes + offset(at) % TILE_BYTES); };
  auto in_strip = [&](uint32_t at) { return reinterpret_cast<Unit*>(strip.address + distance(at, strip.address_stride)); };
  uint64_t sum = 0;
  for (first += lane() * sizeof(Unit); first < end; first += DEPTH * STEP) {
    Unit values[DEPTH];
#pragma unroll
    for (uint32_t i = 0; i < DEPTH; i++) {
      const uint32_t at = first + i * STEP;
      if (at < end) values[i] = WAY == Way::GATHER ? __ldcg(in_strip(at)) : *in_tile(at);
    }
#pragma unroll
    for (uint32_t i = 0; i < DEPTH; i++) {
      const uint32_t at = first + i * STEP;
      if (at >= end) break;
      if (WAY == Way::GATHER) *in_tile(at) = values[i];
      else if (strip.address) __stcg(in_strip(at), values[i]);
      if (keys) sum += checksum::term(values[i], place.section_position + offset(at), *keys);
    }
  }
  return sum;
}

// Uses the widest unit that every address, length and stride of the strip allows.
template <Way WAY>
__device__ inline uint64_t move_strip(const Strip& strip, uint32_t first, uint32_t end, const Place& place, Tile& tile,
                                      const checksum::WordKeys* keys) {
  const uint32_t low_bits =
      strip.address | strip.offset | place.section_position | strip.run | strip.address_stride | strip.offset_stride;
  if (low_bits % 16 == 0 && strip.rows == 1) return move_units<WAY, uint4, false>(strip, first, end, place, tile, keys);
  if (low_bits % 16 == 0) return move_units<WAY, uint4, true>(strip, first, end, place, tile, keys);
  if (low_bits % 4 == 0) return move_units<WAY, uint32_t, true>(strip, first, end, place, tile, keys);
  return move_units<WAY, uint8_t, true>(strip, first, end, place, tile, keys);
}

// Each lane clips one of the chunk's strips to the tile, and the whole warp moves those that reach it.
template <Way WAY>
__device__ inline uint64_t move_strips(const Plan& plan, const Chunk& chunk, const Place& place, Tile& tile,
                                       const checksum::WordKeys* keys) {
  const Strip* strips = plan.strips + chunk.first_strip;
  uint64_t sum = 0;
  for (uint32_t group = 0; group < chunk.strip_count; group += WARP) {
    uint32_t first = 0, end = 0;
    if (group + lane() < chunk.strip_count) {
      first = bytes_before(strips[group + lane()], place.start());
      end = bytes_before(strips[group + lane()], place.start() + TILE_BYTES);
    }
    for (uint32_t reaching = __ballot_sync(~0u, first < end); reaching; reaching &= reaching - 1) {
      const int owner = __ffs(reaching) - 1;
      const Strip strip = strips[group + owner];
      sum += move_strip<WAY>(strip, __shfl_sync(~0u, first, owner), __shfl_sync(~0u, end, owner), place, tile, keys);
    }
  }
  return sum;
}

}  // namespace packing
