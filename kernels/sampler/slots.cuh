// The requests that a sampler keeps on the device. Rust twins: memra_sampler::device::abi for the
// layouts, and memra_sampler::device::twin::slots for the functions.
#pragma once
#include "arithmetic.cuh"

constexpr u64 NO_TOP_P = ~0ull;

// The bits of `Rules::features`. A request with none of them takes the shortest path.
constexpr u32 PENALTIES = 1, DRY = 2, SIGMA = 4, TYPICAL = 8, XTC = 16, REJECTION = 32;
constexpr u32 RAW_REPORT = 64, PROCESSED_REPORT = 128, REPORT = RAW_REPORT | PROCESSED_REPORT;

struct Dry {
  float multiplier, base;
  u32 allowed, window;
  u32 longest;  // no longer repeat costs more
};

// Every u64 but the seed is a share in units of 2^-64.
struct Rules {
  u64 seed;
  u64 top_p;
  float scale;
  u32 top_k;        // 0 keeps all; greedy is 1
  float max_depth;  // min-p; infinite when off
  u32 features;
  float repetition, frequency, presence;
  u32 window;
  u64 typical, xtc_chance, xtc_threshold;
  float sigmas;
  u32 min_tokens;
  Dry dry;
  u32 top_n;  // of the request's own report
};

// How many of a slot's sequences come up to the end of each kind: stop tokens, banned sequences
// and DRY's breakers, in that order.
struct Kinds {
  u32 stops, bans, breakers;
  u32 look_back;  // some banned sequence has more than one token
};

struct alignas(16) Slot {
  Rules rules;
  u64 position;
  u32 length;  // of the history, which may have outgrown what is stored
  u32 prompt_length;
  u32 biases;
  u32 loaded;
  Kinds kinds;
};

// A slot's sequences. A sequence's key is its last token, or its first if it is a breaker, and
// breakers are sorted by key and then by length.
struct Sequences {
  const u32* keys;  // followed by where each one's other tokens end, and then by those tokens
  u32 count;

  INLINE u32 start(u32 i) const { return i ? keys[count + i - 1] : 0; }
  INLINE u32 others(u32 i) const { return keys[count + i] - start(i); }
  INLINE const u32* other_tokens(u32 i) const { return keys + 2 * count + start(i); }
};

// How often a token is in the window, and how often outside the prompt.
struct alignas(8) Count {
  u32 seen, generated;
};

struct alignas(8) Bias {
  u32 id;
  float value;
};

INLINE const Bias* find_bias(const Bias* list, u32 count, u32 id) {
  for (u32 low = 0, high = count; low < high;) {
    u32 middle = (low + high) / 2;
    if (list[middle].id == id) return list + middle;
    if (list[middle].id < id) low = middle + 1;
    else high = middle;
  }
  return nullptr;
}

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
  Bias* staged;  // a slot's next biases, until they have all arrived
  u32* sequences;
  u32 vocabulary, max_history, max_biases, sequence_words;

  INLINE u32* history_of(u32 slot) const { return histories + u64(slot) * max_history; }
  INLINE Count* counts_of(u32 slot) const { return counts + u64(slot) * vocabulary; }
  INLINE u32* marks_of(u32 slot) const {
    return marks + u64(slot) * ((vocabulary + CHUNK - 1) / CHUNK * (CHUNK / 32));
  }
  INLINE Bias* biases_of(u32 slot) const { return biases + u64(slot) * max_biases; }
  INLINE u32* sequences_of(u32 slot) const { return sequences + u64(slot) * sequence_words; }

  // The part of the stored history that the counts cover.
  INLINE Range window(u32 length, u32 size) const {
    u32 end = min(length, max_history);
    return {end - min(end, size), end};
  }

  // Within a chunk, the marks are in the order that a warp reads the logits in: 16 for each lane.
  INLINE void mark(u32 slot, u32 id, bool on) const {
    const u32 at = id / CHUNK * CHUNK + id % 128 / 4 * 16 + id % CHUNK / 128 * 4 + id % 4;
    u32* word = marks_of(slot) + at / 32;
    if (on) atomicOr(word, 1u << at % 32);
    else atomicAnd(word, ~(1u << at % 32));
  }

  // Counts a token of the history in (1) or out (-1).
  INLINE void count(u32 slot, u32 id, bool generated, u32 change) const {
    atomicAdd(&counts_of(slot)[id].seen, change);
    if (generated) atomicAdd(&counts_of(slot)[id].generated, change);
    if (change == 1) mark(slot, id, true);
  }

  INLINE void unmark_if_unused(u32 slot, u32 bias_count, u32 id) const {
    const bool seen = max_history && __ldcg(&counts_of(slot)[id].seen);
    if (!seen && !find_bias(biases_of(slot), bias_count, id)) mark(slot, id, false);
  }

  // Moves the counts from one window to another, with the whole block.
  INLINE void move_window(u32 slot, Range from, Range to) const {
    auto outside = [&](Range these, Range those, auto visit) {
      auto over = [&](u32 start, u32 end) {
        ROLLED for (u32 at = start + threadIdx.x; at < end; at += blockDim.x)
          if (u32 id = history_of(slot)[at]; id < vocabulary) visit(at, id);
      };
      over(these.start, min(these.end, those.start));
      over(max(these.start, those.end), these.end);
    };
    const u32 prompt_length = slots[slot].prompt_length;
    outside(from, to, [&](u32 at, u32 id) { count(slot, id, at >= prompt_length, -1u); });
    outside(to, from, [&](u32 at, u32 id) { count(slot, id, at >= prompt_length, 1); });
    __syncthreads();
    outside(from, to, [&](u32, u32 id) { unmark_if_unused(slot, slots[slot].biases, id); });
  }
};

INLINE u32 saturating_add(u32 a, u32 b) { return a + min(b, ~a); }

// Moves a request past a token that it drew, from one thread. `before` is the slot as it stands.
// Until the window is full this reads no global memory, so the kernel ends without waiting.
INLINE void advance(const Slots& all, u32 slot, const Slot& before, u32 token) {
  const u64 position = before.position;
  const u32 length = before.length, size = before.rules.window;
  if (length < all.max_history) {
    all.history_of(slot)[length] = token;
    if (size > 0) all.count(slot, token, true, 1);
    const u32 leaving = size > 0 && length >= size ? all.history_of(slot)[length - size] : ~0u;
    if (leaving < all.vocabulary) {
      all.count(slot, leaving, length - size >= before.prompt_length, -1u);
      all.unmark_if_unused(slot, before.biases, leaving);
    }
  }
  all.slots[slot].position = position + 1;
  all.slots[slot].length = saturating_add(length, 1);
}
