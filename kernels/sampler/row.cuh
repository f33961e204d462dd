// Reading a row of logits, with its mask and its request's edits applied on the way. Rust twin:
// memra_sampler::cpu::editor.
#pragma once
#include "edit.cuh"

constexpr u32 NO_CHUNK = LAST_ID;

INLINE u32 highest_bit(u32 bits) { return 31 - __clz(bits); }
INLINE u32 without_lowest(u32 bits) { return bits & bits - 1; }

extern __shared__ __align__(16) Summary shared_table[];

// The row that a team reads.
struct Row {
  Team team;
  Logits logits;
  // This block's copy of every chunk's summary. Room for a running mass for each chunk follows it,
  // and then the summaries of the raw row.
  Summary* table;
  Scale scale;
  Key ceiling;  // a filter has dropped the tokens above it
  const u32* mask;
  const u32* marks;
  const Count* counts;
  bool masked, counted, deducted, biased_or_drafted;  // which edits apply
  bool spilled;

  // Row `index` as the model gave it, at temperature 1.
  static INLINE Row of(const Source& source, Team team, u32 index) {
    Row row{team, {source.logits.row(index), source.vocabulary, source.format, !!source.aligned}};
    row.spilled = source.spill;
    row.table = row.spilled ? source.spill + blockIdx.x * row.table_stride() : shared_table;
    row.scale.per_logit = LOG2_E;
    return row;
  }

  INLINE bool marked() const { return counted || biased_or_drafted; }
  INLINE u32 chunks() const { return (logits.vocabulary + CHUNK - 1) / CHUNK; }
  INLINE u32 table_size() const { return (chunks() + 31) / 32 * 32; }
  INLINE u64 table_stride() const { return 3 * table_size(); }

  // A place in this block's table, as it is in a member's.
  template <class T>
  INLINE T* in_table_of(u32 member, T* mine) const {
    static_assert(sizeof(T) == sizeof(Summary));
    return spilled ? mine + (int(member) - int(team.rank())) * (long long)table_stride()
                   : team.of(member, mine);
  }

  // Reading a chunk has three stages, so that no load is waited for in the stage that makes it:
  // the chunk's flags, then its logits and the counts that the flags point to, then the edits.
  // The flags are the words of its mask in the first 16 lanes, and of its marks in the rest.
  INLINE void fetch_flags(u32& flags, u32 chunk) const {
    const u32 word = chunk * (CHUNK / 32) + lane() % 16;
    const u32 words = lane() < 16 ? (masked ? (logits.vocabulary + 31) / 32 : 0)
                                  : (marked() ? chunks() * (CHUNK / 32) : 0);
    load_if(word < words, flags, (lane() < 16 ? mask : marks) + word);
  }

  template <u32 STEP>
  INLINE void fetch_edits(Stored& stored, u32 chunk, u32 flags) const {
    stored.allowed = masked ? own_bits<STEP>(flags) : 0xFFFF;
    if (!marked()) return;
    u32 bits = own_marks<STEP>(flags);
    ROLLED for (u32 at = 0; biased_or_drafted && at < edits.depth; at++)
      if (edits.path[at] < logits.vocabulary) bits |= bit_of<STEP>(edits.path[at], chunk);
    stored.marked = bits &= stored.allowed;
    UNROLL for (Count& count : stored.counts) {
      const u32 id = first_token<STEP>(chunk) + offset_of<STEP>(highest_bit(bits & -bits));
      load_if(counted && bits, count, counts + id);
      bits = without_lowest(bits);
    }
  }

  template <u32 STEP>
  INLINE Stored fetch(u32 chunk, u32 flags) const {
    Stored stored = fetch_logits<STEP>(logits, chunk);
    fetch_edits<STEP>(stored, chunk, flags);
    return stored;
  }

  // The comparisons change nothing. They make the wait for the load happen here. Put off to where
  // the count is used, it would also be a wait for the next chunk's logits, for every token.
  INLINE Count read_count(u32 id) const {
    const Count count = global(counts)[id];
    return {max(count.seen, count.generated), min(count.seen, count.generated)};
  }

