// The one pass that reads a whole row. Rust twin: memra_sampler::cpu::survey.
#pragma once
#include "row.cuh"

// The greater of the two, or NaN if either is.
INLINE float max_or_nan(float a, float b) {
  float greater;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(greater) : "f"(a), "f"(b));
  return greater;
}

INLINE float warp_max(float value) {
  return from_ordinal(__reduce_max_sync(ALL_LANES, ordinal(value)));
}

INLINE Summary* spilled_table(const Batch& batch, u32 block) {
  return batch.spill + u64(block) * 2 * batch.table_size;
}

extern __shared__ __align__(16) Summary shared_table[];

// A row, with this warp's first chunk on its way.
struct Opening {
  Row row;
  Stored stored;
  Random random;
  u32 top_k;
  bool filtered;
  Fault fault;
};

// With `raw`, the row is taken as the model gave it, at temperature 1.
INLINE Opening open_row(const Batch& batch, bool raw) {
  team::announce();
  Row row;
  row.batch = &batch;
  row.logits = batch.logits + team::index() * batch.row_bytes;
  row.format = batch.format;
  row.spilled = batch.spill;
  row.table = row.spilled ? spilled_table(batch, blockIdx.x) : shared_table;
  u32 place = team::index();
  if (batch.rows_per_request > 1) place /= batch.rows_per_request;
  row.step = team::index() - place * batch.rows_per_request;
  await_earlier_kernels();

  Stored stored = fetch_logits<128>(batch, row.logits, row.format, team::warp());
  // Until the slots are arranged otherwise, guessing saves a trip to memory.
  Slot slot = batch.all.slots[place];
  row.slot = batch.all.order[place];
  if (row.slot != place) slot = batch.all.slots[row.slot];
  if (threadIdx.x == 0) request = slot;
  row.masked = !raw && batch.masks;
  row.edited = !raw && (slot.biases || slot.rules.penalised);
  stored.flags = row.fetch_flags(team::warp());
  // Edits read `request` at once. Everything else reads it after the survey's barrier.
  if (row.edited) __syncthreads();
  row.scale.per_logit = raw ? LOG2_E : slot.rules.scale;
  const bool full = slot.rules.penalised && u64(slot.length) + row.step > batch.all.max_history;
  const Fault fault = !slot.loaded ? Fault::EmptySlot : full ? Fault::HistoryFull : Fault::None;
  team::await_members();
  const Random random(slot.rules.seed, slot.position + row.step);
  return {row, stored, random, raw ? 0 : slot.rules.top_k, !raw && slot.rules.filtered(), fault};
}

INLINE float chunk_sum(const Coalesced& tile, Scale scale) {
  float columns[4] = {};
  UNROLL for (u32 i = 0; i < 16; i++) columns[i % 4] = scale.add_weight(columns[i % 4], tile.x[i]);
  return warp_sum(__fadd_rn(__fadd_rn(columns[0], columns[1]), __fadd_rn(columns[2], columns[3])));
}

// Sends each chunk's summary to the tables of the first `readers` members, and returns the
// greatest logit that this thread saw. The sums are left out unless asked for.
INLINE float summarise(const Row& row, Stored ahead, bool with_sums, u32 readers) {
  float greatest = -INFINITY;
  ROLLED for (u32 chunk = team::warp(); chunk < row.chunks(); chunk += team::warps()) {
    const Stored stored = ahead;
    if (chunk + team::warps() < row.chunks()) ahead = row.fetch<128>(chunk + team::warps());
    const Coalesced tile = row.process<128>(stored, chunk);
    float runs[4];
    UNROLL for (u32 i = 0; i < 16; i += 4)
      runs[i / 4] = max_or_nan(max_or_nan(tile.x[i], tile.x[i + 1]),
                               max_or_nan(tile.x[i + 2], tile.x[i + 3]));
    float top = max_or_nan(max_or_nan(runs[0], runs[1]), max_or_nan(runs[2], runs[3]));
    greatest = fmaxf(greatest, top);
    top = warp_max(top);
    const float sum =
        with_sums ? chunk_sum(tile, {fmaxf(top, -FLT_MAX), row.scale.per_logit}) : 0.0f;
    if (lane() >= readers) continue;
    if (row.spilled)
      spilled_table(*row.batch, blockIdx.x - team::rank() + lane())[chunk] = {top, sum};
    else team::send(Channel::Survey, lane(), &shared_table[chunk], pack(top, sum));
  }
  return greatest;
}

// Finds the row's top in this block's table, and says whether the row can be sampled.
INLINE Fault find_top(Row& row) {
  const u32 last = row.chunks() - 1;
  auto top_at = [&](u32 chunk) { return row.table[min(chunk, last)].top; };
  float top = -INFINITY;
  ROLLED for (u32 at = lane(); at <= last; at += 256)
    UNROLL for (u32 i = 0; i < 256; i += 64)
      top = max_or_nan(top, max_or_nan(top_at(at + i), top_at(at + i + 32)));
  row.scale.top = warp_max(top);
  if (isfinite(row.scale.top)) return Fault::None;
  return row.scale.top == -INFINITY ? Fault::NothingAllowed : Fault::NotFinite;
}

// The first token that has the top logit, found by one warp.
INLINE Key argmax(const Row& row) {
  u32 chunk = ~0u;
  ROLLED for (u32 at = lane(); at < row.chunks(); at += 32)
    if (row.table[at].top == row.scale.top) chunk = min(chunk, at);
  Coalesced tile = row.load<128>(__reduce_min_sync(ALL_LANES, chunk));
  u32 id = ~0u;
  UNROLL for (int i = 15; i >= 0; i--) id = tile.x[i] == row.scale.top ? tile.id(i) : id;
  return key_of(row.scale.top, __reduce_min_sync(ALL_LANES, id));
}
