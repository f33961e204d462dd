// Collective steps of a warp, and of a team: the blocks that share one row. A team is a cluster
// on sm_90, whose size is a power of two, and a single block before it.
#pragma once
#include "arithmetic.cuh"

constexpr u32 ALL_LANES = ~0u;
constexpr u32 MAX_TEAM = 16;
constexpr u32 MAX_WARPS = 16;

INLINE u32 lane() { return threadIdx.x % 32; }
INLINE u32 warp() { return threadIdx.x / 32; }
INLINE u32 warps() { return blockDim.x / 32; }

// Adds neighbours first, which is the order that the specification gives for a chunk's sum.
INLINE float warp_sum(float value) {
  UNROLL for (u32 d = 1; d < 32; d *= 2)
    value = __fadd_rn(value, __shfl_xor_sync(ALL_LANES, value, d));
  return value;
}

// The sum over this lane and those before it.
INLINE u64 warp_scan(u64 value) {
  u32 low = u32(value), high = value >> 32;
  // The shuffle says whether it had a source, which saves a comparison and two selects a step.
  UNROLL for (u32 d = 1; d < 32; d *= 2)
    asm volatile(
        "{ .reg .u32 l, h; .reg .pred p;\n"
        "shfl.sync.up.b32 l|p, %0, %2, 0, -1; shfl.sync.up.b32 h, %1, %2, 0, -1;\n"
        "@p add.cc.u32 %0, %0, l; @p addc.u32 %1, %1, h; }"
        : "+r"(low), "+r"(high)
        : "r"(d));
  return u64(high) << 32 | low;
}

INLINE u64 pack(float x, float y) { return u64(__float_as_uint(y)) << 32 | __float_as_uint(x); }
INLINE float2 unpack(u64 word) { return {__uint_as_float(u32(word)), __uint_as_float(word >> 32)}; }

INLINE u32 first_lane(bool holds) { return __ffs(__ballot_sync(ALL_LANES, holds)) - 1; }

// The lowest key, at or below `top`, whose logit passes a test that `top` and everything between
// passes too. Each step tries 32 logits.
template <class Test>
INLINE Key lowest_key(float top, Test passes) {
  u32 failing = LOWEST_ORDINAL - 1, passing = ordinal(top);
  ROLLED while (passing - failing > 1) {
    const u32 step = (passing - failing - 1) / 32 + 1;
    const u32 mine = failing + u32(min(u64(step) * (lane() + 1), u64(passing - failing)));
    const u32 first = first_lane(mine == passing || passes(from_ordinal(mine)));
    failing += first * step, passing = __shfl_sync(ALL_LANES, mine, first);
  }
  return Key(passing) << 24;
}

// Joins a value over the warp. `join` must not depend on the order.
template <class T, class Join>
INLINE T warp_join(T value, Join join) {
  ROLLED for (u32 d = 1; d < 32; d *= 2) {
    u64 words[sizeof(T) / 8];
    memcpy(words, &value, sizeof(T));
    UNROLL for (u64& word : words) word = __shfl_xor_sync(ALL_LANES, word, d);
    T other;
    memcpy(&other, words, sizeof(T));
    value = join(value, other);
  }
  return value;
}

// The kernel may start while the one before it on the stream drains. Nothing in global memory
// may be touched before this call.
INLINE void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// A cluster barrier waits for global memory too, which takes half a microsecond. So each exchange
// on a fast path has a barrier in shared memory that counts the bytes that arrive. A channel
// serves once a launch. `Sync` is the cluster barrier, and serves any number of times.
enum class Channel : u32 { Survey, Counts, Keys, Weights, Sync };

#if __CUDA_ARCH__ >= 900
static __shared__ u64 barriers[u32(Channel::Sync)];

INLINE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// The blocks of a cluster, or one block that has gone on alone.
struct Members {
  u32 count;

  static INLINE Members launched() { return {__clusterSizeInBlocks()}; }
  INLINE u32 size() const { return count; }

  // A block's shared memory exists only once the block has started.
  INLINE void announce() const {
    if (size() == 1) return;
    if (threadIdx.x < u32(Channel::Sync))
      asm volatile(
          "mbarrier.init.shared::cta.b64 [%0], 1; fence.mbarrier_init.release.cluster;" ::"r"(
              shared_address(&barriers[threadIdx.x]))
          : "memory");
    __cluster_barrier_arrive_relaxed();
  }
  INLINE void await_members() const {
    if (size() > 1) __cluster_barrier_wait();
  }

  INLINE void sync() const {
    if (size() == 1) return __syncthreads();
    __cluster_barrier_arrive();
    __cluster_barrier_wait();
  }

