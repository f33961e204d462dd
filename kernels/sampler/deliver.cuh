// Sending results to the host, with one block. Rust twin: memra_sampler::device::twin::deliver.
#pragma once
#include "batch.cuh"

struct Delivery {
  const Shape* shape;
  const void* parts[4];  // the results' arrays, in the order that the mailbox has them
  Shape* mailbox;        // in host memory
  volatile u64* word;
  u64 value;
};

// Returns where the next part goes.
template <class T>
INLINE T* copy_part(T* to, const void* from, u64 count) {
  for (u64 i = threadIdx.x; i < count; i += blockDim.x) to[i] = static_cast<const T*>(from)[i];
  return to + count;
}

// Tells the host that the mailbox is full.
INLINE void post(const Delivery& delivery, Shape shape) {
  if (threadIdx.x == 0) *delivery.mailbox = shape;
  __syncthreads();
  if (threadIdx.x > 0) return;
  __threadfence_system();
  *delivery.word = delivery.value;
}

// The outcomes, then those of the leaders that a row's report lists.
INLINE void send_draws(const Delivery& delivery) {
  const Shape shape = *delivery.shape;
  const u32 rows = shape.requests * shape.rows_per_request;
  const Outcome* outcomes = static_cast<const Outcome*>(delivery.parts[0]);
  uint4* to = reinterpret_cast<uint4*>(delivery.mailbox + 1);
  bool lists = false;
  for (u32 i = threadIdx.x; i < 2 * rows; i += blockDim.x) {
    lists |= outcomes[i / 2].choice.report > 1;
    to[i] = reinterpret_cast<const uint4*>(outcomes)[i];
  }
  if (__syncthreads_or(lists)) {
    Key* leaders = reinterpret_cast<Key*>(to + 2 * rows);
    for (u32 i = threadIdx.x; i < rows * shape.listed; i += blockDim.x)
      if (i % shape.listed + 1 < outcomes[i / shape.listed].choice.report)
        leaders[i] = static_cast<const Key*>(delivery.parts[1])[i];
  }
  post(delivery, shape);
}

// The rows' faults, then their log-probabilities, ranks and leaders.
INLINE void send_scores(const Delivery& delivery) {
  const Shape shape = *delivery.shape;
  const u64 rows = shape.requests;
  u32* to = reinterpret_cast<u32*>(delivery.mailbox + 1);
  to = copy_part(to, delivery.parts[0], rows);
  to = copy_part(to, delivery.parts[1], rows * shape.rows_per_request);
  to = copy_part(to, delivery.parts[2], rows * shape.rows_per_request);
  copy_part(to, delivery.parts[3], rows * shape.listed * 2);
  post(delivery, shape);
}
