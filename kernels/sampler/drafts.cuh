// A request's draft tokens, as a tree. Row 0 follows its history, and row j + 1 follows draft j.
// Rust twin: memra_sampler::drafts.
#pragma once
#include "batch.cuh"

constexpr u32 MAX_DRAFTS = 255;

struct Drafts {
  const u32* tokens;
  const int* parents;
  u32 count;

  static INLINE Drafts of(const Batch& batch, u32 place) {
    const u32 count = batch.shape.rows_per_request - 1;
    const int* parents = batch.parents ? batch.parents + place * count : nullptr;
    return {batch.drafts + place * count, parents, count};
  }

  // The row at which a draft is tried. It is above `draft` if the tree is malformed.
  INLINE u32 row_before(u32 draft) const { return parents ? u32(parents[draft]) + 1 : draft; }

  INLINE bool is_tree() const {
    bool sound = true;
    ROLLED for (u32 draft = 0; draft < count; draft++) sound &= row_before(draft) <= draft;
    return sound;
  }

  // How many drafts come before a row, in a sound tree.
  INLINE u32 depth(u32 row) const {
    if (!parents) return row;
    u32 depth = 0;
    ROLLED for (; row > 0; row = row_before(row - 1)) depth++;
    return depth;
  }

  // The first draft from `from` on that is tried at `row` and passes a test, or `count`.
  template <class Test>
  INLINE u32 find_child(u32 row, u32 from, Test passes) const {
    const u32 end = parents ? count : min(count, row + 1);
    ROLLED for (u32 draft = max(from, row); draft < end; draft++)
      if (row_before(draft) == row && passes(tokens[draft])) return draft;
    return count;
  }
};
