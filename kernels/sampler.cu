// The sampler's kernels. Rust twin: memra_sampler::device::twin.
// Loaded by: memra-sampler
#include "sampler/propose.cuh"
#include "sampler/select.cuh"
#include "sampler/survey.cuh"
#include "sampler/update.cuh"

#define TEAM_KERNEL extern "C" __global__ void __launch_bounds__(32 * MAX_WARPS, 1)

// The Rust side asserts the same sizes.
static_assert(sizeof(Slot) == 80 && sizeof(Outcome) == 32);
static_assert(sizeof(Batch) == 208 && sizeof(Update) == 2208);

// Reads the row once, and fills the tables of the first `readers` members. `listed` is how many
// tokens will be ranked.
INLINE void survey(const Opening& opening, bool with_sums, u32 listed, u32 readers) {
  const Row& row = opening.row;
  const Channel channel = row.spilled ? Channel::Sync : Channel::Survey;
  // The leader may move the slot on only once every warp has read it, even one with no chunk.
  __shared__ u64 present[MAX_TEAM * MAX_WARPS];
  if (lane() == 0) team::send(channel, 0, &present[team::warp()], opening.random.state);
  if (listed) shortlist::prepare();
  const float greatest = summarise(row, opening.stored, with_sums, readers);
  if (listed) shortlist::share_groups(channel, greatest, listed);
  u32 words = row.chunks() + (listed ? shortlist::group_count(listed) / 2 : 0);
  if (team::leads()) words += team::warps();
  team::receive(channel, team::rank() < readers ? words : 0);
}

// Whether the leader can finish the row from its table without the others.
INLINE bool needs_no_team(const Opening& opening) {
  return !opening.filtered || opening.top_k == 1;
}

// The drawn token, as the leader's first warp sees it, or 0 in the whole team if the row needs
// `choose_exactly`. Sets the opening's fault.
INLINE Key choose_quickly(Opening& opening) {
  const u32 top_k = opening.top_k, listed = top_k > 1 && top_k <= MAX_RANKED ? top_k : 0;
  survey(opening, top_k == 0, listed, needs_no_team(opening) ? 1 : team::size());
  if (needs_no_team(opening) && !team::leads()) return LOWEST_KEY;
  opening.fault = find_top(opening.row);
  if (opening.fault != Fault::None) return LOWEST_KEY;

  const Row& row = opening.row;
  const Rules& rules = request.rules;
  const bool first_warp = team::leads() && warp() == 0;
  if (!opening.filtered) return first_proposal(row, opening.random);
  if (top_k == 0) return first_kept(row, rules, opening.random, 0);
  if (top_k == 1) return first_warp ? argmax(row) : LOWEST_KEY;
  const u32 ranked = listed ? shortlist::try_rank_first(row, listed) : 0;
  if (ranked == 0) return 0;
  if (!first_warp) return LOWEST_KEY;
  const u32 kept = shortlist::filter(row.scale, rules, ranked);
  const u64 point = __umul64hi(shortlist::through[kept - 1], opening.random.word(2 * PROPOSALS));
  return shortlist::ranked[shortlist::passing(kept, point)];
}

// The same token for any row and rules. It is a call so that its registers cost the rest nothing.
static __device__ __noinline__ Key choose_exactly(Row row, Random random) {
  const Rules& rules = request.rules;
  const Key cut = find_cut(row, rules.top_k, rules.top_p, rules.max_depth).key;
  if (rules.top_k == 0)
    if (Key key = first_kept(row, rules, random, cut)) return key;
  return select(row, cut, By::Share, random.word(2 * PROPOSALS)).key;
}

// One team a row: draws the row's token.
TEAM_KERNEL draw(const __grid_constant__ Batch batch) {
  Opening opening = open_row(batch, false);
  Row& row = opening.row;
  if (blockIdx.x == 0 && threadIdx.x == blockDim.x - 1) {
    batch.ledger->shape = {batch.requests, batch.rows_per_request, batch.top_n, batch.reported};
    atomicAdd(&batch.ledger->draws, batch.requests * batch.rows_per_request);
  }
  Key key = LOWEST_KEY;
  if (opening.fault == Fault::None) {
    if (row.format == Format::F32 && !row.masked && !row.edited && !row.spilled) {
      // Saying it again gets such rows a copy of the code with the other cases compiled out.
      row.format = Format::F32, row.masked = row.edited = row.spilled = false;
      row.table = shared_table;
      key = choose_quickly(opening);
    } else {
      key = choose_quickly(opening);
    }
  }
  if (key == 0) key = choose_exactly(row, opening.random);

  const Fault fault = opening.fault;
  const bool plain = batch.rows_per_request == 1;
  const bool advances = plain && batch.advance && fault == Fault::None;
  // No member may still be reading the counts when they change.
  if (advances && !needs_no_team(opening) && request.rules.penalised) team::sync();
  if (!team::leads() || threadIdx.x > 0) return;
  const u32 token = fault == Fault::None ? id_of(key) : 0;
  const float logit = batch.raw ? read_logit(row.logits, batch.format, token) : logit_of(key);
  batch.outcomes[team::index()].choice = {token, fault, logit, 0};
  if (plain) batch.tokens[team::index()] = token, batch.accepted[team::index()] = 0;
  if (advances) advance(batch.all, row.slot, request, token);
}

