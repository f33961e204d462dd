// A warp's view of one chunk of a row: as it is stored, and as floats in registers.
#pragma once
#include <cuda_fp16.h>

#include "batch.cuh"
#include "team.cuh"

// A lane has 16 tokens of a chunk: four runs of four, STEP apart.
template <u32 STEP>
INLINE u32 first_token(u32 chunk) { return chunk * CHUNK + lane() * (STEP == 4 ? 16 : 4); }

template <u32 STEP>
INLINE u32 offset_of(u32 i) { return i / 4 * STEP + i % 4; }

// The bit that stands for a token among the lane's 16, or 0 if it is another lane's or chunk's.
template <u32 STEP>
INLINE u32 bit_of(u32 id, u32 chunk) {
  const u32 offset = id - first_token<STEP>(chunk);
  return offset < 4 * STEP && offset % STEP < 4 ? 1u << (offset / STEP * 4 + offset % STEP) : 0;
}

// The lane's 16 bits of a chunk's mask, whose words the first 16 lanes hold.
template <u32 STEP>
INLINE u32 own_bits(u32 word) {
  u32 bits = 0;
  UNROLL for (u32 i = 0; i < 16; i += 4) {
    const u32 at = first_token<STEP>(0) + offset_of<STEP>(i);
    bits |= (__shfl_sync(ALL_LANES, word, at / 32) >> at % 32 & 15) << i;
  }
  return bits;
}

template <u32 STEP>
struct Tile {
  float x[16];
  u32 first;

  INLINE u32 id(u32 i) const { return first + offset_of<STEP>(i); }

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
};
using Coalesced = Tile<128>;
using Consecutive = Tile<4>;

// The lane's 16 marks of a chunk, whose words the last 16 lanes hold.
template <u32 STEP>
INLINE u32 own_marks(u32 word) {
  auto of_lane = [&](u32 owner) {
    return __shfl_sync(ALL_LANES, word, 16 + owner / 2) >> owner % 2 * 16;
  };
  if constexpr (STEP == 128) return of_lane(lane()) & 0xFFFF;
  u32 bits = 0;
  UNROLL for (u32 i = 0; i < 4; i++)
    bits |= (of_lane(lane() % 8 * 4 + i) >> lane() / 8 * 4 & 15) << 4 * i;
  return bits;
}

// Loads that leave `into` alone unless they are wanted. As `if` statements they can end in a copy
// of the loaded register, which waits for the load, and for the next chunk's logits with it.
INLINE void load_if(bool wanted, u32& into, const u32* from) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.u32 %0, [%1]; }"
               : "+r"(into)
               : "l"(from), "r"(u32(wanted)));
}

INLINE void load_if(bool wanted, Count& into, const Count* from) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; @p ld.global.v2.u32 {%0, %1}, [%2]; }"
               : "+r"(into.seen), "+r"(into.generated)
               : "l"(from), "r"(u32(wanted)));
}

INLINE float widen(u32 bits, Format format) {
  return format == Format::Bf16 ? __uint_as_float(bits << 16)
                                : __half2float(__ushort_as_half(bits));
}

// A tile as it is stored, so that its loads can be in flight while other work goes on. A 16-bit
// format has its pairs in the first two words of each run.
struct Stored {
  u32 words[16];
  u32 allowed, marked;  // a bit for each of the 16 tokens
  Count counts[2];      // of the first marked tokens
};

// Where a row's logits are.
struct Logits {
  const char* start;
  u32 vocabulary;
  Format format;
  bool aligned;

  INLINE float read(u32 id) const {
    if (format == Format::F32) return reinterpret_cast<const float*>(start)[id];
    return widen(reinterpret_cast<const unsigned short*>(start)[id], format);
  }
};

// Tokens past the vocabulary read as -inf.
template <u32 STEP>
INLINE Stored fetch_logits(const Logits& row, u32 chunk) {
  const char* logits = global(row.start);
  const Format format = row.format;
  Stored stored{};
  u32* words = stored.words;
  const u32 first = first_token<STEP>(chunk);
  const int left = row.vocabulary - first;
  const bool whole = row.aligned && (chunk + 1) * CHUNK <= row.vocabulary;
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
