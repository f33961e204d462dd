// One row, from its survey to its token. Rust twin: memra_sampler::cpu::engine.
#pragma once
#include "filters.cuh"
#include "opening.cuh"
#include "rejection.cuh"
#include "report.cuh"

// Reads the row once, and fills the tables of the first `readers` members. `listed` is how many
// tokens will be ranked. For a raw report, the leader also gets the raw row's table.
INLINE void survey(const Opening& opening, const Head& head, u32 listed, u32 readers) {
  const Row& row = opening.row;
  const Team team = row.team;
  const Channel channel = row.spilled ? Channel::Sync : Channel::Survey;
  const bool with_raw = opening.features & RAW_REPORT;
  // The leader may move the slot on only once every warp has read it, even one with no chunk.
  __shared__ u64 present[MAX_TEAM * MAX_WARPS];
  if (lane() == 0) team.send(channel, 0, &present[team.warp()], opening.random.state);
  if (listed) shortlist::prepare();
  float greatest = -INFINITY;
  read_through(row, head, [&](const Stored& stored, u32 chunk) {
    Coalesced tile = decode<128>(stored, row.logits.format, chunk);
    if (with_raw) {
      const float top = warp_max(own_top(tile));
      share_summary(row, 2 * row.table_size() + chunk, 1, top, chunk_sum(tile, top, LOG2_E));
    }
    row.edit(tile, stored, chunk);
    const float own = own_top(tile), top = warp_max(own);
    greatest = fmaxf(greatest, own);
    const float sum = opening.top_k == 0 ? chunk_sum(tile, top, row.scale.per_logit) : 0.0f;
    share_summary(row, chunk, readers, top, sum);
  });
  if (listed) shortlist::share_groups(row, channel, greatest, listed);
  u32 words = row.chunks() + (listed ? shortlist::group_count(listed) / 2 : 0);
  if (team.leads()) words += team.warps() + (with_raw ? row.chunks() : 0);
  team.receive(channel, team.rank() < readers ? words : 0);
}

// Whether the leader can finish the row from its table without the others.
INLINE bool needs_no_team(const Opening& opening, bool needs_cut) {
  return !needs_cut && (!opening.filtered || opening.top_k == 1);
}

// The drawn token, as the leader's first warp sees it, or 0 in the whole team if the row needs
// `finish_exactly` to draw it. Sets the opening's fault.
INLINE Key choose_quickly(Opening& opening, const Head& head, bool needs_cut) {
  const u32 top_k = opening.top_k;
  // Proposals are cheaper once the cut is known, so a row that needs it anyway waits for it.
  const bool waits = opening.features & (SHAPING | REJECTION) || (needs_cut && top_k == 0);
  const u32 listed = !waits && top_k > 1 && top_k <= MAX_RANKED ? top_k : 0;
  const Row& row = opening.row;
  const bool alone = needs_no_team(opening, needs_cut);
  survey(opening, head, listed, alone ? 1 : row.team.size());
  if (alone && !row.team.leads()) return LOWEST_KEY;
  opening.fault = find_top(opening.row);
  if (opening.fault != Fault::None) return LOWEST_KEY;
  if (waits) return 0;

  const Rules& rules = request.rules;
  const bool first_warp = row.team.leads() && warp() == 0;
  if (!opening.filtered) return first_proposal(row, opening.random);
  if (top_k == 0) return first_kept(row, rules, opening.random);
  if (top_k == 1) return first_warp ? argmax(row) : LOWEST_KEY;
  if (!listed) return 0;
  const u32 ranked = shortlist::try_rank(row, shortlist::floor(listed), row.ceiling, listed, true);
  if (ranked == 0) return 0;
  if (!first_warp) return LOWEST_KEY;
  const u32 kept = shortlist::filter(row.scale, rules, ranked);
  const u64 point = __umul64hi(shortlist::through[kept - 1], opening.random.word(PICK_WORD));
  return shortlist::ranked[shortlist::passing(kept, point)];
}

INLINE u32 top_n_of(const Batch& batch) {
  return request.rules.features & REPORT ? request.rules.top_n : batch.top_n;
}

INLINE Key* leaders_of(const Batch& batch, Place place) {
  return batch.leaders + u64(place.index) * batch.shape.listed;
}

// Writes the row's choice from one thread, and moves its request on unless `accept` is to.
INLINE void conclude(const Batch& batch, Decision decision, u32 features) {
  const Place place = Place::in(batch);
  const bool drawn = decision.fault == Fault::None;
  const u32 token = drawn ? id_of(decision.key) : 0;
  const Logits given = Row::of(batch.source, Team::alone(), place.index).logits;
  const float logit = features & RAW_REPORT ? given.read(token) : logit_of(decision.key);
  const u32 report = drawn && features & REPORT ? top_n_of(batch) + 1 : 0;
  const bool verifying = batch.shape.rows_per_request > 1;
  batch.outcomes[place.index].choice = {token, decision.fault, logit,
                                        (unsigned short)(verifying ? decision.next : 0),
                                        (unsigned short)report};
  if (verifying) return;
  batch.tokens[place.index] = token, batch.accepted[place.index] = 0;
  if (drawn && batch.advance) advance(batch.all, ending.slot, request, token);
}

