// The end of a verification: following the accepted drafts through a request's rows. Rust twin:
// memra_sampler::device::twin.
#pragma once
#include "drafts.cuh"

// One thread does it for a request, once `draw` has decided each of its rows.
INLINE void accept_drafts(const Batch& batch, u32 place) {
  const Drafts drafts = Drafts::of(batch, place);
  Outcome* rows = batch.outcomes + place * batch.shape.rows_per_request;
  u32 at = 0, accepted = 0;
  for (;; accepted++) {
    Choice& choice = rows[at].choice;
    if (choice.fault != Fault::None) choice.next = 0;
    if (choice.next == BY_MATCH) {
      const u32 draft = drafts.find_child(at, 0, [&](u32 token) { return token == choice.token; });
      choice.next = draft < drafts.count ? draft + 1 : 0;
    }
    if (choice.next == 0) break;
    at = choice.next;
    batch.paths[place * batch.max_drafts + accepted] = at - 1;
  }
  batch.accepted[place] = accepted, batch.tokens[place] = rows[at].choice.token;
  if (!batch.advance || rows[at].choice.fault != Fault::None) return;
  const u32 slot = batch.all.order[place];
  at = 0;
  for (u32 step = 0; step <= accepted; step++, at = rows[at].choice.next)
    advance(batch.all, slot, batch.all.slots[slot], rows[at].choice.token);
}
