// The log-probabilities and ranks of given tokens. Rust twin: memra_sampler::cpu::score.
#pragma once
#include "select.cuh"
#include "survey.cuh"

constexpr u32 MAX_SCORED = 256;
constexpr u32 NO_TOKEN = ~0u;

struct Listed {
  u32 id;
  float logprob;
};

struct Scoring {
  Shape shape;
  Source source;
  const u32* tokens;
  Fault* faults;
  float* logprobs;
  u32* ranks;
  Listed* leaders;
  Shape* ledger;
  float scale;
  u32 padding;
};

// How many of a lane's tokens rank before `key`.
INLINE u32 count_before(const Coalesced& tile, u32 chunk, Key key) {
  const u32 id = id_of(key);
  const float tie = logit_of(key);
  if (chunk == id / CHUNK) {
    u32 count = 0;
    UNROLL for (u32 i = 0; i < 16; i++) count += key_of(tile.x[i], tile.id(i)) > key;
    return count;
  }
  const float floor = chunk < id / CHUNK ? tie : from_ordinal(u32(key >> 24) + 1);
  return __popc(tile.those([&](float logit) { return logit >= floor; }));
}

// One block scores a row in the one pass that surveys it.
INLINE void score_row(const Scoring& scoring) {
  __shared__ Key keys[MAX_SCORED];  // 0 for an id outside the vocabulary
  __shared__ u32 before[MAX_SCORED];
  const Source& source = scoring.source;
  const u32 index = blockIdx.x, given = scoring.shape.rows_per_request;
  const u32 top_n = scoring.shape.listed;
  Row row = Row::of(source, Team::alone(), index);
  row.scale.per_logit = scoring.scale;
  const u32* mask = source.masks.start ? source.masks.row(index) : nullptr;
  row.mask = mask, row.masked = mask;
  u32 flags = 0;
  row.fetch_flags(flags, warp());
  Head head{row.fetch<128>(warp(), flags)};
  row.fetch_flags(head.flags, warp() + warps());
  if (index == 0 && threadIdx.x == 0) *scoring.ledger = scoring.shape;
  ROLLED for (u32 i = threadIdx.x; i < given; i += blockDim.x) {
    const u32 id = scoring.tokens[u64(index) * given + i];
    keys[i] = before[i] = 0;
    if (id >= source.vocabulary) continue;
    keys[i] = key_of(!mask || mask[id / 32] >> id % 32 & 1 ? row.logits.read(id) : -INFINITY, id);
  }
  __syncthreads();

  read_through(row, head, [&](const Stored& stored, u32 chunk) {
    const Coalesced tile = row.process<128>(stored, chunk);
    const float top = warp_max(own_top(tile));
    share_summary(row, chunk, 1, top, chunk_sum(tile, top, scoring.scale));
    ROLLED for (u32 i = 0; i < given; i++) {
      if (!(top >= logit_of(keys[i]))) continue;
      const u32 count = __reduce_add_sync(ALL_LANES, count_before(tile, chunk, keys[i]));
      if (lane() == 0) atomicAdd(&before[i], count);
    }
  });
  __syncthreads();

  const Fault fault = find_top(row);
  const bool valid = fault == Fault::None;
  u32 ranked = 0;
  if (valid && top_n) make_current(row), ranked = rank_first(top_n, LOWEST_KEY);
  if (warp() > 0) return;
  const Normaliser normaliser{row.scale, valid ? total_mass(row) : 0};
  if (lane() == 0) scoring.faults[index] = fault;
  ROLLED for (u32 i = lane(); i < given; i += 32) {
    const bool scored = valid && keys[i];
    scoring.logprobs[u64(index) * given + i] = scored ? normaliser.logprob(logit_of(keys[i])) : NAN;
    scoring.ranks[u64(index) * given + i] = scored ? before[i] + 1 : 0;
  }
  ROLLED for (u32 i = lane(); i < top_n; i += 32) {
    Listed listed{NO_TOKEN, NAN};
    if (i < ranked)
      listed = {id_of(shortlist::ranked[i]), normaliser.logprob(logit_of(shortlist::ranked[i]))};
    scoring.leaders[u64(index) * top_n + i] = listed;
  }
}
