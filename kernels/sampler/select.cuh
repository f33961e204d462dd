// Exact cuts through a whole row, by histograms of ever narrower ranges of keys: at most eight
// passes and a gather, whatever the row holds. Rust twin: memra_sampler::cpu::select.
#pragma once
#include "shortlist.cuh"

constexpr u32 BINS = 256;
// The first level's last bin takes everything from this depth on: most of a peaked row.
constexpr float DEEP = 16.0f;

struct Tally {
  u32 count;
  u64 mass;
};

// The tokens whose keys are in [low, high], in bins that follow their rank.
struct Binning {
  Key low, high;
  bool by_depth;  // keys crowd into a few exponents, so the first level spreads by depth instead

  static INLINE u32 depth_bin(float depth) { return u32(fminf(depth * (BINS / DEEP), BINS - 1)); }
  INLINE u32 shift() const { return max(56 - __clzll(high - low), 0); }

  INLINE u32 bin(Scale scale, float logit, Key key) const {
    return by_depth ? depth_bin(scale.depth(logit)) : u32((high - key) >> shift());
  }

  INLINE Binning narrow(Scale scale, u32 bin) const {
    if (!by_depth) {
      Key top = high - (Key(bin) << shift());
      return {top - min(top - low, (Key(1) << shift()) - 1), top, false};
    }
    auto end_of = [&](u32 last) {
      return scale.lowest_key([&](float depth) { return depth_bin(depth) <= last; });
    };
    return {max(low, end_of(bin)), bin ? end_of(bin - 1) - 1 : high, false};
  }
};

// Fills `bins`, in every member, with the team's histogram.
INLINE void histogram(const Row& row, Binning binning, Tally* bins) {
  // Shared memory adds 32 bits at a time, so masses carry by hand.
  __shared__ u32 counts[BINS], lows[BINS], highs[BINS];
  for (u32 b = threadIdx.x; b < BINS; b += blockDim.x) counts[b] = lows[b] = highs[b] = 0;
  __syncthreads();

  // A run of tokens in one bin is added at once, or equal logits would queue on one address.
  u32 current = 0;
  Tally run{}, deep{};
  auto flush = [&] {
    if (run.count == 0) return;
    atomicAdd(&counts[current], run.count);
    u32 low = u32(run.mass), high = u32(run.mass >> 32) + (atomicAdd(&lows[current], low) > ~low);
    if (high) atomicAdd(&highs[current], high);
    run = {};
  };
  const float floor = logit_of(binning.low), ceiling = logit_of(binning.high);
  row.sweep(floor, [&](const Coalesced& tile) {
    auto is_deep = [&](float logit) {
      return binning.by_depth && logit > floor && row.scale.depth(logit) >= DEEP;
    };
    if (binning.by_depth) {
      UNROLL for (u32 i = 0; i < 16; i++) {
        const u64 mass = row.scale.mass(tile.x[i]);
        deep.count += is_deep(tile.x[i]), deep.mass += is_deep(tile.x[i]) ? mass : 0;
      }
    }
    auto is_near = [&](float logit) {
      return logit >= floor && logit <= ceiling && !is_deep(logit);
    };
    for (u32 near = tile.those(is_near); near; near &= near - 1) {
      const u32 at = __ffs(near) - 1;
      const float logit = tile.at(at);
      const Key key = key_of(logit, tile.id(at));
      if (key < binning.low || key > binning.high) continue;
      const u32 bin = binning.bin(row.scale, logit, key);
      if (bin != current) flush(), current = bin;
      run.count++, run.mass += row.scale.mass(logit);
    }
  });
  flush();
  current = BINS - 1, run = deep;
  flush();

  team::sync();
  for (u32 b = threadIdx.x; b < BINS; b += blockDim.x) {
    Tally sum{};
#pragma unroll 4
    for (u32 member = 0; member < team::size(); member++) {
      sum.count += *team::of(member, &counts[b]);
      sum.mass += u64(*team::of(member, &highs[b])) << 32 | *team::of(member, &lows[b]);
    }
    bins[b] = sum;
  }
  team::sync();
}

enum class By { Count, Share };

// Walks the tokens at or above `floor` in rank order, and stops at the first that takes the
// count past `goal`, or the mass past `goal` / 2^64 of theirs. If there is none, the cut is the
// floor. The whole team calls it and gets the answer.
static __device__ __noinline__ Cut select(Row row, Key floor, By by, u64 goal) {
  __shared__ Tally bins[BINS];
  auto measure = [&](Tally tally) { return by == By::Count ? tally.count : tally.mass; };
  Binning binning{floor, key_of(row.scale.top, 0), true};
  u64 mass_above = 0;
  for (u32 left = ~0u; left > MAX_RANKED;) {
    histogram(row, binning, bins);
    constexpr u32 EACH = BINS / 32;
    Tally mine{};
    for (u32 i = 0; i < EACH; i++)
      mine.count += bins[lane() * EACH + i].count, mine.mass += bins[lane() * EACH + i].mass;
    Tally before{u32(warp_scan(mine.count)), warp_scan(mine.mass)};
    if (binning.by_depth) {
      Tally total{__shfl_sync(ALL_LANES, before.count, 31),
                  __shfl_sync(ALL_LANES, before.mass, 31)};
      if (by == By::Share) goal = __umul64hi(total.mass, goal);
      if (goal >= measure(total)) return {floor, total.mass};
    }
    const u32 owner = first_lane(measure(before) > goal);
    goal -= __shfl_sync(ALL_LANES, measure(before) - measure(mine), owner);
    mass_above += __shfl_sync(ALL_LANES, before.mass - mine.mass, owner);
    u32 bin = owner * EACH;
    for (; measure(bins[bin]) <= goal; bin++)
      goal -= measure(bins[bin]), mass_above += bins[bin].mass;
    left = bins[bin].count;
    binning = binning.narrow(row.scale, bin);
  }

  shortlist::clear();
  const u32 count = shortlist::gather(row, binning.low, binning.high, false);
  Cut cut{};
  if (team::leads()) {
    shortlist::rank(row.scale, count, count);
    if (warp() == 0)
      cut = shortlist::cut_at(by == By::Count ? goal : shortlist::passing(count, goal));
    cut.mass += mass_above;
  }
  return team::broadcast(cut);
}

// Ranks the first k tokens in the leader however many tie, and returns how many there are.
INLINE u32 rank_first(const Row& row, u32 k) {
  if (u32 ranked = shortlist::try_rank_first(row, k)) return ranked;
  const Key last = select(row, LOWEST_KEY, By::Count, k - 1).key;
  shortlist::clear();
  const u32 count = shortlist::gather(row, last, key_of(row.scale.top, 0), false);
  if (team::leads()) shortlist::rank(row.scale, count, count);
  return count;
}

// What top-k, top-p and min-p keep, for any k. The mass is 0 if no step had to find it.
INLINE Cut find_cut(const Row& row, u32 top_k, u64 top_p, float max_depth) {
  Cut cut{LOWEST_KEY, 0};
  if (top_k) cut = select(row, cut.key, By::Count, top_k - 1);
  if (top_p != NO_TOP_P) cut = select(row, cut.key, By::Share, top_p);
  if (max_depth == INFINITY) return cut;
  Key shallow = row.scale.lowest_key([&](float depth) { return depth <= max_depth; });
  return shallow > cut.key ? Cut{shallow, 0} : cut;
}
