// Drawing without top-k: propose tokens from the whole row until top-p and min-p keep one.
// Rust twin: memra_sampler::cpu::propose.
#pragma once
#include "row.cuh"

// Proposals are independent, so this many warps make one each at the same time.
constexpr u32 ROUND = 4;

// Each chunk's mass plus that of the chunks before it in its group of 32.
INLINE u64* running_masses(const Row& row) {
  return reinterpret_cast<u64*>(row.table + row.table_size());
}

INLINE void weigh_chunks(const Row& row) {
  ROLLED for (u32 chunk = threadIdx.x; chunk < row.table_size(); chunk += blockDim.x) {
    Summary summary = chunk < row.chunks() ? row.table[chunk] : Summary{-INFINITY, 0.0f};
    running_masses(row)[chunk] = warp_scan(row.scale.chunk_mass(summary.top, summary.sum));
  }
  __syncthreads();
}

// Where a random word falls among the lanes' masses.
struct Landing {
  u32 lane;
  u64 offset;  // into this lane's mass
  u64 total;
};

INLINE Landing land(u64 mine, u64 word) {
  const u64 through = warp_scan(mine), total = __shfl_sync(ALL_LANES, through, 31);
  const u64 point = __umul64hi(total, word);
  return {first_lane(through > point), point - (through - mine), total};
}

struct PickedChunk {
  u32 chunk;
  u64 total;
};

INLINE PickedChunk pick_chunk(const Row& row, u64 word) {
  const u64* running = running_masses(row);
  const u32 groups = row.table_size() / 32, each = row.spilled ? (groups + 31) / 32 : 1;
  u64 mine = 0;
  ROLLED for (u32 i = 0; i < each; i++)
    if (u32 group = lane() * each + i; group < groups) mine += running[group * 32 + 31];
  Landing landing = land(mine, word);
  landing.offset = __shfl_sync(ALL_LANES, landing.offset, landing.lane);
  u32 first = landing.lane * each * 32;
  if (each > 1)
    for (; running[first + 31] <= landing.offset; first += 32)
      landing.offset -= running[first + 31];
  return {first + first_lane(running[first + lane()] > landing.offset), landing.total};
}

INLINE Key pick_token(const Row& row, const Consecutive& tile, u64 word) {
  // A mass takes one register before it is rounded down, where a running sum would take two.
  float masses[16];
  u64 runs[4] = {};
  UNROLL for (u32 i = 0; i < 16; i++) {
    masses[i] = row.scale.weight(tile.x[i]) * MASS_OF_ONE;
    runs[i / 4] += __float2ull_rz(masses[i]);
  }
  UNROLL for (u32 run = 1; run < 4; run++) runs[run] += runs[run - 1];
  const Landing landing = land(runs[3], word);
  // The run that the point falls in, and then the token.
  u32 at = 0;
  u64 through = 0;
  UNROLL for (u32 run = 0; run < 3; run++) {
    if (runs[run] > landing.offset) continue;
    at += 4, through = runs[run];
    UNROLL for (u32 i = 0; i < 3; i++) masses[i] = masses[4 * run + 4 + i];
  }
  UNROLL for (u32 i = 0; i < 3; i++) at += (through += __float2ull_rz(masses[i])) <= landing.offset;
  return __shfl_sync(ALL_LANES, key_of(tile.at(at), tile.first + at), landing.lane);
}

enum class Verdict : u32 { Kept, Dropped, Unsure };

// Top-p's test for estimated weights. It answers only where the exact test must agree:
// docs/sampler.md bounds the error that the margin covers.
struct Nucleus {
  float surely_in, surely_out;

  static INLINE Nucleus of(const Row& row, u64 total, u64 top_p) {
    const float limit = __ull2float_rn(total) / MASS_OF_ONE * (__ull2float_rn(top_p) * 0x1p-64f);
    const float chunks = row.chunks();
    const float margin = limit * (0x1p-15f + chunks * 0x1p-24f) + chunks * 0x1p-29f;
    return {fmaxf(limit - margin, 0.0f), limit + margin};
  }

  // The weight ranked before the token is between `least` and `most`.
  INLINE Verdict judge(float least, float most) const {
    return most <= surely_in    ? Verdict::Kept
           : least > surely_out ? Verdict::Dropped
                                : Verdict::Unsure;
  }
};

// Judges a token from the summaries alone, which settles nearly every draw from a peaked row.
INLINE Verdict judge_by_summaries(const Row& row, Nucleus nucleus, float logit) {
  float least = 0.0f, most = 0.0f;
  ROLLED for (u32 base = lane(); base < row.chunks(); base += 256) {
    UNROLL for (u32 i = 0; i < 256; i += 32) {
      const Summary summary =
          base + i < row.chunks() ? row.table[base + i] : Summary{-INFINITY, 0.0f};
      const float peak = row.scale.rough_weight(summary.top);
      least += summary.top > logit ? peak : 0.0f;
      most += summary.top >= logit ? peak * summary.sum : 0.0f;
    }
  }
  // `most` counts the token itself. Taking off a little less keeps the bound after cancellation.
  return nucleus.judge(warp_sum(least), warp_sum(most) - row.scale.rough_weight(logit) * 0.999f);
}

