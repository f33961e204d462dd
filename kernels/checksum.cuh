// The page checksum. Rust twin: memra-pinned/src/checksum.rs, which explains it.
#pragma once

#include <cstdint>

namespace checksum {

constexpr uint32_t SPAN_BYTES = 4096;
constexpr uint32_t SPAN_WORDS = SPAN_BYTES / 4;

// An odd key, different for each word of a span.
__device__ inline uint32_t word_key(uint32_t word) {
  constexpr uint32_t LOW_31 = 0x7fffffff;
  uint32_t x = (word + 1) * 0x2c1b3c6du & LOW_31;
  x = (x ^ x >> 15) * 0x297a2d39u & LOW_31;
  return (x ^ x >> 14) << 1 | 1;
}

// An odd key for the span that holds `position`.
__device__ inline uint64_t span_key(uint64_t position) {
  uint64_t x = (position / SPAN_BYTES + 1) * 0x9e3779b97f4a7c15ull;
  x = (x ^ x >> 32) * 0xd6e8feb86659fd93ull;
  return (x ^ x >> 32) | 1;
}

// Every word key, kept in shared memory.
struct alignas(16) WordKeys {
  uint32_t of[SPAN_WORDS];

  // The whole block calls this once.
  __device__ void fill() {
    for (uint32_t word = threadIdx.x; word < SPAN_WORDS; word += blockDim.x) of[word] = word_key(word);
    __syncthreads();
  }
};

// Each `term` is what a value adds to the checksum at `position`, a multiple of the value's size.

__device__ inline uint64_t term(uint4 value, uint64_t position, const WordKeys& keys) {
  uint4 key = reinterpret_cast<const uint4*>(keys.of)[position % SPAN_BYTES / 16];
  uint64_t sum = uint64_t(value.x) * key.x + uint64_t(value.y) * key.y + uint64_t(value.z) * key.z +
                 uint64_t(value.w) * key.w;
  return sum * span_key(position);
}

__device__ inline uint64_t term(uint32_t value, uint64_t position, const WordKeys& keys) {
  return uint64_t(value) * keys.of[position % SPAN_BYTES / 4] * span_key(position);
}

__device__ inline uint64_t term(uint8_t value, uint64_t position, const WordKeys& keys) {
  return term(uint32_t(value) << position % 4 * 8, position, keys);
}

// The total of a warp's partial sums, in every lane.
__device__ inline uint64_t warp_total(uint64_t sum) {
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2) sum += __shfl_xor_sync(~0u, sum, distance);
  return sum;
}

}  // namespace checksum