  // Waits for every thread, but not for its writes.
  INLINE void meet() const {
    if (size() == 1) return __syncthreads();
    __cluster_barrier_arrive_relaxed();
    __cluster_barrier_wait();
  }

  // The same shared variable in another member.
  template <class T>
  INLINE T* of(u32 member, T* mine) const {
    return size() == 1 ? mine : static_cast<T*>(__cluster_map_shared_rank(mine, member));
  }

  // Writes eight bytes to the same shared variable in a member, which must `receive` them.
  INLINE void send(Channel channel, u32 member, void* mine, u64 value) const {
    if (size() == 1) return void(*static_cast<u64*>(mine) = value);
    if (channel == Channel::Sync) return void(*of(member, static_cast<u64*>(mine)) = value);
    asm volatile(
        "{ .reg .u32 to, barrier;\n"
        "mapa.shared::cluster.u32 to, %0, %2; mapa.shared::cluster.u32 barrier, %1, %2;\n"
        "st.async.shared::cluster.mbarrier::complete_tx::bytes.u64 [to], %3, [barrier]; }" ::"r"(
            shared_address(mine)),
        "r"(shared_address(&barriers[u32(channel)])), "r"(member), "l"(value)
        : "memory");
  }

  // Synchronises the block, and waits for the `words` words that were sent to it, if any. The
  // whole team calls it.
  INLINE void receive(Channel channel, u32 words) const {
    if (channel == Channel::Sync || size() == 1) return sync();
    const u32 barrier = shared_address(&barriers[u32(channel)]);
    if (threadIdx.x == 0)
      asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier),
                   "r"(8 * words)
                   : "memory");
    __syncthreads();
    for (u32 arrived = 0; !arrived;)
      asm volatile(
          "{ .reg .pred p; mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [%1], 0;\n"
          "selp.u32 %0, 1, 0, p; }"
          : "=r"(arrived)
          : "r"(barrier)
          : "memory");
  }
};
#else
struct Members {
  u32 count;

  static INLINE Members launched() { return {1}; }
  INLINE u32 size() const { return 1; }
  INLINE void announce() const {}
  INLINE void await_members() const {}
  INLINE void sync() const { __syncthreads(); }
  INLINE void meet() const { __syncthreads(); }
  template <class T>
  INLINE T* of(u32, T* mine) const { return mine; }
  INLINE void send(Channel, u32, void* mine, u64 value) const { *static_cast<u64*>(mine) = value; }
  INLINE void receive(Channel, u32) const { sync(); }
};
#endif

struct Team : Members {
  static INLINE Team launched() { return {Members::launched()}; }
  static INLINE Team alone() { return {{1}}; }

  // Which of a launch's teams this is.
  INLINE u32 index() const { return blockIdx.x >> __popc(size() - 1); }
  INLINE u32 rank() const { return blockIdx.x & (size() - 1); }
  INLINE bool leads() const { return rank() == 0; }

  // Warps are numbered across the members in turn, so that short rows spread over all of them.
  INLINE u32 warp() const { return ::warp() * size() + rank(); }
  INLINE u32 warps() const { return ::warps() * size(); }

  // Sums a pair over every thread, with the same bits for all of them. Two calls need a `sync`
  // between them.
  INLINE float2 sum(Channel channel, float2 value) const {
    __shared__ u64 of_warp[MAX_TEAM * MAX_WARPS];
    const u64 mine = pack(warp_sum(value.x), warp_sum(value.y));
    if (lane() < size()) send(channel, lane(), &of_warp[warp()], mine);
    receive(channel, warps());
    value = {};
    UNROLL for (u32 i = 0; i < MAX_TEAM * MAX_WARPS; i += 32) {
      const float2 theirs = unpack(i + lane() < warps() ? of_warp[i + lane()] : 0);
      value = {value.x + theirs.x, value.y + theirs.y};
    }
    return {warp_sum(value.x), warp_sum(value.y)};
  }

  // Joins a value over every thread. `join` must not depend on the order, and `none` is neutral.
  template <class T, class Join>
  INLINE T join(T value, T none, Join join) const {
    __shared__ T of_warp[MAX_WARPS];
    value = warp_join(value, join);
    if (lane() == 0) of_warp[::warp()] = value;
    sync();
    value = none;
    ROLLED for (u32 i = lane(); i < warps(); i += 32)
      value = join(value, *of(i & (size() - 1), &of_warp[i / size()]));
    sync();
    return warp_join(value, join);
  }

  // Gives every thread the value that the leader's first warp holds.
  template <class T>
  INLINE T broadcast(T value) const {
    __shared__ T shared;
    if (leads() && threadIdx.x < size()) *of(threadIdx.x, &shared) = value;
    sync();
    value = shared;
    sync();
    return value;
  }
};