  template <u32 STEP>
  INLINE void edit(Tile<STEP>& tile, const Stored& stored, u32 chunk) const {
    ROLLED for (u32 bits = marked() ? stored.marked : 0, done = 0; bits; done++) {
      const u32 bit = bits & -bits, at = highest_bit(bit);
      Count count = done ? stored.counts[1] : stored.counts[0];
      if (done >= 2 && counted) count = read_count(tile.id(at));
      float logit = tile.at(at);
      if (biased_or_drafted) {
        logit = add_bias(logit, find_bias(edits.biases, request.biases, tile.id(at)));
        if (edits.depth && counted) count = count_after_drafts(count, tile.id(at));
      }
      logit = penalise(logit, count);
      UNROLL for (u32 i = 0; i < 16; i++) tile.x[i] = bit >> i & 1 ? logit : tile.x[i];
      bits ^= bit;
    }
    if (deducted && has_deductions(chunk)) apply_deductions(tile, chunk);
    if (masked) {
      UNROLL for (u32 i = 0; i < 16; i++)
        tile.x[i] = stored.allowed >> i & 1 ? tile.x[i] : -INFINITY;
    }
  }

  template <u32 STEP>
  INLINE Tile<STEP> process(const Stored& stored, u32 chunk) const {
    Tile<STEP> tile = decode<STEP>(stored, logits.format, chunk);
    edit(tile, stored, chunk);
    return tile;
  }

  template <u32 STEP>
  INLINE Tile<STEP> load(u32 chunk) const {
    u32 flags = 0;
    fetch_flags(flags, chunk);
    return process<STEP>(fetch<STEP>(chunk, flags), chunk);
  }

  // Shows the team's warps every chunk that reaches `floor`. The last chunks come first, because
  // they are the likeliest to be in cache still.
  template <class Visit>
  INLINE void sweep(float floor, Visit visit) const {
    const u32 stride = team.warps();
    ROLLED for (u32 base = team.warp(); base < chunks(); base += 32 * stride) {
      const u32 mine = base + lane() * stride;
      u32 wanted = __ballot_sync(ALL_LANES, mine < chunks() && table[mine].top >= floor);
      auto last_wanted = [&] { return wanted ? base + highest_bit(wanted) * stride : NO_CHUNK; };
      u32 flags = 0;
      fetch_flags(flags, last_wanted());
      Stored ahead{};
      ROLLED for (u32 next = NO_CHUNK; wanted || next != NO_CHUNK;) {
        const Stored stored = ahead;
        const u32 chunk = next;
        next = last_wanted();
        if (wanted) {
          wanted ^= 1u << highest_bit(wanted);
          // The shuffle changes nothing. It makes the wait for the flags come before the next
          // loads, which would otherwise be waited for with them.
          flags = __shfl_sync(ALL_LANES, flags, lane());
          ahead = fetch<128>(next, flags);
          fetch_flags(flags, last_wanted());
        }
        if (chunk != NO_CHUNK) visit(process<128>(stored, chunk));
      }
    }
  }
};

// The row, for the functions that are called and not inlined. As an argument it would go through
// each thread's stack, which a cluster barrier evicts from the first-level cache.
static __shared__ Row current;

// The whole block calls it.
INLINE void make_current(const Row& row) {
  __syncthreads();
  if (threadIdx.x == 0) current = row;
  __syncthreads();
}

// Calls `visit(logit, key)` in some thread for each token from the ceiling down to `floor`.
template <class Visit>
INLINE void each_token(const Row& row, Key floor, Visit visit) {
  const float lowest = logit_of(floor);
  row.sweep(lowest, [&](const Coalesced& tile) {
    u32 near = tile.those([&](float logit) { return logit >= lowest; });
    ROLLED for (; near; near &= near - 1) {
      const u32 at = __ffs(near) - 1;
      const Key key = key_of(tile.at(at), tile.id(at));
      if (key >= floor && key <= row.ceiling) visit(logit_of(key), key);
    }
  });
}
