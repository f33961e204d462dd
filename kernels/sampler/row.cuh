// Reading a row of logits, with its mask, bias and penalties applied on the way. Rust twins:
// memra_sampler::device::abi for the layouts, and memra_sampler::edit.
#pragma once
#include <cuda_fp16.h>

#include "slots.cuh"
#include "team.cuh"

enum class Format : u32 { F32, F16, Bf16 };
enum class Fault : u32 { None, NotFinite, NothingAllowed, EmptySlot, HistoryFull };

struct alignas(16) Choice {
  u32 token;
  Fault fault;
  float logit;
  u32 accepted;
};

// What turns a logit into a log-probability. A total of 0 means that the row has none.
struct alignas(16) Normaliser {
  Scale scale;
  u64 total;
};

struct Outcome {
  Choice choice;
  Normaliser normaliser;
};

struct alignas(16) Shape {
  u32 requests, rows_per_request, top_n, reported;
};

// The last batch, which a graph can replay without the host knowing, and the rows drawn so far.
struct Ledger {
  Shape shape;
  u64 draws, padding;
};

// A chunk's greatest logit, and the sum of its weights relative to that.
struct alignas(8) Summary {
  float top, sum;
};

struct Batch {
  Slots all;
  const char* logits;
  u64 row_bytes;
  const u32* masks;
  u64 mask_stride;
  const u32* drafts;
  u32* tokens;
  u32* accepted;
  Outcome* outcomes;
  Key* leaders;
  float* distributions;
  u64 distribution_stride;
  Summary* spill;  // the blocks' tables, when they do not fit in shared memory
  Ledger* ledger;
  Format format;
  u32 aligned;  // every row starts on a multiple of four logits
  u32 requests, rows_per_request;
  u32 reported, top_n, raw, advance;
  u32 table_size;  // the chunks of a row, rounded up to a multiple of 32
  u32 padding;
};

// A lane's 16 tokens of a chunk: four runs of four, STEP apart.
template <u32 STEP>
struct Tile {
  float x[16];
  u32 first;

  INLINE u32 id(u32 i) const { return first + i / 4 * STEP + i % 4; }

  // A bit for each logit that passes a test.
  template <class Test>
  INLINE u32 those(Test passes) const {
    u32 bits = 0;
    UNROLL for (u32 i = 0; i < 16; i++) bits |= u32(passes(x[i])) << i;
    return bits;
  }

  // `x[i]` for an `i` that is not a constant. Indexing would move the tile out of registers.
  template <u32 FIRST = 0, u32 COUNT = 16>
  INLINE float at(u32 i) const {
    if constexpr (COUNT == 1) {
      return x[FIRST];
    } else {
      const float low = at<FIRST, COUNT / 2>(i), high = at<FIRST + COUNT / 2, COUNT / 2>(i);
      float chosen;
      asm("slct.f32.s32 %0, %1, %2, %3;"
          : "=f"(chosen)
          : "f"(low), "f"(high), "r"(-int(i & COUNT / 2)));
      return chosen;
    }
  }

  // The tile's 16 bits of a chunk's bitmap, whose words the lanes hold from lane `from` on.
  INLINE u32 bits(u32 word, u32 from) const {
    u32 bits = 0;
    UNROLL for (u32 i = 0; i < 16; i += 4)
      bits |= (__shfl_sync(ALL_LANES, word, from + id(i) % CHUNK / 32) >> id(i) % 32 & 15) << i;
    return bits;
  }
};
using Coalesced = Tile<128>;
using Consecutive = Tile<4>;

INLINE float widen(u32 bits, Format format) {
  return format == Format::Bf16 ? __uint_as_float(bits << 16)
                                : __half2float(__ushort_as_half(bits));
}

INLINE float read_logit(const char* logits, Format format, u32 id) {
  if (format == Format::F32) return reinterpret_cast<const float*>(logits)[id];
  return widen(reinterpret_cast<const unsigned short*>(logits)[id], format);
}

// A tile as it is stored, so that its loads can be in flight while other work goes on. A 16-bit
// format has its pairs in the first two words of each run.
struct Stored {
  u32 words[16];
  u32 flags;  // the chunk's mask in lanes 0 to 15, and its marks in the rest
};

