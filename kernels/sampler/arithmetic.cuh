// The arithmetic that docs/sampler.md specifies. Rust twin: memra_sampler::arithmetic.
#pragma once
#include <cfloat>
#include <cmath>

using u32 = unsigned int;
using u64 = unsigned long long;

#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")

constexpr u32 CHUNK = 512;
constexpr u32 PROPOSALS = 32;
constexpr u32 LAST_ID = (1u << 24) - 1;
constexpr float MASS_OF_ONE = 0x1p39f;
constexpr float LOG2_E = 1.44269502f;

// An integer that orders as the logit does, with the two zeros equal and NaN on top.
INLINE u32 ordinal(float logit) {
  u32 bits = __float_as_uint(__fadd_rn(logit, 0.0f));
  return bits ^ (bits >> 31 ? ~0u : 1u << 31);
}

INLINE float from_ordinal(u32 ordinal) {
  return __uint_as_float(ordinal ^ (ordinal >> 31 ? 1u << 31 : ~0u));
}

// A token's rank as one integer: the greater key ranks first.
using Key = u64;
constexpr u32 LOWEST_ORDINAL = 0x00800000;  // of -FLT_MAX
constexpr Key LOWEST_KEY = Key(LOWEST_ORDINAL) << 24;

INLINE Key key_of(float logit, u32 id) { return Key(ordinal(logit)) << 24 | (LAST_ID - id); }
INLINE float logit_of(Key key) { return from_ordinal(key >> 24); }
INLINE u32 id_of(Key key) { return LAST_ID - (key & LAST_ID); }

// Turns logits into weights relative to `top`.
struct Scale {
  float top;
  float per_logit;

  // How many times the weight halves between the top and this logit.
  INLINE float depth(float logit) const {
    return __fmul_rn(__fsub_rn(top, logit), per_logit);
  }

  // Returns `sum + weight(logit)`. The multiplier clamps the depth for free, and the exponent is
  // biased so that a depth of 64 gives the bits of zero. Every rescaling is by a power of two.
  INLINE float add_weight(float sum, float logit) const {
    constexpr float ROUNDER = 0x1.8p23f + 64.0f, BIAS = 0x1p63f;
    float part;
    asm("mul.rn.sat.f32 %0, %1, %2;"
        : "=f"(part)
        : "f"(__fsub_rn(top, logit)), "f"(__fmul_rn(per_logit, 0x1p-6f)));
    float rounded = __fmaf_rn(part, -64.0f, ROUNDER);
    float fraction = __fmaf_rn(part, -64.0f, __fsub_rn(ROUNDER, rounded));
    float power = __fmaf_rn(0.00132647576f * BIAS, fraction, 0.00967152324f * BIAS);
    power = __fmaf_rn(power, fraction, 0.0555073395f * BIAS);
    power = __fmaf_rn(power, fraction, 0.240222424f * BIAS);
    power = __fmaf_rn(power, fraction, 0.693147004f * BIAS);
    power = __fmaf_rn(power, fraction, BIAS);
    return __fmaf_rn(power, __uint_as_float(__float_as_uint(rounded) << 23), sum);
  }

  INLINE float weight(float logit) const { return add_weight(0.0f, logit); }

  INLINE u64 mass(float logit) const { return __float2ull_rz(weight(logit) * MASS_OF_ONE); }

  INLINE u64 chunk_mass(float chunk_top, float sum) const {
    float peak = weight(chunk_top) * MASS_OF_ONE;
    return peak < 1.0f ? 0 : __float2ull_rz(__fmul_rn(peak, sum));
  }

  // The hardware's exponential. Only for estimates that carry a margin.
  INLINE float rough_weight(float logit) const {
    float weight;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(weight) : "f"(-depth(logit)));
    return weight;
  }

  // The lowest key whose depth passes `shallow`, a test that the top passes.
  template <class Test>
  INLINE Key lowest_key(Test shallow) const {
    u32 low = LOWEST_ORDINAL, high = ordinal(top);
    while (low < high) {
      u32 middle = low + (high - low) / 2;
      if (shallow(depth(from_ordinal(middle)))) high = middle;
      else low = middle + 1;
    }
    return Key(low) << 24;
  }
};

// The random words of one seed and position.
struct Random {
  static constexpr u64 GAMMA = 0x9E3779B97F4A7C15;
  u64 state;

  static INLINE u64 mix(u64 z) {
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9;
    z = (z ^ z >> 27) * 0x94D049BB133111EB;
    return z ^ z >> 31;
  }

  INLINE Random(u64 seed, u64 position) : state(mix(mix(seed + GAMMA) + position * GAMMA)) {}
  INLINE u64 word(u32 index) const { return mix(state + (index + 1) * GAMMA); }
};
