// The requests that a sampler keeps on the device. Rust twins: memra_sampler::device::abi for the
// layouts, and memra_sampler::device::twin::slots for the functions.
#pragma once
#include "arithmetic.cuh"

constexpr u64 NO_TOP_P = ~0ull;

struct Rules {
  u64 seed;
  u64 top_p;  // in units of 2^-64
  float scale;
  u32 top_k;        // 0 keeps all; greedy is 1
  float max_depth;  // min-p; infinite when off
  float repetition, frequency, presence;
  u32 window;
  u32 penalised;

  INLINE bool filtered() const { return top_k || top_p != NO_TOP_P || max_depth != INFINITY; }
};

struct alignas(16) Slot {
  Rules rules;
  u64 position;
  u32 length;  // of the history, which may have outgrown what is stored
  u32 prompt_length;
  u32 biases;
  u32 loaded;
  u64 padding;
};

// How often a token is in the window, and how often outside the prompt.
struct alignas(8) Count {
  u32 seen, generated;
};

struct alignas(8) Bias {
  u32 id;
  float value;
};

struct Range {
  u32 start, end;
};

struct Slots {
  Slot* slots;
  u32* order;  // the slot of each request of a batch
  u32* histories;
  Count* counts;
  u32* marks;    // a bit for each token that has a count or a bias
  Bias* biases;  // sorted by id
  u32 vocabulary, max_history, max_biases, padding;

  INLINE u32* history_of(u32 slot) const { return histories + u64(slot) * max_history; }
  INLINE Count* counts_of(u32 slot) const { return counts + u64(slot) * vocabulary; }
  INLINE u32* marks_of(u32 slot) const { return marks + u64(slot) * ((vocabulary + 31) / 32); }
  INLINE Bias* biases_of(u32 slot) const { return biases + u64(slot) * max_biases; }

  // The part of the stored history that the counts cover.
  INLINE Range window(u32 length, u32 size) const {
    u32 end = min(length, max_history);
    return {end - min(end, size), end};
  }

  INLINE const Bias* find_bias(u32 slot, u32 count, u32 id) const {
    const Bias* list = biases_of(slot);
    for (u32 low = 0, high = count; low < high;) {
      u32 middle = (low + high) / 2;
      if (list[middle].id == id) return list + middle;
      if (list[middle].id < id) low = middle + 1;
      else high = middle;
    }
    return nullptr;
  }

  INLINE void mark(u32 slot, u32 id, bool on) const {
    u32* word = marks_of(slot) + id / 32;
    if (on) atomicOr(word, 1u << id % 32);
    else atomicAnd(word, ~(1u << id % 32));
  }

  // Moves the counts from one window to another. `threads` is 1 or the whole block.
  INLINE void move_window(u32 slot, Range from, Range to, u32 thread, u32 threads) const {
    auto outside = [&](Range these, Range those, auto visit) {
      auto over = [&](u32 start, u32 end) {
        ROLLED for (u32 at = start + thread; at < end; at += threads)
          if (u32 id = history_of(slot)[at]; id < vocabulary) visit(at, id);
      };
      over(these.start, min(these.end, those.start));
      over(max(these.start, those.end), these.end);
    };
    auto add = [&](u32 at, u32 id, u32 change) {
      atomicAdd(&counts_of(slot)[id].seen, change);
      if (at >= slots[slot].prompt_length) atomicAdd(&counts_of(slot)[id].generated, change);
    };
    outside(from, to, [&](u32 at, u32 id) { add(at, id, -1u); });
    outside(to, from, [&](u32 at, u32 id) { add(at, id, 1), mark(slot, id, true); });
    if (threads > 1) __syncthreads();
    outside(from, to, [&](u32, u32 id) {
      const bool seen = __ldcg(&counts_of(slot)[id].seen);
      if (!seen && !find_bias(slot, slots[slot].biases, id)) mark(slot, id, false);
    });
  }
};

INLINE u32 saturating_add(u32 a, u32 b) { return a + min(b, ~a); }

// Moves a request past `token`, from one thread. `before` is the slot as it stands.
INLINE void advance(const Slots& all, u32 slot, const Slot& before, u32 token) {
  const u64 position = before.position;
  const u32 length = before.length, size = before.rules.window;
  if (length < all.max_history) {
    all.history_of(slot)[length] = token;
    all.move_window(slot, all.window(length, size), all.window(length + 1, size), 0, 1);
  }
  all.slots[slot].position = position + 1;
  all.slots[slot].length = saturating_add(length, 1);
}
