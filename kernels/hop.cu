// The two ends of a hop: `pack` copies a payload into a slot and seals it, `verify` checks the seal.
// Rust twin: memra-pp/src/check.rs.
// Loaded by: memra-pp

#include "checksum.cuh"

// Zero between launches.
struct Tally {
  unsigned long long sum;
  unsigned int blocks;
};

// Mirrors `Arguments` in check.rs.
struct Arguments {
  const uint8_t* from;
  uint4* to;  // `pack` only, and padded to a whole vector
  uint64_t bytes;
  uint64_t key;
  uint64_t* seal;
  Tally* tally;
  volatile uint64_t* verdict;  // from here on, `verify` only
  uint64_t check;
  volatile uint64_t* word;
  uint64_t word_value;
};

// A block covers whole spans of the checksum, so each thread needs only four word keys.
constexpr uint32_t THREADS = 256;
constexpr uint32_t DEPTH = 4;
constexpr uint32_t TILE_BYTES = THREADS * DEPTH * sizeof(uint4);
static_assert(THREADS * sizeof(uint4) == checksum::SPAN_BYTES);

// The 16 bytes at `at`, from a source of any alignment, with zeros past the end.
__device__ inline uint4 load_ragged(const Arguments& arguments, uint64_t at) {
  uint32_t words[4] = {};
#pragma unroll
  for (uint32_t byte = 0; byte < sizeof(uint4); byte++) {
    if (at + byte < arguments.bytes) words[byte / 4] |= uint32_t(arguments.from[at + byte]) << byte % 4 * 8;
  }
  return {words[0], words[1], words[2], words[3]};
}

// This thread's share of one tile's sum.
template <bool COPY>
__device__ inline uint64_t sum_tile(const Arguments& arguments, uint64_t tile, uint4 keys) {
  auto position = [&](uint32_t i) { return tile * TILE_BYTES + (i * THREADS + threadIdx.x) * sizeof(uint4); };
  const bool aligned = reinterpret_cast<uintptr_t>(arguments.from) % sizeof(uint4) == 0;
  uint4 values[DEPTH] = {};
#pragma unroll
  for (uint32_t i = 0; i < DEPTH; i++) {
    uint64_t at = position(i);
    if (aligned && at + sizeof(uint4) <= arguments.bytes) {
      values[i] = __ldcg(reinterpret_cast<const uint4*>(arguments.from + at));
    } else if (at < arguments.bytes) {
      values[i] = load_ragged(arguments, at);
    }
  }
  uint64_t sum = 0;
#pragma unroll
  for (uint32_t i = 0; i < DEPTH; i++) {
    uint64_t at = position(i);
    uint4 value = values[i];
    if (COPY && at < arguments.bytes) arguments.to[at / sizeof(uint4)] = value;
    sum += checksum::span_key(at) * (uint64_t(value.x) * keys.x + uint64_t(value.y) * keys.y +
                                     uint64_t(value.z) * keys.z + uint64_t(value.w) * keys.w);
  }
  return sum;
}

// Adds up every thread's `sum`. Returns true in the one thread that ends up with the total.
// Blocks with no tile take part too, so a verdict proves that every block has read its arguments.
__device__ inline bool grid_total(uint64_t& sum, Tally* tally) {
  __shared__ uint64_t of_warp[THREADS / 32];
  sum = checksum::warp_total(sum);
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = sum;
  __syncthreads();
  if (threadIdx.x != 0) return false;
  for (uint32_t warp = 1; warp < THREADS / 32; warp++) sum += of_warp[warp];
  if (gridDim.x == 1) return true;
  atomicAdd(&tally->sum, sum);
  __threadfence();
  if (atomicInc(&tally->blocks, gridDim.x - 1) != gridDim.x - 1) return false;
  __threadfence();
  sum = atomicExch(&tally->sum, 0);
  return true;
}

// Without `COPY` it starts from the end, which the copy before it has left in the L2 cache.
template <bool COPY>
__device__ inline bool sum_payload(const Arguments& arguments, uint64_t& sum) {
  const uint32_t word = threadIdx.x * 4;
  const uint4 keys = {checksum::word_key(word), checksum::word_key(word + 1), checksum::word_key(word + 2),
                      checksum::word_key(word + 3)};
  const uint64_t tiles = (arguments.bytes + TILE_BYTES - 1) / TILE_BYTES;
  sum = 0;
  for (uint64_t tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    sum += sum_tile<COPY>(arguments, COPY ? tile : tiles - 1 - tile, keys);
  }
  return grid_total(sum, arguments.tally);
}

__device__ inline void pack_payload(const Arguments& arguments) {
  uint64_t sum;
  if (sum_payload<true>(arguments, sum)) *arguments.seal = sum + arguments.key;
}

// No fence orders the verdict before the word: the host accepts only a verdict that it has seen.
__device__ inline void verify_payload(const Arguments& arguments) {
  const uint64_t seal = __ldcg(arguments.seal);
  uint64_t sum;
  if (!sum_payload<false>(arguments, sum)) return;
  *arguments.verdict = arguments.check << 1 | (sum + arguments.key == seal);
  *arguments.word = arguments.word_value;
}

// Arguments that the host has left in pinned memory, in one read across the link.
__device__ inline Arguments fetch(const volatile uint64_t* posted) {
  __shared__ Arguments arguments;
  if (threadIdx.x < sizeof(Arguments) / 8) reinterpret_cast<uint64_t*>(&arguments)[threadIdx.x] = posted[threadIdx.x];
  __syncthreads();
  return arguments;
}

#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS, 4)

KERNEL pack(Arguments arguments) { pack_payload(arguments); }
KERNEL verify(Arguments arguments) { verify_payload(arguments); }

// For prepared launches, whose own argument never changes.
KERNEL pack_posted(const volatile uint64_t* posted) { pack_payload(fetch(posted)); }
KERNEL verify_posted(const volatile uint64_t* posted) { verify_payload(fetch(posted)); }
