// The sampler's kernels. Rust twin: memra_sampler::device::twin.
// Loaded by: memra-sampler
#include "sampler/accept.cuh"
#include "sampler/deliver.cuh"
#include "sampler/draw.cuh"
#include "sampler/score.cuh"
#include "sampler/update.cuh"

#define KERNEL extern "C" __global__ void
#define ROW_KERNEL KERNEL __launch_bounds__(32 * MAX_WARPS, 1)

// The Rust side asserts the same sizes.
static_assert(sizeof(Slot) == 144 && sizeof(Outcome) == 32 && sizeof(Delivery) == 64);
static_assert(sizeof(Batch) == 304 && sizeof(Scoring) == 128 && sizeof(Update) == 2288);

// One team a row: draws the row's token, and writes whatever else was asked of it.
ROW_KERNEL draw(const __grid_constant__ Batch batch) { draw_row(batch); }

// One thread a request: finds which of its drafts were accepted.
KERNEL accept(const __grid_constant__ Batch batch) {
  const u32 place = blockIdx.x * blockDim.x + threadIdx.x;
  await_earlier_kernels();
  if (place < batch.shape.requests) accept_drafts(batch, place);
}

// One block a row: scores the row's given tokens.
ROW_KERNEL score(const __grid_constant__ Scoring scoring) {
  await_earlier_kernels();
  score_row(scoring);
}

// One block: sends the host the last batch's draws.
KERNEL deliver_draws(const __grid_constant__ Delivery delivery) {
  await_earlier_kernels();
  send_draws(delivery);
}

// One block: sends the host the last scores.
KERNEL deliver_scores(const __grid_constant__ Delivery delivery) {
  await_earlier_kernels();
  send_scores(delivery);
}

// One block: applies a change to a slot.
KERNEL update(const __grid_constant__ Update update) {
  await_earlier_kernels();
  apply(update);
}