// Estimates the weight ranked before each of two tokens, the first being the lower, in one sweep.
INLINE float2 weigh_before(const Row& row, Key lower, Key higher, Channel channel) {
  float2 sum{};
  row.sweep(logit_of(lower), [&](const Coalesced& tile) {
    float weights[16];
    UNROLL for (u32 i = 0; i < 16; i++) weights[i] = row.scale.rough_weight(tile.x[i]);
    auto before = [&](Key key) {
      const u32 id = id_of(key), chunk = tile.first / CHUNK;
      const float tie = logit_of(key), above = from_ordinal(u32(key >> 24) + 1);
      float part = 0.0f;
      if (chunk == id / CHUNK) {
        UNROLL for (u32 i = 0; i < 16; i++)
          if (tile.x[i] >= (tile.id(i) < id ? tie : above)) part += weights[i];
      } else {
        const float floor = chunk < id / CHUNK ? tie : above;
        UNROLL for (u32 i = 0; i < 16; i++)
          if (tile.x[i] >= floor) part += weights[i];
      }
      return part;
    };
    sum.x += before(lower);
    if (higher) sum.y += before(higher);
  });
  return row.team.sum(channel, sum);
}

// Without filters, the first proposal is the token. The block's first warp gets it.
INLINE Key first_proposal(const Row& row, Random random) {
  const u64 chunk_word = random.word(0), token_word = random.word(1);
  weigh_chunks(row);
  if (warp() > 0) return LOWEST_KEY;
  return pick_token(row, row.load<4>(pick_chunk(row, chunk_word).chunk), token_word);
}

struct Proposal {
  Key key;
  Nucleus nucleus;
  Verdict verdict;
};

// One warp makes proposal `index`.
INLINE Proposal propose(const Row& row, const Rules& rules, Random random, u32 index) {
  const PickedChunk picked = pick_chunk(row, random.word(2 * index));
  const Consecutive tile = row.load<4>(picked.chunk);
  Proposal proposal{pick_token(row, tile, random.word(2 * index + 1)), {}, Verdict::Kept};
  const float logit = logit_of(proposal.key);
  if (rules.top_p != NO_TOP_P) {
    proposal.nucleus = Nucleus::of(row, picked.total, rules.top_p);
    proposal.verdict = judge_by_summaries(row, proposal.nucleus, logit);
  }
  if (row.scale.depth(logit) > rules.max_depth) proposal.verdict = Verdict::Dropped;
  return proposal;
}

// The first proposal that reaches `lowest`, or 0 if none does.
CALLED Key first_reaching(Random random, Key lowest) {
  const Row& row = current;
  __shared__ Key proposals[ROUND];
  weigh_chunks(row);
  ROLLED for (u32 first = 0; first < PROPOSALS; first += ROUND) {
    if (warp() < ROUND) {
      const u32 index = first + warp(), chunk = pick_chunk(row, random.word(2 * index)).chunk;
      const Key key = pick_token(row, row.load<4>(chunk), random.word(2 * index + 1));
      if (lane() == 0) proposals[warp()] = key;
    }
    __syncthreads();
    // Returning from a loop over the proposals would be plainer, but ptxas 13.0 miscompiles it.
    const u32 kept = __ballot_sync(ALL_LANES, proposals[lane() % ROUND] >= lowest);
    if (kept) return proposals[__ffs(kept) - 1];
    __syncthreads();
  }
  return 0;
}

// The first proposal that is kept, or 0 if none is or if estimates cannot tell. Every member makes
// the same proposals, so the team agrees without talking.
INLINE Key first_kept(const Row& row, const Rules& rules, Random random) {
  __shared__ Proposal proposals[ROUND];
  weigh_chunks(row);

  // What is kept is a ranked prefix, so each verdict settles every key beyond it.
  Key lowest_in = ~Key(0), highest_out = 0;
  bool swept = false;
  ROLLED for (u32 first = 0; first < PROPOSALS; first += ROUND) {
    if (warp() < ROUND) {
      const Proposal proposal = propose(row, rules, random, first + warp());
      if (lane() == 0) proposals[warp()] = proposal;
    }
    __syncthreads();
    ROLLED for (u32 i = 0; i < ROUND; i++) {
      const Proposal proposal = proposals[i];
      const Key key = proposal.key;
      if (proposal.verdict == Verdict::Dropped || key <= highest_out) continue;
      if (proposal.verdict == Verdict::Kept || key >= lowest_in) return key;

      // Should this one be dropped, the next that outranks it would need a sweep of its own.
      Key next = 0;
      for (u32 j = ROUND - 1; j > i; j--)
        if (proposals[j].key > key && proposals[j].verdict != Verdict::Dropped)
          next = proposals[j].verdict == Verdict::Unsure ? proposals[j].key : 0;
      if (swept) row.team.sync();
      const float2 before = weigh_before(row, key, next, swept ? Channel::Sync : Channel::Weights);
      swept = true;
      const Verdict verdict = proposal.nucleus.judge(before.x, before.x);
      if (verdict == Verdict::Kept) return key;
      if (verdict == Verdict::Unsure) return 0;
      highest_out = key;
      const Verdict of_next = next ? proposal.nucleus.judge(before.y, before.y) : Verdict::Unsure;
      if (of_next == Verdict::Kept) lowest_in = next;
      if (of_next == Verdict::Dropped) highest_out = next;
    }
    __syncthreads();
  }
  return 0;
}
