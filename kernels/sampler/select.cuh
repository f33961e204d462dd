// Exact cuts through a whole row, by histograms of ever narrower ranges of keys: at most nine
// passes and a gather, whatever the row holds. Rust twin: memra_sampler::cpu::select.
#pragma once
#include "shortlist.cuh"

constexpr u32 BINS = 256;
// By default, the first level's last bin takes everything from this depth on.
constexpr float DEEP = 16.0f;

enum class By { Count, Share };

struct Tally {
  u32 count;
  u64 mass;

  INLINE u64 measure(By by) const { return by == By::Count ? count : mass; }
};

// The tokens whose keys are in [low, high], in bins that follow their rank.
struct Binning {
  Key low, high;
  // Keys crowd into a few exponents, so the first level spreads by depth instead, with everything
  // from `deep` on in its last bin. It is 0 on the other levels.
  float deep;

  INLINE bool by_depth() const { return deep > 0.0f; }
  INLINE u32 shift() const { return max(56 - __clzll(high - low), 0); }

  INLINE float bins_per_depth() const { return __fdiv_rn(BINS, deep); }
  static INLINE u32 bin_at(float scaled_depth) { return u32(fminf(scaled_depth, BINS - 1)); }

  INLINE Binning narrow(Scale scale, u32 bin) const {
    if (!by_depth()) {
      Key top = high - (Key(bin) << shift());
      return {top - min(top - low, (Key(1) << shift()) - 1), top, 0.0f};
    }
    const float per_depth = bins_per_depth();
    auto end_of = [&](u32 last) {
      auto within = [&](float logit) { return bin_at(scale.depth(logit) * per_depth) <= last; };
      return lowest_key(scale.top, within);
    };
    return {max(low, end_of(bin)), bin ? end_of(bin - 1) - 1 : high, 0.0f};
  }
};

// Counts tokens into bins over a team. One is in use at a time.
namespace histogram {

// Shared memory adds 32 bits at a time, so masses carry by hand.
static __shared__ u32 counts[BINS], lows[BINS], highs[BINS];
// The team's sums.
static __shared__ Tally bins[BINS];

// A thread's run of tokens in one bin is added at once, or equal logits would queue on one address.
struct Run {
  u32 bin = 0;
  Tally tally{};

  INLINE void flush() {
    if (tally.count == 0) return;
    atomicAdd(&counts[bin], tally.count);
    const u32 low = u32(tally.mass);
    const u32 high = u32(tally.mass >> 32) + (atomicAdd(&lows[bin], low) > ~low);
    if (high) atomicAdd(&highs[bin], high);
    tally = {};
  }

  INLINE void add(u32 to, Tally more) {
    if (to != bin) flush(), bin = to;
    tally.count += more.count, tally.mass += more.mass;
  }
};

INLINE Run open() {
  for (u32 b = threadIdx.x; b < BINS; b += blockDim.x) counts[b] = lows[b] = highs[b] = 0;
  __syncthreads();
  return {};
}

// Fills `bins` in every member.
INLINE void close(Team team, Run run) {
  run.flush();
  team.sync();
  for (u32 b = threadIdx.x; b < BINS; b += blockDim.x) {
    Tally sum{};
#pragma unroll 4
    for (u32 member = 0; member < team.size(); member++) {
      sum.count += *team.of(member, &counts[b]);
      sum.mass += u64(*team.of(member, &highs[b])) << 32 | *team.of(member, &lows[b]);
    }
    bins[b] = sum;
  }
  team.sync();
}

// Running sums of the bins, with eight bins to a lane.
struct Walk {
  static constexpr u32 EACH = BINS / 32;
  Tally mine{}, through;

  INLINE Walk() {
    for (u32 i = 0; i < EACH; i++)
      mine.count += bins[lane() * EACH + i].count, mine.mass += bins[lane() * EACH + i].mass;
    through = {u32(warp_scan(mine.count)), warp_scan(mine.mass)};
  }

  INLINE Tally total() const {
    return {__shfl_sync(ALL_LANES, through.count, 31), __shfl_sync(ALL_LANES, through.mass, 31)};
  }

  // The first bin that takes the measure past `goal`, which is under the total. The bins before it
  // come off `goal`, and their mass is added to `mass_above`.
  INLINE u32 passing(By by, u64& goal, u64& mass_above) const {
    const u32 owner = first_lane(through.measure(by) > goal);
    goal -= __shfl_sync(ALL_LANES, through.measure(by) - mine.measure(by), owner);
    mass_above += __shfl_sync(ALL_LANES, through.mass - mine.mass, owner);
    u32 bin = owner * EACH;
    for (; bins[bin].measure(by) <= goal; bin++)
      goal -= bins[bin].measure(by), mass_above += bins[bin].mass;
    return bin;
  }
};

}  // namespace histogram

