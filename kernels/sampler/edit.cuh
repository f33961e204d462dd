// What changes a logit before the temperature does. Rust twin: memra_sampler::edit.
#pragma once
#include "drafts.cuh"
#include "tile.cuh"

// The slot of this team's row, as the kernel found it.
static __shared__ Slot request;

// The rarer of the row's edits. They are kept out of registers, which the loops over the row need.
struct Edits {
  const Bias* biases;
  const u32* history;
  const Deduction* deductions;
  u32 deduction_count;
  u32 depth;                // how many drafts come before the row
  u32 path[MAX_DRAFTS];     // those drafts, in order
  u32 deducted_chunks[32];  // a bit for each chunk, modulo 1,024, that has a deduction
};
static __shared__ Edits edits;

// A count as it would be if the drafts before the row had joined the history.
INLINE Count count_after_drafts(Count count, u32 id) {
  const u32 length = request.length, size = request.rules.window;
  const u32 end = length + edits.depth, start = end - min(end, size);
  ROLLED for (u32 at = length - min(length, size); at < min(start, length); at++)
    if (edits.history[at] == id) count.seen--, count.generated -= at >= request.prompt_length;
  ROLLED for (u32 at = max(start, length); at < end; at++)
    if (edits.path[at - length] == id) count.seen++, count.generated++;
  return count;
}

INLINE float add_bias(float logit, const Bias* bias) {
  if (!bias) return logit;
  return bias->value == -INFINITY ? -INFINITY : __fadd_rn(logit, bias->value);
}

INLINE float penalise(float logit, Count count) {
  const Rules& rules = request.rules;
  if (count.seen == 0 || !isfinite(logit)) return logit;
  logit = logit > 0 ? __fdiv_rn(logit, rules.repetition) : __fmul_rn(logit, rules.repetition);
  const float counted = __fmul_rn(rules.frequency, __uint2float_rn(count.generated));
  const float lowered = __fsub_rn(__fsub_rn(logit, counted), rules.presence);
  return count.generated && isfinite(logit) ? lowered : logit;
}

INLINE float deduct(float logit, float amount) {
  const float lowered = isfinite(logit) ? fmaxf(__fsub_rn(logit, amount), -FLT_MAX) : logit;
  return amount == INFINITY ? -INFINITY : lowered;
}

// Calls `visit` in every lane, once for each token that some lane has a deduction for, with the
// greatest of them.
template <class Visit>
INLINE void merge_deductions(bool has_one, Deduction mine, Visit visit) {
  ROLLED for (u32 pending = __ballot_sync(ALL_LANES, has_one); pending;) {
    const u32 id = __shfl_sync(ALL_LANES, mine.id, __ffs(pending) - 1);
    const bool same = has_one && mine.id == id;
    // Amounts are not negative, so they order as their bits do.
    const u32 greatest = __reduce_max_sync(ALL_LANES, same ? __float_as_uint(mine.amount) : 0);
    pending &= ~__ballot_sync(ALL_LANES, same);
    visit(Deduction{id, __uint_as_float(greatest)});
  }
}

INLINE bool has_deductions(u32 chunk) {
  return edits.deducted_chunks[chunk / 32 % 32] >> chunk % 32 & 1;
}

template <u32 STEP>
INLINE void apply_deductions(Tile<STEP>& tile, u32 chunk) {
  const Deduction* list = global(edits.deductions);
  const u32 count = edits.deduction_count;
  float amounts[16] = {};
  ROLLED for (u32 base = 0; base < count; base += 32) {
    const Deduction mine = base + lane() < count ? list[base + lane()] : Deduction{~0u, 0.0f};
    merge_deductions(mine.id / CHUNK == chunk, mine, [&](Deduction deduction) {
      const u32 bit = bit_of<STEP>(deduction.id, chunk);
      UNROLL for (u32 i = 0; i < 16; i++)
        if (bit >> i & 1) amounts[i] = fmaxf(amounts[i], deduction.amount);
    });
  }
  UNROLL for (u32 i = 0; i < 16; i++) tile.x[i] = deduct(tile.x[i], amounts[i]);
}