// The leader concludes the row, and makes its raw report. The team must have met since it last
// read the counts or sent the leader anything.
INLINE void close_row(const Batch& batch, Decision decision) {
  if (!Team::launched().leads()) return;
  if (threadIdx.x == 0) conclude(batch, decision, ending.features);
  if (decision.fault != Fault::None || !(ending.features & RAW_REPORT)) return;
  const Place place = Place::in(batch);
  report_raw(batch.source, place.index, top_n_of(batch), batch.outcomes + place.index,
             leaders_of(batch, place));
}

// Finds the current row's exact cut, draws its token if `key` is 0, writes all that depends on the
// cut, and closes the row. The whole team calls it. Nothing follows the call, so that its registers
// cost the quick paths nothing.
CALLED void finish_exactly(const Batch& batch, Key key, Fault fault) {
  const Rules& rules = request.rules;
  const Row& row = current;
  Decision decision{key, BY_MATCH, fault};
  Cut cut{LOWEST_KEY, 0};
  // A quick draw with top-k may have left the list in use.
  if (rules.top_k) row.team.sync();
  if (decision.fault == Fault::None) {
    cut = find_cut(rules, ending.features);
    if (!cut.mass && (ending.features & (PROCESSED_REPORT | REJECTION) || asks_for_kept(batch)))
      cut.mass = ending.filtered ? weigh(cut.key).sum : total_mass(row);
  }
  if (decision.fault == Fault::None && ending.features & REJECTION) {
    const Place place = Place::in(batch);
    const Drafts drafts = Drafts::of(batch, place.request);
    const Matrix<const float>& all = batch.draft_probabilities;
    decision = sample_by_rejection(cut, Random(ending.random), drafts, place.row,
                                   {all.row(place.request * drafts.count), all.stride});
  }
  if (decision.key == 0 && rules.top_k == 0 && !(ending.features & SHAPING))
    decision.key = first_reaching(Random(ending.random), cut.key);
  if (decision.key == 0)
    decision.key = select(cut.key, By::Share, Random(ending.random).word(PICK_WORD)).key;

  const Place place = Place::in(batch);
  if (decision.fault != Fault::None) cut.mass = 0;
  if (asks_for_kept(batch))
    write_kept(cut, batch.distributions.start ? batch.distributions.row(place.index) : nullptr,
               batch.kept.start ? batch.kept.row(place.index) : nullptr);
  if (decision.fault == Fault::None && ending.features & PROCESSED_REPORT && row.team.leads())
    report_processed(cut, top_n_of(batch), batch.outcomes + place.index, leaders_of(batch, place));
  Team::launched().meet();
  close_row(batch, decision);
}

// The quick part of a row: its token as `choose_quickly` gives it, and whether `finish_exactly`
// must follow, in which case the row has been made current.
struct Attempt {
  Key key;
  Fault fault;
  bool unfinished;
};

INLINE Attempt attempt(Opening& opening, const Head& head, bool needs_cut) {
  const Key key = choose_quickly(opening, head, needs_cut);
  const Row& row = opening.row;
  const bool shares = row.marked() || opening.features & RAW_REPORT;
  if (key == 0 || needs_cut) make_current(row);
  else if (shares && !needs_no_team(opening, needs_cut)) row.team.meet();
  return {key, opening.fault, key == 0 || needs_cut};
}

// Here and in `draw_row`, assigning the values that fields are known to have gets that kind of row
// its own copy of the code, with the other cases compiled out.
INLINE Attempt attempt_any(const Batch& batch, Opening& opening, Head& head) {
  Row& row = opening.row;
  if (opening.fault == Fault::None) open_fully(batch, Place::in(batch), opening, head);
  if (opening.fault != Fault::None) {
    make_current(row);
    return {LOWEST_KEY, opening.fault, asks_for_kept(batch)};
  }
  const bool needs_cut =
      asks_for_kept(batch) || opening.features & (SHAPING | REJECTION | PROCESSED_REPORT);
  if (row.logits.format != Format::F32 || row.spilled || row.biased_or_drafted)
    return attempt(opening, head, needs_cut);
  row.logits.format = Format::F32, row.spilled = row.biased_or_drafted = false;
  row.table = shared_table;
  return attempt(opening, head, needs_cut);
}

INLINE void draw_row(const Batch& batch) {
  Head head;
  Opening opening = open_row(batch, Place::in(batch), head);
  if (blockIdx.x == 0 && threadIdx.x == blockDim.x - 1) {
    batch.ledger->shape = batch.shape;
    atomicAdd(&batch.ledger->draws, batch.shape.requests * batch.shape.rows_per_request);
  }
  if (opening.plain && opening.fault == Fault::None) {
    opening.row.logits.format = Format::F32, opening.row.spilled = false;
    opening.row.table = shared_table;
    const Attempt quick = attempt(opening, head, false);
    if (quick.unfinished) return finish_exactly(batch, quick.key, quick.fault);
    if (opening.row.team.leads() && threadIdx.x == 0)
      conclude(batch, {quick.key, BY_MATCH, quick.fault}, 0);
    return;
  }
  const Attempt quick = attempt_any(batch, opening, head);
  if (quick.unfinished) return finish_exactly(batch, quick.key, quick.fault);
  close_row(batch, {quick.key, BY_MATCH, quick.fault});
}
