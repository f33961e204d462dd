// What the end of a row's history takes off its logits: stop tokens, banned sequences and DRY.
// Rust twins: memra_sampler::sequences and memra_sampler::dry.
#pragma once
#include "edit.cuh"

constexpr u32 MAX_SEQUENCE = 256;

// The request's history, followed by the drafts that come before the row.
struct History {
  const u32* stored;
  u32 stored_length, length;

  static INLINE History of_row() {
    return {global(edits.history), request.length, saturating_add(request.length, edits.depth)};
  }

  INLINE u32 operator[](u32 at) const {
    return at < stored_length ? stored[at] : edits.path[at - stored_length];
  }

  // How many of the tokens before `at` match the history's last, up to `limit`. Each step compares
  // several, so that their loads are in flight together.
  INLINE u32 repeat_before(u32 at, u32 limit) const {
    ROLLED for (u32 repeat = 0; repeat < limit; repeat += 4) {
      u32 differing = 0;
      UNROLL for (u32 i = 0; i < 4; i++) {
        const u32 back = min(repeat + i + 1, limit);
        differing |= u32((*this)[at - back] != (*this)[length - back]) << i;
      }
      if (differing) return repeat + __ffs(differing) - 1;
    }
    return limit;
  }

  INLINE bool has_at(u32 start, const u32* tokens, u32 count) const {
    // From the end, where a banned sequence nearly always differs.
    while (count > 0 && (*this)[start + count - 1] == tokens[count - 1]) count--;
    return count == 0;
  }
};

// The row's deductions, which the whole team adds to.
struct DeductionList {
  Deduction* entries;
  u32* count;
  u32 vocabulary;

  // The whole warp calls it.
  INLINE void add(bool has_one, Deduction mine) const {
    Deduction merged{};
    u32 distinct = 0;
    merge_deductions(has_one && mine.id < vocabulary, mine, [&](Deduction deduction) {
      if (lane() == distinct++) merged = deduction;
    });
    if (distinct == 0) return;
    const u32 start = __shfl_sync(ALL_LANES, lane() == 0 ? atomicAdd(count, distinct) : 0, 0);
    if (lane() < distinct) entries[start + lane()] = merged;
  }
};

INLINE void list_bans(Team team, Sequences sequences, History history, DeductionList list) {
  const Kinds& kinds = request.kinds;
  const bool too_short = history.length - request.prompt_length < request.rules.min_tokens;
  const u32 first = too_short ? 0 : kinds.stops;
  ROLLED for (u32 base = first + 32 * team.warp(); base < kinds.bans; base += 32 * team.warps()) {
    const u32 i = min(base + lane(), kinds.bans - 1), before = sequences.others(i);
    const bool banned = before <= history.length &&
                        history.has_at(history.length - before, sequences.other_tokens(i), before);
    list.add(banned, {sequences.keys[i], INFINITY});
  }
}

// The first breaker whose key is not under `token`.
INLINE u32 first_breaker(Sequences sequences, u32 token) {
  u32 low = request.kinds.bans;
  for (u32 high = sequences.count; low < high;) {
    const u32 middle = (low + high) / 2;
    if (sequences.keys[middle] < token) low = middle + 1;
    else high = middle;
  }
  return low;
}

INLINE bool breaks_alone(Sequences sequences, u32 token) {
  const u32 i = first_breaker(sequences, token);
  return i < sequences.count && sequences.keys[i] == token && sequences.others(i) == 0;
}