template <u32 STEP>
INLINE u32 first_token(u32 chunk) { return chunk * CHUNK + lane() * (STEP == 4 ? 16 : 4); }

// Tokens past the vocabulary read as -inf.
template <u32 STEP>
INLINE Stored fetch_logits(const Batch& batch, const char* logits, Format format, u32 chunk) {
  Stored stored{};
  u32* words = stored.words;
  const u32 first = first_token<STEP>(chunk);
  const int left = batch.all.vocabulary - first;
  const bool whole = batch.aligned && (chunk + 1) * CHUNK <= batch.all.vocabulary;
  if (format == Format::F32) {
    const u32* from = reinterpret_cast<const u32*>(logits) + first;
    if (__builtin_expect(whole, true)) {
      UNROLL for (u32 i = 0; i < 16; i += 4) {
        uint4 run = *reinterpret_cast<const uint4*>(from + i / 4 * STEP);
        words[i] = run.x, words[i + 1] = run.y, words[i + 2] = run.z, words[i + 3] = run.w;
      }
    } else {
      UNROLL for (int i = 0; i < 16; i++) {
        const int at = i / 4 * STEP + i % 4;
        words[i] = at < left ? from[at] : 0xFF800000;
      }
    }
    return stored;
  }
  const unsigned short* from = reinterpret_cast<const unsigned short*>(logits) + first;
  if (whole) {
    UNROLL for (u32 i = 0; i < 16; i += 4) {
      uint2 run = *reinterpret_cast<const uint2*>(from + i / 4 * STEP);
      words[i] = run.x, words[i + 1] = run.y;
    }
  } else {
    const u32 minus_infinity = format == Format::Bf16 ? 0xFF80 : 0xFC00;
    auto read = [&](int at) -> u32 { return at < left ? from[at] : minus_infinity; };
    UNROLL for (int i = 0; i < 16; i += 2) {
      const int at = i / 4 * STEP + i % 4;
      words[i - i % 4 / 2] = read(at) | read(at + 1) << 16;
    }
  }
  return stored;
}

template <u32 STEP>
INLINE Tile<STEP> decode(const Stored& stored, Format format, u32 chunk) {
  Tile<STEP> tile;
  tile.first = first_token<STEP>(chunk);
  auto half = [&](u32 i) { return stored.words[i / 4 * 4 + i % 4 / 2] >> i % 2 * 16; };
  if (format == Format::F32) {
    UNROLL for (u32 i = 0; i < 16; i++) tile.x[i] = __uint_as_float(stored.words[i]);
  } else if (format == Format::Bf16) {
    UNROLL for (u32 i = 0; i < 16; i++) tile.x[i] = widen(half(i), Format::Bf16);
  } else {
    UNROLL for (u32 i = 0; i < 16; i++) tile.x[i] = widen(half(i), Format::F16);
  }
  return tile;
}

// The drafts that come before a row of a verification.
INLINE const u32* drafts_of(const Batch& batch, u32 place) {
  return batch.drafts + place * (batch.rows_per_request - 1);
}

// The slot of this team's row, as the kernel found it.
static __shared__ Slot request;

// One token's logit after bias and penalties, as if `step` drafts had joined the history.
INLINE float edit(const Batch& batch, u32 slot, u32 step, u32 id, float logit) {
  const Slots& all = batch.all;
  const Rules& rules = request.rules;
  Count count = rules.penalised ? all.counts_of(slot)[id] : Count{};
  if (const Bias* bias = all.find_bias(slot, request.biases, id))
    logit = bias->value == -INFINITY ? -INFINITY : __fadd_rn(logit, bias->value);
  if (!rules.penalised || !isfinite(logit)) return logit;

  if (step) {
    const u32 length = request.length, end = length + step, start = end - min(end, rules.window);
    const u32* drafts = drafts_of(batch, team::index() / batch.rows_per_request);
    ROLLED for (u32 at = length - min(length, rules.window); at < min(start, length); at++)
      if (all.history_of(slot)[at] == id)
        count.seen--, count.generated -= at >= request.prompt_length;
    ROLLED for (u32 at = max(start, length); at < end; at++)
      if (drafts[at - length] == id) count.seen++, count.generated++;
  }
  if (count.seen)
    logit = logit > 0 ? __fdiv_rn(logit, rules.repetition) : __fmul_rn(logit, rules.repetition);
  if (count.generated && isfinite(logit)) {
    logit = __fsub_rn(logit, __fmul_rn(rules.frequency, __uint2float_rn(count.generated)));
    logit = __fsub_rn(logit, rules.presence);
  }
  return logit;
}

