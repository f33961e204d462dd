// The kernels' view of a batch and of its results. Rust twin: memra_sampler::device::abi.
#pragma once
#include "slots.cuh"

enum class Format : u32 { F32, F16, Bf16 };

enum class Fault : u32 {
  None,
  NotFinite,
  NothingAllowed,
  EmptySlot,
  HistoryFull,
  DraftTree,
  DraftProbabilities,
};

// In `Choice::next`: `accept` is still to compare the token with the drafts.
constexpr u32 BY_MATCH = 0xFFFF;

struct alignas(16) Choice {
  u32 token;
  Fault fault;
  float logit;
  unsigned short next;    // the request's row that follows the draft accepted here, or 0
  unsigned short report;  // one more than the tokens that it lists, or 0 if there is none
};

struct Outcome {
  Choice choice;
  Normaliser normaliser;
};

// In a scoring, the requests are rows, and their rows are the tokens given for each.
struct alignas(16) Shape {
  u32 requests, rows_per_request;
  u32 listed;  // the room that each row has for its likeliest tokens
  u32 padding;
};

// The last batch, which a graph can replay without the host knowing, and the rows drawn so far.
struct Ledger {
  Shape shape;
  u64 draws, padding;
};

// A chunk's greatest logit, and the sum of its weights relative to that.
struct alignas(8) Summary {
  float top, sum;
};

// An amount to take off a token's logit in this row only. Infinity bans the token, and of several
// amounts for one token the greatest holds.
struct alignas(8) Deduction {
  u32 id;
  float amount;
};

// Rows of elements that the caller owns. `start` is null if there are none.
template <class T>
struct Matrix {
  T* start;
  u64 stride;

  INLINE T* row(u32 index) const { return start + index * stride; }
};

// The rows that a kernel reads.
struct Source {
  Matrix<const char> logits;
  Matrix<const u32> masks;
  Summary* spill;  // the blocks' tables, when they do not fit in shared memory
  Format format;
  u32 aligned;  // every row starts on a multiple of four logits
  u32 vocabulary, padding;
};

struct Batch {
  Shape shape;
  Slots all;
  Source source;
  const u32* drafts;
  const int* parents;  // of each draft, or null if they form a chain
  Matrix<const float> draft_probabilities;
  Matrix<float> distributions;
  Matrix<u32> kept;
  Matrix<Deduction> deductions;
  u32* tokens;
  u32* accepted;
  u32* paths;
  Outcome* outcomes;
  Key* leaders;
  Ledger* ledger;
  u32 report, top_n;  // for the requests that have no report of their own
  u32 advance;
  u32 max_drafts;
  u64 padding;
};
