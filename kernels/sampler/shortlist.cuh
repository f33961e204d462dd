// A few hundred tokens gathered in the leader's shared memory and ranked there. Rust twin:
// memra_sampler::cpu::select.
#pragma once
#include "row.cuh"

constexpr u32 MAX_RANKED = 256;
constexpr u32 MAX_GATHERED = 2 * MAX_RANKED;

// The last token of a ranked prefix, and the prefix's mass.
struct Cut {
  Key key;
  u64 mass;
};

namespace shortlist {

static __shared__ u32 own_count;
static __shared__ Key own[MAX_GATHERED];
// With room to pad the list for `count_greater`.
static __shared__ __align__(16) Key gathered[MAX_GATHERED + 16];
static __shared__ Key ranked[MAX_RANKED];
static __shared__ u64 through[MAX_RANKED];  // the mass of the ranked tokens up to each
static __shared__ __align__(16) u32 own_groups[MAX_GATHERED], groups[MAX_GATHERED];
static __shared__ u32 floors[MAX_WARPS];

// Calls `visit(value, how many are greater)` for each value, with four threads to a value. Zeros
// pad the values to a multiple of 128 bytes.
template <class T, class Visit>
INLINE void count_greater(const T* values, u32 count, Visit visit) {
  constexpr u32 WIDE = 16 / sizeof(T);
  struct alignas(16) Vector {
    T values[WIDE];
  };
  ROLLED for (u32 base = warp() * 8; base < count; base += warps() * 8) {
    const u32 index = base + lane() / 4;
    const T mine = values[index];
    const Vector* others = reinterpret_cast<const Vector*>(values) + lane() % 4;
    u32 greater = 0;
#pragma unroll 2
    for (u32 at = 0; at * WIDE < count; at += 8) {
      const Vector a = others[at], b = others[at + 4];
      UNROLL for (u32 i = 0; i < WIDE; i++) greater += (a.values[i] > mine) + (b.values[i] > mine);
    }
    greater += __shfl_xor_sync(ALL_LANES, greater, 1);
    greater += __shfl_xor_sync(ALL_LANES, greater, 2);
    if (index < count && lane() % 4 == 0) visit(mine, greater);
  }
}

// The team's threads form at least 2k groups. The k-th greatest of the groups' maxima has k tokens
// at or above it, and seldom more than 1.4k.
INLINE u32 group_count(u32 k) { return max(32u, 1u << (32 - __clz(2 * k - 1))); }

// Call before the row is read.
INLINE void prepare() {
  ROLLED for (u32 i = threadIdx.x; i < MAX_GATHERED; i += blockDim.x)
    own_groups[i] = LOWEST_ORDINAL;
  if (threadIdx.x == 0) own_count = 0;
  __syncthreads();
}

// Sends every member the groups' maxima, given each thread's, in `group_count(k) / 2` words.
INLINE void share_groups(const Row& row, Channel channel, float greatest, u32 k) {
  const u32 shift = __ffs(group_count(k) / 2) - __ffs(row.team.size()), pairs = 1u << shift;
  atomicMax(&own_groups[threadIdx.x & (2 * pairs - 1)], ordinal(greatest));
  __syncthreads();
  ROLLED for (u32 i = threadIdx.x; i < group_count(k) / 2; i += blockDim.x) {
    const u32 at = 2 * (i & (pairs - 1));
    const u64 pair = u64(own_groups[at + 1]) << 32 | own_groups[at];
    row.team.send(channel, i >> shift, &groups[row.team.rank() * 2 * pairs + at], pair);
  }
}

// Takes the groups' maxima from the row's table instead, leaving out chunks that reach above the
// ceiling, and empties the list.
INLINE void group_chunks(const Row& row, u32 k) {
  ROLLED for (u32 group = threadIdx.x; group < group_count(k); group += blockDim.x) {
    u32 greatest = LOWEST_ORDINAL;
    ROLLED for (u32 chunk = group; chunk < row.chunks(); chunk += group_count(k))
      if (const float top = row.table[chunk].top; key_of(top, 0) <= row.ceiling)
        greatest = max(greatest, ordinal(top));
    groups[group] = greatest;
  }
  if (threadIdx.x == 0) own_count = 0;
  __syncthreads();
}

// A key that the first k tokens all reach.
INLINE Key floor(u32 k) {
  u32 lowest = ~0u;
  count_greater(groups, group_count(k), [&](u32 maximum, u32 greater) {
    if (greater < k) lowest = min(lowest, maximum);
  });
  lowest = __reduce_min_sync(ALL_LANES, lowest);
  if (lane() == 0) floors[warp()] = lowest;
  __syncthreads();
  return Key(__reduce_min_sync(ALL_LANES, lane() < warps() ? floors[lane()] : ~0u)) << 24;
}

// Empties the list, once something has been gathered or if `prepare` was not called.
INLINE void clear(const Row& row) {
  row.team.sync();
  if (threadIdx.x == 0) own_count = 0;
  __syncthreads();
}

// Counts the tokens whose keys are in [low, high], and sends them to the leader unless there are
// more than MAX_GATHERED. `first` says that this launch has gathered nothing yet.
INLINE u32 gather(const Row& row, Key low, Key high, bool first) {
  __shared__ u64 counts[MAX_TEAM];
  const float floor = logit_of(low), ceiling = logit_of(high);
  u32 place = 0;
  row.sweep(floor, [&](const Coalesced& tile) {
    u32 near = tile.those([&](float logit) { return logit >= floor && logit <= ceiling; });
    for (; near && place < MAX_GATHERED; near &= near - 1) {
      const u32 at = __ffs(near) - 1;
      const Key key = key_of(tile.at(at), tile.id(at));
      if (key < low || key > high) continue;
      place = atomicAdd(&own_count, 1);
      if (place < MAX_GATHERED) own[place] = key;
    }
  });
  __syncthreads();

  Channel channel = first ? Channel::Counts : Channel::Sync;
  const u32 mine = own_count;
  if (threadIdx.x < row.team.size())
    row.team.send(channel, threadIdx.x, &counts[row.team.rank()], mine);
  row.team.receive(channel, row.team.size());
  const u32 theirs = lane() < row.team.size() ? counts[lane()] : 0;
  const u32 count = __reduce_add_sync(ALL_LANES, theirs);
  if (count > MAX_GATHERED) return count;

  channel = first ? Channel::Keys : Channel::Sync;
  const u32 start = __reduce_add_sync(ALL_LANES, lane() < row.team.rank() ? theirs : 0);
  ROLLED for (u32 i = threadIdx.x; i < mine; i += blockDim.x)
    row.team.send(channel, 0, &gathered[start + i], own[i]);
  if (threadIdx.x < 16) gathered[count + threadIdx.x] = 0;
  row.team.receive(channel, row.team.leads() ? count : 0);
  return count;
}

// The leader ranks the first `keep` of `count` gathered tokens. Only its first warp may go on to
// use them.
INLINE void rank(Scale scale, u32 count, u32 keep) {
  count_greater(gathered, count, [&](Key key, u32 greater) {
    if (greater < keep) ranked[greater] = key, through[greater] = scale.mass(logit_of(key));
  });
  __syncthreads();
  if (warp() > 0) return;
  u64 before = 0;
  ROLLED for (u32 base = 0; base < keep; base += 64) {
    const u32 i = base + 2 * lane();
    const u64 first = i < keep ? through[i] : 0, second = i + 1 < keep ? through[i + 1] : 0;
    const u64 sum = before + warp_scan(first + second);
    through[i] = sum - second, through[i + 1] = sum;
    before = __shfl_sync(ALL_LANES, sum, 31);
  }
  __syncwarp();
}

// Ranks in the leader the first k tokens from `high` down to `low`, and returns how many there are,
// or 0 if ties overflowed the list.
INLINE u32 try_rank(const Row& row, Key low, Key high, u32 k, bool first) {
  const u32 count = gather(row, low, high, first);
  if (count > MAX_GATHERED) return 0;
  if (row.team.leads()) rank(row.scale, count, min(count, k));
  return min(count, k);
}

// One copy of it for the current row's later lists.
CALLED u32 try_rank_again(Key low, Key high, u32 k) {
  const Row& row = current;
  return try_rank(Row(row), low, high, k, false);
}

template <class Test>
INLINE u32 count_ranked(u32 count, Test holds) {
  u32 mine = 0;
  ROLLED for (u32 i = lane(); i < count; i += 64)
    mine += holds(i) + (i + 32 < count && holds(i + 32));
  return __reduce_add_sync(ALL_LANES, mine);
}

// The first of `count` ranked tokens at which the running mass passes `mass`.
INLINE u32 passing(u32 count, u64 mass) {
  return count_ranked(count, [&](u32 i) { return through[i] <= mass; });
}

INLINE Cut cut_at(u32 index) { return {ranked[index], through[index]}; }

// How many of the `count` tokens that top-k kept are left after top-p and min-p.
INLINE u32 filter(Scale scale, const Rules& rules, u32 count) {
  if (rules.top_p != NO_TOP_P)
    count = passing(count, __umul64hi(through[count - 1], rules.top_p)) + 1;
  if (rules.max_depth == INFINITY) return count;
  return count_ranked(count,
                      [&](u32 i) { return scale.depth(logit_of(ranked[i])) <= rules.max_depth; });
}

}  // namespace shortlist
