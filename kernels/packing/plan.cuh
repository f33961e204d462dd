// What one launch works through. These mirror memra-pinned/src/transfer/section/plan.rs, which
// explains the fields. The lists are in device memory.
#pragma once

#include <cstdint>

namespace packing {

constexpr uint32_t CHUNK_TILES = 16;

struct Section {
  uint64_t position, plain_bytes, span_bytes;
  uint64_t* packed_size;
  uint32_t page, first_span, span_count, first_chunk;
};

struct Span {
  uint64_t offset, address;
};

struct Strip {
  uint64_t offset;
  uint64_t address;  // 0 sums without copying
  uint32_t run, rows, offset_stride, address_stride;
};

struct Chunk {
  uint32_t section, first_tile, tiles, first_strip, strip_count, stored_bytes;
};

struct Plan {
  const Section* sections;
  const Span* spans;
  const Strip* strips;
  Chunk* chunks;
  unsigned long long* sums;
  uint64_t chunk_count;
};

}  // namespace packing