// One team a row: finds what the filters keep, then writes the row's normaliser and leaders, or
// its whole distribution.
TEAM_KERNEL describe(const __grid_constant__ Batch batch) {
  Opening opening = open_row(batch, batch.raw);
  const Row& row = opening.row;
  const Rules& rules = request.rules;
  const bool short_k = opening.top_k && opening.top_k <= MAX_RANKED;
  const u32 listed = short_k ? opening.top_k : batch.top_n;
  const bool filtered = opening.filtered;
  const bool first_warp = team::leads() && warp() == 0;

  Cut cut{~Key(0), 0};
  Key* leaders = batch.leaders + team::index() * batch.top_n;
  if (opening.fault == Fault::None) survey(opening, !filtered, listed, team::size());
  const bool valid = opening.fault == Fault::None && find_top(opening.row) == Fault::None;
  u32 ranked = valid && listed ? rank_first(row, listed) : 0;
  if (valid && short_k && first_warp) {
    ranked = shortlist::filter(row.scale, rules, ranked);
    cut = shortlist::cut_at(ranked - 1);
  }
  for (u32 i = lane(); first_warp && i < batch.top_n; i += 32)
    leaders[i] = i < ranked ? shortlist::ranked[i] : 0;

  if (valid && short_k) {
    if (batch.distributions) cut = team::broadcast(cut);
  } else if (valid && filtered) {
    cut = find_cut(row, rules.top_k, rules.top_p, rules.max_depth);
    if (cut.mass == 0) cut = select(row, cut.key, By::Count, ~0ull);
    for (u32 i = lane(); first_warp && i < batch.top_n; i += 32)
      if (leaders[i] < cut.key) leaders[i] = 0;
  } else if (valid) {
    weigh_chunks(row);
    cut = {LOWEST_KEY, pick_chunk(row, 0).total};
  }

  if (!batch.distributions) {
    if (team::leads() && threadIdx.x == 0)
      batch.outcomes[team::index()].normaliser = {valid ? row.scale : Scale{}, cut.mass};
    return;
  }
  float* probabilities = batch.distributions + team::index() * batch.distribution_stride;
  opening.row.edited &= valid;
  const float total = __ull2float_rn(cut.mass);
  for (u32 chunk = team::warp(); chunk < row.chunks(); chunk += team::warps()) {
    const Coalesced tile = row.load<128>(chunk);
    UNROLL for (u32 i = 0; i < 16; i++) {
      const bool kept = valid && key_of(tile.x[i], tile.id(i)) >= cut.key;
      const float share = kept ? __fdiv_rn(__ull2float_rn(row.scale.mass(tile.x[i])), total) : 0.0f;
      if (tile.id(i) < batch.all.vocabulary) probabilities[tile.id(i)] = share;
    }
  }
}

// One thread a request: compares its drafts with the tokens that `draw` found for its rows.
extern "C" __global__ void accept(const __grid_constant__ Batch batch) {
  const u32 place = blockIdx.x * blockDim.x + threadIdx.x;
  await_earlier_kernels();
  if (place >= batch.requests) return;
  Outcome* rows = batch.outcomes + place * batch.rows_per_request;
  u32 accepted = 0;
  while (accepted + 1 < batch.rows_per_request && rows[accepted].choice.fault == Fault::None &&
         rows[accepted].choice.token == drafts_of(batch, place)[accepted])
    accepted++;
  rows[0].choice.accepted = batch.accepted[place] = accepted;
  batch.tokens[place] = rows[accepted].choice.token;
  if (!batch.advance || rows[accepted].choice.fault != Fault::None) return;
  const u32 slot = batch.all.order[place];
  for (u32 step = 0; step <= accepted; step++)
    advance(batch.all, slot, batch.all.slots[slot], rows[step].choice.token);
}

struct Delivery {
  const Ledger* ledger;
  const u64* outcomes;
  const Key* leaders;
  u64* mailbox;  // in host memory
  volatile u64* word;
  u64 value;
};

// One block: sends the host the last batch's shape, outcomes and leaders, then says so.
extern "C" __global__ void deliver(const __grid_constant__ Delivery delivery) {
  await_earlier_kernels();
  const Shape shape = delivery.ledger->shape;
  const u32 rows = shape.requests * shape.rows_per_request, words = rows * (sizeof(Outcome) / 8);
  if (threadIdx.x == 0) *reinterpret_cast<Shape*>(delivery.mailbox) = shape;
  u64* to = delivery.mailbox + sizeof(Shape) / 8;
  for (u32 i = threadIdx.x; i < words + rows * shape.top_n; i += blockDim.x)
    to[i] = i < words ? delivery.outcomes[i] : delivery.leaders[i - words];
  __syncthreads();
  if (threadIdx.x > 0) return;
  __threadfence_system();
  *delivery.word = delivery.value;
}

// One block: applies a change to a slot.
extern "C" __global__ void update(const __grid_constant__ Update update) {
  await_earlier_kernels();
  apply(update);
}
