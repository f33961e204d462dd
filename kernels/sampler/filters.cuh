// What the filters keep of the current row, exactly. It is always a run of ranks: from the row's
// ceiling down to a cut. Rust twin: memra_sampler::cpu::filters.
#pragma once
#include "select.cuh"
#include "survey.cuh"

// Sums over some tokens that do not depend on their order, and the tokens' first and last keys.
struct Census {
  u64 count, sum, moment;
  Key first, last;

  static INLINE Census none() { return {0, 0, 0, 0, ~Key(0)}; }

  INLINE Census operator+(const Census& other) const {
    return {count + other.count, sum + other.sum, moment + other.moment, max(first, other.first),
            min(last, other.last)};
  }
};

// Adds up `of_token(logit, key)` over the tokens down to `floor`.
template <class OfToken>
INLINE Census take_census(const Row& row, Key floor, OfToken of_token) {
  Census mine = Census::none();
  each_token(row, floor, [&](float logit, Key key) { mine = mine + of_token(logit, key); });
  return row.team.join(mine, Census::none(), [](Census a, Census b) { return a + b; });
}

// The masses of the tokens down to `floor`, and those masses times their depths. Only tokens with
// at least `least_mass` count.
CALLED Census weigh(Key floor, u64 least_mass = 0) {
  const Row row = current;
  return take_census(row, floor, [&](float logit, Key key) {
    const u64 mass = row.scale.mass(logit), moment = mass * row.scale.fixed_depth(logit) >> 18;
    return mass >= least_mass ? Census{1, mass, moment, key, key} : Census::none();
  });
}

// The lowest key that top-n-sigma keeps.
CALLED Key cut_by_sigma(float sigmas) {
  const Row& row = current;
  const double top = row.scale.top, range = __dsub_rn(top, logit_of(weigh(LOWEST_KEY).last));
  if (range == 0.0) return LOWEST_KEY;
  const double per_logit = __ddiv_rn(0x1p20 - 1.0, range);
  auto steps = [&](float logit) { return rint(__dmul_rn(__dsub_rn(top, logit), per_logit)); };
  const Census census = take_census(row, LOWEST_KEY, [&](float logit, Key key) {
    const u64 gap = u32(steps(logit));
    return Census{1, gap, gap * gap, key, key};
  });
  const double count = census.count, mean = __ddiv_rn(__ull2double_rn(census.sum), count);
  const double mean_square = __ddiv_rn(__ull2double_rn(census.moment), count);
  const double variance = fmax(__dsub_rn(mean_square, __dmul_rn(mean, mean)), 0.0);
  const double limit = __dmul_rn(sigmas, __dsqrt_rn(variance));
  return lowest_key(row.scale.top, [&](float logit) { return steps(logit) <= limit; });
}

// A run of ranks.
struct Band {
  Key low, high;
};

// The tokens down to `floor` that typical sampling keeps. The radius is found a byte at a time.
CALLED Band typical_band(Key floor, u64 share) {
  const Row& row = current;
  const Census all = weigh(floor);
  const double mean = __ddiv_rn(__ull2double_rn(all.moment), __ull2double_rn(all.sum));
  const u32 centre = __double2uint_rz(__dmul_rn(mean, FIXED_ONE));
  u64 goal = __umul64hi(all.sum, share), nearer = 0;
  u32 radius = 0;
  ROLLED for (int shift = 16; shift >= 0; shift -= 8) {
    histogram::Run run = histogram::open();
    each_token(row, floor, [&](float logit, Key) {
      const u32 distance = u32(abs(int(row.scale.fixed_depth(logit) - centre))) >> shift;
      if (distance >> 8 == radius) run.add(distance % BINS, {1, row.scale.mass(logit)});
    });
    histogram::close(row.team, run);
    radius = radius << 8 | histogram::Walk().passing(By::Share, goal, nearer);
  }
  auto down_to = [&](u32 depth) {
    return lowest_key(row.scale.top, [&](float x) { return row.scale.fixed_depth(x) <= depth; });
  };
  return {max(floor, down_to(centre + radius)),
          centre > radius ? down_to(centre - radius - 1) - 1 : row.ceiling};
}

// Drops the tokens above `first`, whose logit becomes the top.
INLINE void start_at(Key first) {
  Row row = current;
  row.ceiling = first, row.scale.top = logit_of(first);
  make_current(row);
}

// A depth that top-p's cut is above, unless the mass under it is spread over more than a sixteenth
// of the row. It needs the chunks' sums.
INLINE float likely_depth(const Row& row, u64 top_p) {
  const float dropped = __ull2float_rn(total_mass(row)) * 0x1p-39f * (~top_p * 0x1p-64f);
  return fminf(fmaxf(__log2f(row.logits.vocabulary / 16.0f / dropped), 4.0f), DEEP);
}

// Applies each filter in turn. `features` has XTC only if this draw uses it. The cut's mass is 0 if
// no step had to find it.
INLINE Cut find_cut(const Rules& rules, u32 features) {
  const Row& row = current;
  Cut cut{features & SIGMA ? cut_by_sigma(rules.sigmas) : LOWEST_KEY, 0};
  if (rules.top_k > MAX_RANKED) {
    cut = select(cut.key, By::Count, rules.top_k - 1);
  } else if (rules.top_k) {
    u32 count = rank_first(rules.top_k, cut.key);
    // With nothing between them and top-k, top-p and min-p can work on the ranked list.
    if (row.team.leads() && warp() == 0) {
      if (!(features & TYPICAL)) count = shortlist::filter(row.scale, rules, count);
      cut = shortlist::cut_at(count - 1);
    }
    cut = row.team.broadcast(cut);
  }
  if (features & TYPICAL) {
    const Band band = typical_band(cut.key, rules.typical);
    Row trimmed = current;
    trimmed.ceiling = band.high, cut = {band.low, 0};
    make_current(trimmed);
    start_at(weigh(cut.key).first);
  }
  if (features & TYPICAL || rules.top_k == 0 || rules.top_k > MAX_RANKED) {
    if (rules.top_p != NO_TOP_P) {
      const bool whole = rules.top_k == 0 && !(features & (SIGMA | TYPICAL));
      cut = select(cut.key, By::Share, rules.top_p,
                   whole ? likely_depth(row, rules.top_p) : DEEP);
    }
    if (rules.max_depth != INFINITY) {
      const Key shallow = lowest_key(
          row.scale.top, [&](float logit) { return row.scale.depth(logit) <= rules.max_depth; });
      if (shallow > cut.key) cut = {shallow, 0};
    }
  }
  if (features & XTC) {
    const u64 total = cut.mass ? cut.mass : weigh(cut.key).sum;
    const Census likely = weigh(cut.key, __umul64hi(total, rules.xtc_threshold) + 1);
    if (likely.count > 1) start_at(likely.last), cut.mass = 0;
  }
  return cut;
}
