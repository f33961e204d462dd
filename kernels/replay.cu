// The stand-in model of `memra-cache replay`: writes rows that depend on their whole prefix, or
// counts the bytes that differ from them. Rust twin: memra-cache/src/bin/memra-cache/replay/model.rs.
// Loaded by: memra-cache

#include <cstdint>

// Mirrors `Sweep` in the twin.
struct Sweep {
  uint8_t* memory;
  const uint32_t* table;  // null for a single block
  const uint64_t* prefixes;
  unsigned long long* wrong;  // null to write
  const uint64_t* source;
  uint64_t source_mask;
  uint64_t prefix_bits;  // the other bits of each word are the source's
  uint64_t salt;
  uint64_t planes;
  uint64_t plane_bytes;
  uint64_t block_rows;
  uint64_t row_bytes;
  uint64_t tokens_per_row;
  uint64_t first_row;
  uint64_t rows;
};

constexpr uint64_t CHUNK_BYTES = 4096;
constexpr int WARP = 32;

__device__ inline uint64_t word_at(uint64_t seed, uint64_t offset) {
  uint64_t x = (seed + offset) * 0x9e3779b97f4a7c15ull;
  return x ^ x >> 29;
}

// Writes or compares one aligned word, and returns how many of its bytes differ.
__device__ inline int visit_word(uint64_t* at, uint64_t expected, bool write) {
  if (write) *at = expected;
  uint64_t difference = write ? 0 : *at ^ expected;
  return (__popc(__vcmpne4(difference, 0)) + __popc(__vcmpne4(difference >> 32, 0))) / 8;
}

__device__ inline int visit_byte(uint8_t* at, uint8_t expected, bool write) {
  if (write) *at = expected;
  return *at != expected;
}

// One warp to each chunk of each row.
extern "C" __global__ void sweep_rows(Sweep sweep) {
  const uint64_t chunks = (sweep.row_bytes + CHUNK_BYTES - 1) / CHUNK_BYTES;
  const uint64_t thread = blockIdx.x * blockDim.x + threadIdx.x, lane = thread % WARP;
  unsigned long long wrong = 0;
  for (uint64_t task = thread / WARP; task < sweep.planes * sweep.rows * chunks; task += gridDim.x * blockDim.x / WARP) {
    uint64_t row = sweep.first_row + task / chunks % sweep.rows, plane = task / chunks / sweep.rows;
    uint64_t block = sweep.table ? sweep.table[row / sweep.block_rows] : 0;
    uint8_t* bytes = sweep.memory + plane * sweep.plane_bytes + (block * sweep.block_rows + row % sweep.block_rows) * sweep.row_bytes;
    uint64_t seed = word_at(sweep.prefixes[(row + 1) * sweep.tokens_per_row - 1], sweep.salt + plane);
    uint64_t first = (word_at(sweep.salt, plane) << 8) + row * sweep.row_bytes / 8;
    auto expected = [&](uint64_t offset) {
      const uint64_t sampled = sweep.source[(first + offset / 8) & sweep.source_mask];
      return (sampled & ~sweep.prefix_bits) | (word_at(seed, offset) & sweep.prefix_bits);
    };
    uint64_t start = task % chunks * CHUNK_BYTES, end = min(start + CHUNK_BYTES, sweep.row_bytes);
    if (sweep.row_bytes % 8 == 0) {
      for (uint64_t at = start + lane * 8; at < end; at += WARP * 8)
        wrong += visit_word(reinterpret_cast<uint64_t*>(bytes + at), expected(at), !sweep.wrong);
    } else {
      for (uint64_t at = start + lane; at < end; at += WARP)
        wrong += visit_byte(bytes + at, expected(at / 8 * 8) >> at % 8 * 8, !sweep.wrong);
    }
  }
  if (wrong) atomicAdd(sweep.wrong, wrong);
}
