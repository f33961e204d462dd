// Packing transfers: gather, sum and pack sections, or unpack, sum and scatter them.
// A block takes a chunk of a section, and each of its warps a tile, which it keeps in shared memory.
// Rust twin: memra-pinned/src/transfer/section/twin.rs. docs/packing.md specifies the format.
// Loaded by: memra-pinned

#include "checksum.cuh"
#include "packing/stored.cuh"
#include "packing/strips.cuh"

using namespace packing;

constexpr uint32_t THREADS = CHUNK_TILES * WARP;

// The tile that this warp has in a chunk, if the chunk has so many.
__device__ inline bool has_tile(const Chunk& chunk) { return warp() < chunk.tiles; }

__device__ inline Place place_in(const Section& section, const Chunk& chunk) {
  const uint64_t index = chunk.first_tile + warp(), left = section.plain_bytes - index * TILE_BYTES;
  return {index, section.position, uint32_t(left < TILE_BYTES ? left : TILE_BYTES)};
}

__device__ inline void add_to_page(const Plan& plan, const Section& section, uint64_t lanes_sum) {
  const uint64_t sum = checksum::warp_total(lanes_sum);
  if (lane() == 0) atomicAdd(plan.sums + section.page, sum);
}

// Fills `tile` with its plain bytes and their padding. Returns this lane's share of the sum, if there are `keys`.
__device__ inline uint64_t gather(const Plan& plan, const Chunk& chunk, const Place& place, Tile& tile,
                                  const checksum::WordKeys* keys) {
  __syncwarp();
  if (place.bytes < TILE_BYTES) tile.fill(0);
  const uint64_t sum = move_strips<Way::GATHER>(plan, chunk, place, tile, keys);
  __syncwarp();
  return sum;
}

// The first pass of packing. It finds each chunk's stored size, so that the second can write the
// tiles in order with no block waiting for another.
extern "C" __global__ void __launch_bounds__(THREADS, 2) measure_sections(Plan plan) {
  __shared__ Tile tiles[CHUNK_TILES];
  for (uint64_t number = blockIdx.x; number < plan.chunk_count; number += gridDim.x) {
    Chunk& chunk = plan.chunks[number];
    if (!has_tile(chunk)) continue;
    const Place place = place_in(plan.sections[chunk.section], chunk);
    gather(plan, chunk, place, tiles[warp()], nullptr);
    const uint32_t bytes = survey(tiles[warp()], place.bytes).stored_bytes;
    if (lane() == 0) atomicAdd(&chunk.stored_bytes, bytes);
  }
}

// The bytes stored for the section's tiles before this warp's. The whole block calls it.
__device__ inline uint64_t stored_before(const Plan& plan, const Section& section, uint64_t number, uint32_t own) {
  __shared__ uint64_t in_earlier_chunks[CHUNK_TILES];
  __shared__ uint32_t in_tile[CHUNK_TILES];
  uint64_t share = 0;
  for (uint64_t earlier = section.first_chunk + threadIdx.x; earlier < number; earlier += THREADS) {
    share += plan.chunks[earlier].stored_bytes;
  }
  share = checksum::warp_total(share);
  if (lane() == 0) in_earlier_chunks[warp()] = share, in_tile[warp()] = own;
  __syncthreads();
  share = (lane() < CHUNK_TILES ? in_earlier_chunks[lane()] : 0) + (lane() < warp() ? in_tile[lane()] : 0);
  __syncthreads();
  return checksum::warp_total(share);
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) pack_sections(Plan plan) {
  __shared__ Tile tiles[CHUNK_TILES];
  __shared__ checksum::WordKeys keys;
  keys.fill();
  Tile& tile = tiles[warp()];
  for (uint64_t number = blockIdx.x; number < plan.chunk_count; number += gridDim.x) {
    const Chunk& chunk = plan.chunks[number];
    const Section& section = plan.sections[chunk.section];
    const Place place = place_in(section, chunk);
    uint32_t bytes = 0;
    if (has_tile(chunk)) {
      add_to_page(plan, section, gather(plan, chunk, place, tile, &keys));
      bytes = pack(tile, place.bytes);
    }
    const uint64_t before = stored_before(plan, section, number, bytes);
    if (has_tile(chunk)) Stored{plan.spans + section.first_span, section}.write(place.index, before, tile, bytes);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) unpack_sections(Plan plan) {
  __shared__ Tile tiles[CHUNK_TILES];
  __shared__ checksum::WordKeys keys;
  keys.fill();
  Tile& tile = tiles[warp()];
  for (uint64_t number = blockIdx.x; number < plan.chunk_count; number += gridDim.x) {
    const Chunk& chunk = plan.chunks[number];
    if (!has_tile(chunk)) continue;
    const Section& section = plan.sections[chunk.section];
    const Place place = place_in(section, chunk);
    unpack(tile, Stored{plan.spans + section.first_span, section}.read(place.index, tile), place.bytes);
    add_to_page(plan, section, move_strips<Way::SCATTER>(plan, chunk, place, tile, &keys));
  }
}
