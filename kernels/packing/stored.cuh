// Reading and writing a packed section's table and tiles, which lie in spans of host or staging memory.
// Rust twins: memra-pinned/src/packing/reader.rs and table.rs.
#pragma once

#include "plan.cuh"
#include "tile.cuh"

namespace packing {

// The link carries a line in one request, so a warp's accesses start where a line does.
constexpr uint32_t LINE_BYTES = 128;
// The 16-byte accesses that each lane makes to move a whole tile that starts within a line.
constexpr uint32_t VECTORS = TILE_BYTES / 16 / WARP + 1;

// A whole warp calls `read` and `write`.
struct Stored {
  const Span* spans;
  const Section& section;

  __device__ uint64_t tiles() const { return (section.plain_bytes + TILE_BYTES - 1) / TILE_BYTES; }
  __device__ uint64_t table_bytes() const { return padded(4 * tiles()); }

  // `offset` is below `section.span_bytes`.
  __device__ uint32_t span_of(uint64_t offset) const {
    uint32_t low = 0, high = section.span_count;
    while (high - low > 1) {
      const uint32_t middle = low + (high - low) / 2;
      if (spans[middle].offset <= offset) low = middle;
      else high = middle;
    }
    return low;
  }

  // Spans are multiples of 16 bytes, so no `T` lies in two.
  template <typename T>
  __device__ T* at(uint64_t offset) const {
    const Span span = spans[span_of(offset)];
    return reinterpret_cast<T*>(span.address + (offset - span.offset));
  }

  // Calls `move` for each part of the bytes from `start` on that lies in one span. It gets the address
  // that the first byte would have in that span, this lane's first vector, and the part's vectors.
  template <typename Move>
  __device__ void each_part(uint64_t start, uint32_t bytes, Move move) const {
    for (uint32_t done = 0, number = span_of(start); done < bytes; number++) {
      const Span span = spans[number];
      const uint64_t limit = number + 1 < section.span_count ? spans[number + 1].offset : section.span_bytes;
      const uint32_t end = limit - start < bytes ? limit - start : bytes;
      const uint64_t origin = span.address + start - span.offset;
      const int first = done / 16, into_line = (origin + done) % LINE_BYTES / 16;
      move(reinterpret_cast<uint4*>(origin), first - into_line + int(lane()), first, int(end / 16));
      done = end;
    }
  }

  // Copies a tile's stored bytes to `tile` and returns their size, or 0 if the table is damaged.
  __device__ uint32_t read(uint64_t index, Tile& tile) const {
    __syncwarp();
    if (4 * index >= section.span_bytes) return 0;
    // Lane 0 finds the tile's start and lane 1 its end, in one trip over the link.
    uint64_t edge = table_bytes();
    if (lane() < 2 && index + lane() > 0) edge = uint64_t(__ldcg(at<uint32_t>(4 * (index + lane() - 1)))) * ALIGNMENT;
    const uint64_t start = __shfl_sync(~0u, edge, 0), end = __shfl_sync(~0u, edge, 1);
    if (end < start || end - start > TILE_BYTES || end > section.span_bytes) return 0;
    const uint32_t bytes = end - start;
    each_part(start, bytes, [&](const uint4* stored, int own, int first, int last) {
      uint4 vectors[VECTORS];
#pragma unroll
      for (int i = 0, vector = own; i < VECTORS; i++, vector += WARP) {
        if (first <= vector && vector < last) vectors[i] = __ldcg(stored + vector);
      }
#pragma unroll
      for (int i = 0, vector = own; i < VECTORS; i++, vector += WARP) {
        if (first <= vector && vector < last) tile.vectors[vector] = vectors[i];
      }
    });
    __syncwarp();
    return bytes;
  }

  // Writes a tile and its word of the table. `before` is the size of the tiles before it.
  // The last tile also pads the table and reports the section's size.
  __device__ void write(uint64_t index, uint64_t before, const Tile& tile, uint32_t bytes) const {
    const uint64_t start = table_bytes() + before, end = start + bytes;
    each_part(start, bytes, [&](uint4* stored, int own, int first, int last) {
      for (int vector = own; vector < last; vector += WARP) {
        if (first <= vector) __stcg(stored + vector, tile.vectors[vector]);
      }
    });
    const bool last = index + 1 == tiles();
    const uint64_t word = 4 * (index + lane());
    if (lane() == 0 || (last && word < table_bytes())) __stcg(at<uint32_t>(word), lane() ? 0 : uint32_t(end / ALIGNMENT));
    if (lane() == 0 && last) *section.packed_size = end;
  }
};

}  // namespace packing
