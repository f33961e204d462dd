// Rejection sampling of the drafts that are tried at one row. Rust twin:
// memra_sampler::cpu::rejection.
#pragma once
#include "propose.cuh"
#include "select.cuh"

// The drafts that were rejected so far, and the residual's total after each.
static __shared__ unsigned char rejected[MAX_DRAFTS];
static __shared__ float residual_totals[MAX_DRAFTS];

// The row's distribution, less those of the drafts that it has rejected.
struct Residual {
  Matrix<const float> drafts;  // the request's own
  Cut cut;
  u32 rejections;

  static INLINE u64 excess(float p, float q) {
    return __float2ull_rz(fmaxf(__fsub_rn(p, q), 0.0f) * MASS_OF_ONE);
  }

  INLINE float total(u32 after) const {
    return after ? residual_totals[after - 1] : __ull2float_rn(cut.mass);
  }

  INLINE u64 mass(const Row& row, float logit, u32 id) const {
    const Key key = key_of(logit, id);
    u64 mass = key >= cut.key && key <= row.ceiling ? row.scale.mass(logit) : 0;
    ROLLED for (u32 i = 0; i < rejections && mass; i++)
      mass = excess(__fdiv_rn(__ull2float_rn(mass), total(i)), drafts.row(rejected[i])[id]);
    return mass;
  }

  INLINE float probability(const Row& row, float logit, u32 id) const {
    const u64 own = mass(row, logit, id);
    return own ? __fdiv_rn(__ull2float_rn(own), total(rejections)) : 0.0f;
  }
};

// What one pass over a draft's probabilities finds.
struct Trial {
  u64 left;     // the residual's mass if the draft is rejected
  u64 drafted;  // the mass of the draft's distribution
  Key key;      // of the draft's token
  u32 bad;      // how many of the probabilities are outside [0, 1]
  float p;      // of the draft's token, in the residual
};

// Also leaves each chunk's share of `left` in the leader's running masses.
INLINE Trial try_draft(const Row& row, const Residual& residual, const float* q, u32 token) {
  Trial mine{};
  ROLLED for (u32 chunk = row.team.warp(); chunk < row.chunks(); chunk += row.team.warps()) {
    Coalesced drafted{{}, first_token<128>(chunk)};
    UNROLL for (u32 i = 0; i < 16; i++) {
      const float share = drafted.id(i) < row.logits.vocabulary ? global(q)[drafted.id(i)] : 0.0f;
      mine.bad += !(share >= 0.0f && share <= 1.0f);
      mine.drafted += Residual::excess(share, 0.0f), drafted.x[i] = share;
    }
    const Coalesced tile = row.load<128>(chunk);
    const float lowest = logit_of(residual.cut.key);
    u64 left = 0;
    u32 near = tile.those([&](float logit) { return logit >= lowest; });
    ROLLED for (; near; near &= near - 1) {
      const u32 at = __ffs(near) - 1, id = tile.id(at);
      const float p = residual.probability(row, tile.at(at), id);
      left += Residual::excess(p, drafted.at(at));
      if (id == token) mine.key = key_of(tile.at(at), id), mine.p = p;
    }
    mine.left += left;
    left = warp_scan(left);
    if (lane() == 31) *row.in_table_of(0, running_masses(row) + chunk) = left;
  }
  return row.team.join(mine, Trial{}, [](Trial a, Trial b) {
    return Trial{a.left + b.left, a.drafted + b.drafted, a.key | b.key, a.bad + b.bad, a.p + b.p};
  });
}

// The leader draws from the residual, whose chunks' masses `try_draft` left with it.
INLINE Key draw_residual(const Row& row, const Residual& residual, Random random) {
  if (!row.team.leads()) return LOWEST_KEY;
  u64* running = running_masses(row);
  ROLLED for (u32 chunk = threadIdx.x; chunk < row.table_size(); chunk += blockDim.x)
    running[chunk] = warp_scan(chunk < row.chunks() ? running[chunk] : 0);
  __syncthreads();
  const u32 chunk = pick_chunk(row, random.word(RESIDUAL_WORDS)).chunk;
  const Consecutive tile = row.load<4>(chunk);
  auto mass_at = [&](u32 i) { return residual.mass(row, tile.at(i), tile.first + i); };
  u64 mine = 0;
  ROLLED for (u32 i = 0; i < 16; i++) mine += mass_at(i);
  const Landing landing = land(mine, random.word(RESIDUAL_WORDS + 1));
  u32 at = 0;
  ROLLED for (u64 through = 0; at < 15 && (through += mass_at(at)) <= landing.offset;) at++;
  return __shfl_sync(ALL_LANES, key_of(tile.at(at), tile.first + at), landing.lane);
}

// How a row ends. Only the leader's first warp is sure to have the token's own key.
struct Decision {
  Key key;  // 0 if the row is still to be drawn
  u32 next;
  Fault fault;
};

// Tries each draft of row `at` in turn.
CALLED Decision sample_by_rejection(Cut cut, Random random, Drafts drafts, u32 at,
                                    Matrix<const float> probabilities) {
  const Row& row = current;
  constexpr u64 ONE = u64(MASS_OF_ONE), SLACK = ONE / 64;
  auto exists = [&](u32 token) { return token < row.logits.vocabulary; };
  Residual residual{probabilities, cut, 0};
  ROLLED for (u32 draft = drafts.find_child(at, 0, exists); draft < drafts.count;
              draft = drafts.find_child(at, draft + 1, exists)) {
    const float* q = probabilities.row(draft);
    const u32 token = drafts.tokens[draft];
    const Trial trial = try_draft(row, residual, q, token);
    if (trial.bad || trial.drafted < ONE - SLACK || trial.drafted > ONE + SLACK || q[token] == 0.0f)
      return {LOWEST_KEY, 0, Fault::DraftProbabilities};
    const double uniform = (random.word(ACCEPTANCE_WORDS + residual.rejections) >> 11) * 0x1p-53;
    if (__dmul_rn(uniform, q[token]) < trial.p) return {trial.key, draft + 1, Fault::None};
    if (trial.left == 0) return {};
    if (threadIdx.x == 0) {
      rejected[residual.rejections] = draft;
      residual_totals[residual.rejections] = __ull2float_rn(trial.left);
    }
    residual.rejections++;
    __syncthreads();
  }
  return {residual.rejections ? draw_residual(row, residual, random) : 0, 0, Fault::None};
}
