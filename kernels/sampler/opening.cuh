// The start of a row: finding its slot, its drafts and its edits. Rust twin:
// memra_sampler::device::twin::draw.
#pragma once
#include "deductions.cuh"
#include "survey.cuh"

// The filters that need the exact cut before anything can be drawn.
constexpr u32 SHAPING = SIGMA | TYPICAL | XTC;

// A row, and what its request asks of it.
struct Opening {
  Row row;
  Random random;
  u32 top_k;
  bool filtered;
  bool plain;  // it is f32, and neither it nor its batch asks for more than a token
  Fault fault;
  u32 features;  // those that this row uses, once `open_fully` has found them
  u32 slot, slot_features, biases;
};

// What the end of a row needs of its opening. It is kept out of registers until then.
struct Ending {
  u32 slot;
  u32 features;
  u64 random;
  bool filtered;
};
static __shared__ Ending ending;

// Which of the batch's requests this team's row belongs to, and which of that request's rows it is.
struct Place {
  u32 index, request, row;

  static INLINE Place in(const Batch& batch) {
    const u32 index = Team::launched().index(), rows = batch.shape.rows_per_request;
    const u32 request = rows > 1 ? index / rows : index;
    return {index, request, index - request * rows};
  }
};

INLINE bool asks_for_kept(const Batch& batch) {
  return batch.distributions.start || batch.kept.start;
}

// Reads only what a plain row needs, and starts the copy of its slot to `request`.
INLINE Opening open_row(const Batch& batch, Place place, Head& head) {
  const Team team = Team::launched();
  team.announce();
  Row row = Row::of(batch.source, team, place.index);
  await_earlier_kernels();

  head = {fetch_logits<128>(row.logits, team.warp())};
  constexpr u32 PIECES = sizeof(Slot) / sizeof(uint4);
  Slot slot;
  uint4 piece{};
  auto read_slot = [&](u32 index) {
    slot = batch.all.slots[index];
    if (threadIdx.x < PIECES)
      piece = reinterpret_cast<uint4*>(batch.all.slots + index)[threadIdx.x];
  };
  // Until the slots are arranged otherwise, guessing saves a trip to memory.
  read_slot(place.request);
  const u32 index = batch.all.order[place.request];
  if (index != place.request) read_slot(index);
  if (threadIdx.x < PIECES) reinterpret_cast<uint4*>(&request)[threadIdx.x] = piece;

  const Rules& rules = slot.rules;
  row.scale.per_logit = rules.scale;
  const bool plain_batch = batch.source.format == Format::F32 && !batch.source.masks.start &&
                           !row.spilled && !batch.parents && !batch.report && !asks_for_kept(batch);
  const bool plain = plain_batch && !(rules.features | slot.biases | slot.kinds.bans);
  const bool filtered = rules.top_k || rules.top_p != NO_TOP_P || rules.max_depth != INFINITY;
  team.await_members();
  const Random random(rules.seed, slot.position + place.row);
  const Fault fault = slot.loaded ? Fault::None : Fault::EmptySlot;
  if (threadIdx.x == 0) ending = {index, 0, random.state, filtered};
  return {row, random, rules.top_k, filtered, plain, fault, 0,
          index, rules.features, slot.biases};
}

// The rest of the opening, for a loaded row that is not plain.
INLINE void open_fully(const Batch& batch, Place place, Opening& opening, Head& head) {
  Row& row = opening.row;
  const Slots& all = batch.all;
  const Rules& rules = request.rules;
  const Drafts drafts = Drafts::of(batch, place.request);
  if (drafts.parents && !drafts.is_tree()) opening.fault = Fault::DraftTree;
  const u32 depth = opening.fault == Fault::None ? drafts.depth(place.row) : 0;
  const u32 slot = opening.slot;
  u32 features = opening.slot_features;
  row.mask = batch.source.masks.row(place.index), row.masked = batch.source.masks.start;
  row.marks = all.marks_of(slot), row.counts = all.counts_of(slot);
  row.counted = features & PENALTIES;
  row.biased_or_drafted = opening.biases || (row.counted && depth);
  u32 flags = 0;
  row.fetch_flags(flags, row.team.warp());
  row.fetch_flags(head.flags, row.team.warp() + row.team.warps());
  if (threadIdx.x == 0) {
    edits.biases = all.biases_of(slot), edits.history = all.history_of(slot);
    edits.depth = depth;
    ROLLED for (u32 left = depth, at = place.row; left; at = drafts.row_before(at - 1))
      edits.path[--left] = drafts.tokens[at - 1];
  }
  __syncthreads();
  if (opening.fault != Fault::None) return;

  if (depth != place.row) opening.random = Random(rules.seed, request.position + depth);
  const u32 length = saturating_add(request.length, depth);
  const bool looks_back = features & (PENALTIES | DRY) || request.kinds.look_back;
  if (looks_back && length > all.max_history) return void(opening.fault = Fault::HistoryFull);

  if (features & XTC && opening.random.word(XTC_WORD) > rules.xtc_chance) features ^= XTC;
  if (!(features & REPORT)) features |= batch.report;
  if (!batch.draft_probabilities.start) features &= ~REJECTION;
  opening.features = features;
  opening.filtered |= (features & SHAPING) != 0;
  if (threadIdx.x == 0) ending = {slot, features, opening.random.state, opening.filtered};

  const bool bans = request.kinds.bans > request.kinds.stops ||
                    (request.kinds.stops && length - request.prompt_length < rules.min_tokens);
  if (bans || features & DRY) {
    list_deductions(row.team, {all.sequences_of(slot), request.kinds.breakers},
                    batch.deductions.row(place.index), all.vocabulary);
    row.deducted = edits.deduction_count;
  }
  row.fetch_edits<128>(head.stored, row.team.warp(), flags);
}
