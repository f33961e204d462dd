// The arithmetic that docs/sampler.md specifies. Rust twin: memra_sampler::arithmetic.
#pragma once
#include <cfloat>
#include <cmath>

using u32 = unsigned int;
using u64 = unsigned long long;

#define INLINE __device__ __forceinline__
#define CALLED static __device__ __noinline__
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")

// Tells the compiler what it cannot see of a pointer that has passed through memory or a call.
template <class T>
INLINE T* global(T* pointer) {
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

constexpr u32 CHUNK = 512;
constexpr u32 PROPOSALS = 32;
constexpr u32 LAST_ID = (1u << 24) - 1;
constexpr float MASS_OF_ONE = 0x1p39f;
constexpr float LOG2_E = 1.44269502f;
constexpr float FIXED_ONE = 0x1p18f, MAX_FIXED_DEPTH = 0x1p24f - 1.0f;

// What each random word after the proposals' is for.
constexpr u32 PICK_WORD = 2 * PROPOSALS, XTC_WORD = PICK_WORD + 1;
constexpr u32 RESIDUAL_WORDS = XTC_WORD + 1, ACCEPTANCE_WORDS = RESIDUAL_WORDS + 2;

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

  // A logit under which every depth is at least `depth`, which is at most 64.
  INLINE float logit_beyond(float depth) const {
    return __fsub_rd(top, __fdiv_ru(depth, per_logit));
  }

  // The depth as a whole number of 2^-18ths, for sums that must not depend on their order.
  INLINE u32 fixed_depth(float logit) const {
    return __float2uint_rz(fminf(depth(logit) * FIXED_ONE, MAX_FIXED_DEPTH));
  }
};

// The natural logarithm of a positive, normal value, by a series, because platforms' differ.
INLINE double ln(double value) {
  const u64 bits = __double_as_longlong(value);
  const double fraction = __longlong_as_double(bits << 12 >> 12 | 1023ull << 52);
  const double s = __ddiv_rn(__dsub_rn(fraction, 1.0), __dadd_rn(fraction, 1.0));
  double series = 0.0;
  UNROLL for (int odd = 35; odd > 0; odd -= 2)
    series = __dadd_rn(__dmul_rn(series, __dmul_rn(s, s)), 2.0 / odd);
  return __dadd_rn(__dmul_rn(int(bits >> 52) - 1023, M_LN2), __dmul_rn(s, series));
}

// What turns a logit into a probability. A total of 0 means that the row has none.
struct alignas(16) Normaliser {
  Scale scale;
  u64 total;

  INLINE float logprob(float logit) const {
    if (total == 0) return NAN;
    const double depth = __dmul_rn(__dsub_rn(scale.top, logit), scale.per_logit);
    const double of_total = ln(__dmul_rn(__ull2double_rn(total), 1.0 / MASS_OF_ONE));
    return __double2float_rn(__dsub_rn(__dsub_rn(0.0, __dmul_rn(depth, M_LN2)), of_total));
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

  INLINE explicit Random(u64 state) : state(state) {}
  INLINE Random(u64 seed, u64 position) : state(mix(mix(seed + GAMMA) + position * GAMMA)) {}
  INLINE u64 word(u32 index) const { return mix(state + (index + 1) * GAMMA); }
};