// How many of the history's last tokens can count as a repeat: those after the last breaker in the
// window, and at most `longest`. The whole block calls it.
INLINE u32 unbroken_length(Sequences sequences, History history, u32 window) {
  // The tokens after a breaker's start in the high half, and those after its end in the low.
  __shared__ u32 nearest;
  const u32 longest = request.rules.dry.longest;
  if (sequences.count == request.kinds.bans) return longest;
  if (threadIdx.x == 0) nearest = ~0u;
  __syncthreads();
  ROLLED for (u32 back = threadIdx.x; back < min(window, longest + MAX_SEQUENCE);
              back += blockDim.x) {
    const u32 next = history.length - back, token = history[next - 1];
    ROLLED for (u32 i = first_breaker(sequences, token);
                i < sequences.count && sequences.keys[i] == token; i++) {
      const u32 rest = sequences.others(i);
      if (rest <= back && history.has_at(next, sequences.other_tokens(i), rest))
        atomicMin(&nearest, back << 16 | back - rest);
    }
  }
  __syncthreads();
  return min(longest, nearest & 0xFFFF);
}

INLINE float dry_penalty(const Dry& dry, u32 repeat) {
  double power = 1.0, square = dry.base;
  ROLLED for (u32 excess = repeat - dry.allowed; excess; excess /= 2) {
    if (excess & 1) power = __dmul_rn(power, square);
    square = __dmul_rn(square, square);
  }
  return fminf(__double2float_rn(__dmul_rn(dry.multiplier, power)), FLT_MAX);
}

// Each place in the window is compared with the end of the history. No comparison goes further than
// `longest`, so the work is linear in the window.
INLINE void list_repeats(Team team, Sequences sequences, History history, DeductionList list) {
  constexpr u32 EACH = 8;
  const Dry& dry = request.rules.dry;
  const u32 window = min(history.length, dry.window), start = history.length - window;
  if (window <= max(dry.allowed, 1u)) return;
  const u32 last = history[history.length - 1];
  const u32 most = unbroken_length(sequences, history, window);
  if (most < dry.allowed) return;
  ROLLED for (u32 base = start + 1 + 32 * EACH * team.warp(); base < history.length;
              base += 32 * EACH * team.warps()) {
    // Few places follow the history's last token, and only those can continue a repeat.
    u32 before[EACH], candidates = 0;
    UNROLL for (u32 i = 0; i < EACH; i++)
      before[i] = history[min(base + 32 * i + lane(), history.length) - 1];
    UNROLL for (u32 i = 0; i < EACH; i++) {
      const bool inside = base + 32 * i + lane() < history.length;
      candidates |= u32(inside && (before[i] == last || dry.allowed == 0)) << i;
    }
    ROLLED for (; __any_sync(ALL_LANES, candidates); candidates &= candidates - 1) {
      Deduction mine{};
      if (candidates) {
        const u32 at = base + 32 * (__ffs(candidates) - 1) + lane(), limit = min(most, at - start);
        const u32 token = history[at];
        const u32 repeat = history.repeat_before(at, limit);
        if (repeat >= dry.allowed && !breaks_alone(sequences, token))
          mine = {token, dry_penalty(dry, repeat)};
      }
      list.add(mine.amount > 0.0f, mine);
    }
  }
}

// Lists the row's deductions in `entries`, and points `edits` to them. The whole team calls it, and
// the leader must not end before the others have gone on to something else.
INLINE void list_deductions(Team team, Sequences sequences, Deduction* entries, u32 vocabulary) {
  const History history = History::of_row();
  __shared__ u32 listed;
  if (threadIdx.x < 32) edits.deducted_chunks[threadIdx.x] = 0;
  if (threadIdx.x == 0) listed = 0;
  team.sync();
  const DeductionList list{entries, team.of(0, &listed), vocabulary};
  list_bans(team, sequences, history, list);
  if (request.rules.features & DRY) list_repeats(team, sequences, history, list);
  team.sync();
  const u32 count = *list.count;
  ROLLED for (u32 i = threadIdx.x; i < count; i += blockDim.x) {
    const u32 chunk = entries[i].id / CHUNK;
    atomicOr(&edits.deducted_chunks[chunk / 32 % 32], 1u << chunk % 32);
  }
  if (threadIdx.x == 0) edits.deductions = entries, edits.deduction_count = count;
  __syncthreads();
}