// The row that this team samples.
struct Row {
  const Batch* batch;
  const char* logits;
  Summary* table;  // this block's copy of every chunk's summary
  u32 slot;
  u32 step;  // how many drafts come before it
  Format format;
  bool masked, edited, spilled;
  Scale scale;

  INLINE u32 chunks() const { return (batch->all.vocabulary + CHUNK - 1) / CHUNK; }

  template <u32 STEP>
  INLINE Tile<STEP> process(const Stored& stored, u32 chunk) const {
    Tile<STEP> tile = decode<STEP>(stored, format, chunk);
    if (!masked && !edited) return tile;
    const u32 vocabulary = batch->all.vocabulary;
    u32 allowed = 0xFFFF;
    if (masked) allowed = tile.bits(stored.flags, 0);
    if (edited) {
      u32 marked = tile.bits(stored.flags, 16);
      ROLLED for (u32 d = 0; d < step; d++) {
        u32 draft = drafts_of(*batch, team::index() / batch->rows_per_request)[d];
        u32 offset = draft - tile.first;
        if (draft < vocabulary && offset < 4 * STEP && offset % STEP < 4)
          marked |= 1u << (offset / STEP * 4 + offset % STEP);
      }
      for (marked &= allowed; marked; marked &= marked - 1) {
        u32 at = __ffs(marked) - 1;
        float logit = edit(*batch, slot, step, tile.id(at), tile.at(at));
        UNROLL for (u32 i = 0; i < 16; i++) tile.x[i] = i == at ? logit : tile.x[i];
      }
    }
    if (masked) {
      UNROLL for (u32 i = 0; i < 16; i++) tile.x[i] = allowed >> i & 1 ? tile.x[i] : -INFINITY;
    }
    return tile;
  }

  INLINE u32 fetch_flags(u32 chunk) const {
    const u32 word = chunk * (CHUNK / 32) + lane() % 16;
    if (!(lane() < 16 ? masked : edited) || word * 32 >= batch->all.vocabulary) return 0;
    const u32* mask = batch->masks + team::index() * batch->mask_stride;
    return (lane() < 16 ? mask : batch->all.marks_of(slot))[word];
  }

  template <u32 STEP>
  INLINE Stored fetch(u32 chunk) const {
    Stored stored = fetch_logits<STEP>(*batch, logits, format, chunk);
    stored.flags = fetch_flags(chunk);
    return stored;
  }

  template <u32 STEP>
  INLINE Tile<STEP> load(u32 chunk) const {
    return process<STEP>(fetch<STEP>(chunk), chunk);
  }

  // Shows the team's warps every chunk that reaches `floor`. The last chunks come first, because
  // they are the likeliest to be in cache still.
  template <class Visit>
  INLINE void sweep(float floor, Visit visit) const {
    const u32 stride = team::warps();
    ROLLED for (u32 base = team::warp(); base < chunks(); base += 32 * stride) {
      u32 mine = base + lane() * stride;
      u32 wanted = __ballot_sync(ALL_LANES, mine < chunks() && table[mine].top >= floor);
      constexpr u32 NONE = ~0u;
      Stored ahead{};
      ROLLED for (u32 next = NONE; wanted || next != NONE;) {
        const Stored stored = ahead;
        const u32 chunk = next, last = 31 - __clz(wanted);
        next = wanted ? base + last * stride : NONE;
        if (wanted) wanted ^= 1u << last, ahead = fetch<128>(next);
        if (chunk != NONE) visit(process<128>(stored, chunk));
      }
    }
  }
};
