// Changes that the host makes to a slot. Their data travel in the kernel's argument, so a change
// is applied whole or not at all. Rust twin: memra_sampler::device::twin::slots.
#pragma once
#include "slots.cuh"

constexpr u32 PAYLOAD = 512;

enum class Change : u32 {
  Reset,      // empty the slot, then take `slot` as its header
  Configure,  // take the rules of `slot`
  Stage,      // write tokens `offset` past the history's end
  Append,     // the same, then count everything staged
  RollBack,   // forget `count` tokens
  StageBias,  // write (id, value) pairs to the staged biases, from `offset` on
  SetBias,    // the same, then replace the slot's biases with everything staged
  Sequences,  // write the slot's sequences from word `offset` on
  Open,       // allow draws
  Arrange,    // write the order from `offset` on
};

struct Update {
  Slots all;
  Change change;
  u32 index, offset, count;
  Slot slot;
  u32 payload[PAYLOAD];
};

// Applies a change with one block.
INLINE void apply(const Update& update) {
  const Slots& all = update.all;
  const u32 index = update.index, count = update.count;
  auto each = [](u32 items, auto visit) {
    for (u32 i = threadIdx.x; i < items; i += blockDim.x) visit(i);
  };
  if (update.change == Change::Arrange)
    return each(count, [&](u32 i) { all.order[update.offset + i] = update.payload[i]; });

  Slot slot = all.slots[index];
  const Range before = all.window(slot.length, slot.rules.window);
  Bias* biases = all.biases_of(index);
  const u32 old_biases = slot.biases;
  switch (update.change) {
    case Change::Reset:
      slot = update.slot;
      break;
    case Change::Configure:
      slot.rules = update.slot.rules;
      break;
    case Change::Stage:
    case Change::Append:
      each(count, [&](u32 i) {
        u64 at = u64(slot.length) + update.offset + i;
        if (at < all.max_history) all.history_of(index)[at] = update.payload[i];
      });
      if (update.change == Change::Stage) return;
      slot.length = saturating_add(slot.length, update.offset + count);
      slot.position += update.offset + count;
      break;
    case Change::RollBack:
      slot.position -= min(count, slot.length);
      slot.length -= min(count, slot.length);
      slot.prompt_length = min(slot.prompt_length, slot.length);
      break;
    case Change::StageBias:
    case Change::SetBias:
      each(count, [&](u32 i) {
        all.staged[update.offset + i] = {update.payload[2 * i],
                                         __uint_as_float(update.payload[2 * i + 1])};
      });
      if (update.change == Change::StageBias) return;
      slot.biases = update.offset + count;
      each(old_biases, [&](u32 i) { all.unmark_if_unused(index, 0, biases[i].id); });
      __syncthreads();
      each(slot.biases, [&](u32 i) {
        biases[i] = all.staged[i];
        all.mark(index, biases[i].id, true);
      });
      break;
    case Change::Sequences:
      return each(count,
                  [&](u32 i) { all.sequences_of(index)[update.offset + i] = update.payload[i]; });
    default:
      slot.loaded = 1;
  }
  __syncthreads();
  all.move_window(index, before, all.window(slot.length, slot.rules.window));
  if (update.change == Change::Reset)
    each(old_biases, [&](u32 i) { all.mark(index, biases[i].id, false); });
  __syncthreads();
  if (threadIdx.x == 0) all.slots[index] = slot;
}