// If the tokens are the whole row and are walked by mass, the last bin's count may be too high.
INLINE void count_ranks(const Row row, Binning binning, By by) {
  histogram::Run run = histogram::open();
  const float floor = logit_of(binning.low), ceiling = logit_of(binning.high);
  const float per_depth = binning.bins_per_depth();
  // Most of a row is deep, and goes to the last bin without being looked at one token at a time.
  const float shallow = binning.by_depth() ? row.scale.logit_beyond(binning.deep) : -INFINITY;
  const bool whole = by == By::Share && binning.low == LOWEST_KEY && shallow > floor;
  Tally deep{};
  row.sweep(floor, [&](const Coalesced& tile) {
    u32 near;
    if (whole) {
      near = tile.those([&](float logit) { return logit >= shallow; });
      UNROLL for (u32 i = 0; i < 16; i++) deep.mass += row.scale.mass(tile.x[i]);
      deep.count += 16;
    } else {
      near = tile.those([&](float logit) { return logit >= floor && logit <= ceiling; });
      if (shallow > floor) {
        UNROLL for (u32 i = 0; i < 16; i++) {
          const u64 mass = row.scale.mass(tile.x[i]);
          if (tile.x[i] > floor && tile.x[i] < shallow)
            deep.count++, deep.mass += mass, near ^= 1u << i;
        }
      }
    }
    for (; near; near &= near - 1) {
      const u32 at = __ffs(near) - 1;
      const float logit = tile.at(at);
      const Key key = key_of(logit, tile.id(at));
      const u64 mass = row.scale.mass(logit);
      if (whole) deep.mass -= mass;
      if (key < binning.low || key > binning.high) continue;
      const u32 bin = binning.by_depth() ? Binning::bin_at(row.scale.depth(logit) * per_depth)
                                         : u32((binning.high - key) >> binning.shift());
      run.add(bin, {1, mass});
    }
  });
  // The warp adds its deep tokens at once.
  deep = {__reduce_add_sync(ALL_LANES, deep.count), warp_scan(deep.mass)};
  if (lane() == 31) run.add(BINS - 1, deep);
  histogram::close(row.team, run);
}

// Walks the tokens from the current row's ceiling down to `floor`, and stops at the first
// that takes the count past `goal`, or the mass past `goal` / 2^64 of theirs. If there is none, the
// cut is the floor. The whole team calls it and gets the answer. `deep` is a guess at a depth that
// the cut is above, and changes only the speed.
CALLED Cut select(Key floor, By by, u64 goal, float deep = DEEP) {
  const Row& row = current;
  Binning binning{floor, row.ceiling, deep};
  u64 mass_above = 0, rest = 0;
  for (u32 left = ~0u; left > MAX_RANKED;) {
    count_ranks(row, binning, by);
    const histogram::Walk walk;
    if (binning.by_depth()) {
      const Tally total = walk.total();
      rest = by == By::Share ? __umul64hi(total.mass, goal) : goal, mass_above = 0;
      if (rest >= total.measure(by)) return {floor, total.mass};
    }
    const u32 bin = walk.passing(by, rest, mass_above);
    left = histogram::bins[bin].count;
    const bool guessed_wrong =
        binning.by_depth() && binning.deep < DEEP && bin == BINS - 1 && left > MAX_RANKED;
    if (guessed_wrong) binning.deep = DEEP;
    else binning = binning.narrow(row.scale, bin);
  }

  shortlist::clear(row);
  const u32 count = shortlist::try_rank_again(binning.low, binning.high, MAX_RANKED);
  Cut cut{};
  if (row.team.leads() && warp() == 0) {
    cut = shortlist::cut_at(by == By::Count ? rest : shortlist::passing(count, rest));
    cut.mass += mass_above;
  }
  return row.team.broadcast(cut);
}

// Ranks in the leader the first k tokens that reach `floor`, however many tie, and returns how many
// there are. The list must be out of use in the whole team.
INLINE u32 rank_first(u32 k, Key floor) {
  const Row& row = current;
  shortlist::group_chunks(row, k);
  const Key likely = max(floor, shortlist::floor(k));
  if (u32 ranked = shortlist::try_rank_again(likely, row.ceiling, k)) return ranked;
  const Key last = select(floor, By::Count, k - 1).key;
  shortlist::clear(row);
  return shortlist::try_rank_again(last, row.ceiling, k);
}
