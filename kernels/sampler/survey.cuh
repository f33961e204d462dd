// The one pass that reads a whole row. Rust twin: memra_sampler::cpu::survey.
#pragma once
#include "row.cuh"

// The greater of the two, or NaN if either is.
INLINE float max_or_nan(float a, float b) {
  float greater;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(greater) : "f"(a), "f"(b));
  return greater;
}

INLINE float warp_max(float value) {
  return from_ordinal(__reduce_max_sync(ALL_LANES, ordinal(value)));
}

INLINE float own_top(const Coalesced& tile) {
  float runs[4];
  UNROLL for (u32 i = 0; i < 16; i += 4)
    runs[i / 4] = max_or_nan(max_or_nan(tile.x[i], tile.x[i + 1]),
                             max_or_nan(tile.x[i + 2], tile.x[i + 3]));
  return max_or_nan(max_or_nan(runs[0], runs[1]), max_or_nan(runs[2], runs[3]));
}

INLINE float chunk_sum(const Coalesced& tile, float top, float per_logit) {
  const Scale scale{fmaxf(top, -FLT_MAX), per_logit};
  float columns[4] = {};
  UNROLL for (u32 i = 0; i < 16; i++) columns[i % 4] = scale.add_weight(columns[i % 4], tile.x[i]);
  return warp_sum(__fadd_rn(__fadd_rn(columns[0], columns[1]), __fadd_rn(columns[2], columns[3])));
}

// Sends an entry of the table to the first `readers` members.
INLINE void share_summary(const Row& row, u32 entry, u32 readers, float top, float sum) {
  if (lane() >= readers) return;
  if (row.spilled) *row.in_table_of(lane(), row.table + entry) = {top, sum};
  else row.team.send(Channel::Survey, lane(), &shared_table[entry], pack(top, sum));
}

// A warp's first chunk, and the flags of its second, on their way.
struct Head {
  Stored stored;
  u32 flags;
};

// Calls `visit(stored, chunk)` for each of this warp's chunks, with the next one in flight.
template <class Visit>
INLINE void read_through(const Row& row, Head head, Visit visit) {
  const u32 stride = row.team.warps();
  ROLLED for (u32 chunk = row.team.warp(); chunk < row.chunks(); chunk += stride) {
    const Stored stored = head.stored;
    if (chunk + stride < row.chunks()) head.stored = row.fetch<128>(chunk + stride, head.flags);
    row.fetch_flags(head.flags, chunk + 2 * stride);
    visit(stored, chunk);
  }
}

// Finds the row's top in this block's table, and says whether the row can be sampled.
INLINE Fault find_top(Row& row) {
  const u32 last = row.chunks() - 1;
  auto top_at = [&](u32 chunk) { return row.table[min(chunk, last)].top; };
  float top = -INFINITY;
  ROLLED for (u32 at = lane(); at <= last; at += 256)
    UNROLL for (u32 i = 0; i < 256; i += 64)
      top = max_or_nan(top, max_or_nan(top_at(at + i), top_at(at + i + 32)));
  row.scale.top = warp_max(top);
  row.ceiling = key_of(row.scale.top, 0);
  if (isfinite(row.scale.top)) return Fault::None;
  return row.scale.top == -INFINITY ? Fault::NothingAllowed : Fault::NotFinite;
}

// The sum of the chunks' masses, found by one warp.
INLINE u64 total_mass(const Row& row) {
  u64 mine = 0;
#pragma unroll 4
  for (u32 chunk = lane(); chunk < row.chunks(); chunk += 32)
    mine += row.scale.chunk_mass(row.table[chunk].top, row.table[chunk].sum);
  return __shfl_sync(ALL_LANES, warp_scan(mine), 31);
}

// The first token that has the top logit, found by one warp.
INLINE Key argmax(const Row& row) {
  u32 chunk = ~0u;
  ROLLED for (u32 at = lane(); at < row.chunks(); at += 32)
    if (row.table[at].top == row.scale.top) chunk = min(chunk, at);
  Coalesced tile = row.load<128>(__reduce_min_sync(ALL_LANES, chunk));
  u32 id = ~0u;
  UNROLL for (int i = 15; i >= 0; i--) id = tile.x[i] == row.scale.top ? tile.id(i) : id;
  return key_of(row.scale.top, __reduce_min_sync(ALL_LANES, id));
}
