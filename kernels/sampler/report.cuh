// What a row tells beside its token: log-probabilities, its distribution and the tokens it kept.
// Rust twin: memra_sampler::cpu::engine.
#pragma once
#include "select.cuh"
#include "survey.cuh"

// Writes the first `ranked` tokens of the list, padded with zeros.
INLINE void write_leaders(u32 ranked, u32 top_n, Key* leaders) {
  ROLLED for (u32 i = lane(); warp() == 0 && i < top_n; i += 32)
    leaders[i] = i < ranked ? shortlist::ranked[i] : 0;
}

// Lists the current row's first tokens that reach `floor`. Its team is the leader alone.
CALLED void list_leaders(Key floor, u32 top_n, Key* leaders) {
  write_leaders(rank_first(top_n, floor), top_n, leaders);
}

// The leader makes each report without the other members.
INLINE void report_processed(Cut cut, u32 top_n, Outcome* outcome, Key* leaders) {
  Row row = current;
  if (threadIdx.x == 0) outcome->normaliser = {row.scale, cut.mass};
  if (top_n == 0) return;
  row.team = Team::alone();
  make_current(row);
  list_leaders(cut.key, top_n, leaders);
}

INLINE void report_raw(const Source& source, u32 index, u32 top_n, Outcome* outcome, Key* leaders) {
  Row raw = Row::of(source, Team::alone(), index);
  raw.table += 2 * raw.table_size();
  const bool valid = find_top(raw) == Fault::None;
  // The last warp is the least likely to have a part in the listing.
  if (warp() == warps() - 1) {
    const u64 total = valid ? total_mass(raw) : 0;
    if (lane() == 0) outcome->normaliser = {valid ? raw.scale : Scale{}, total};
  }
  if (!valid || top_n == 0) return write_leaders(0, top_n, leaders);
  // This is `list_leaders` with the edits compiled out, until ties overflow the list.
  shortlist::group_chunks(raw, top_n);
  if (u32 ranked = shortlist::try_rank(raw, shortlist::floor(top_n), raw.ceiling, top_n, false))
    return write_leaders(ranked, top_n, leaders);
  make_current(raw);
  list_leaders(LOWEST_KEY, top_n, leaders);
}

// Writes each token's probability and a bit for each kept token, where the pointers are not null.
// A cut with no mass stands for a row that failed, which is not read and gets zeros.
CALLED void write_kept(Cut cut, float* probabilities, u32* bits) {
  const Row& row = current;
  const u32 vocabulary = row.logits.vocabulary;
  const float total = __ull2float_rn(cut.mass);
  ROLLED for (u32 chunk = row.team.warp(); chunk < row.chunks(); chunk += row.team.warps()) {
    Coalesced tile{{}, first_token<128>(chunk)};
    if (cut.mass) tile = row.load<128>(chunk);
    u32 kept = 0;
    UNROLL for (u32 i = 0; i < 16; i++) {
      const Key key = key_of(tile.x[i], tile.id(i));
      kept |= u32(cut.mass && key >= cut.key && key <= row.ceiling) << i;
    }
    if (probabilities) {
      UNROLL for (u32 i = 0; i < 16; i++) {
        const float mass = __ull2float_rn(row.scale.mass(tile.x[i]));
        const float share = kept >> i & 1 ? __fdiv_rn(mass, total) : 0.0f;
        if (tile.id(i) < vocabulary) probabilities[tile.id(i)] = share;
      }
    }
    if (bits) {
      // Eight lanes' runs of four make a word.
      UNROLL for (u32 i = 0; i < 16; i += 4) {
        u32 word = (kept >> i & 15) << lane() % 8 * 4;
        UNROLL for (u32 d = 1; d < 8; d *= 2) word |= __shfl_xor_sync(ALL_LANES, word, d);
        if (lane() % 8 == 0 && tile.id(i) < vocabulary) bits[tile.id(i) / 32] = word;
      }
    }
  }
}
