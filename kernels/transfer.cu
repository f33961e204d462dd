// The checked transfer: moves a list of pieces and sums each page on the way.
// Rust twin: memra-pinned/src/transfer/twin.rs.
// Loaded by: memra-pinned

#include "checksum.cuh"

using checksum::WordKeys;

// `rows` runs of `run` bytes. Mirrors `Entry` in memra-pinned/src/transfer/piece.rs.
struct alignas(16) Piece {
  uint64_t from;
  uint64_t to;  // 0 sums without copying
  uint64_t position;
  uint32_t page;
  uint32_t run;
  uint32_t rows;
  uint32_t from_stride;
  uint32_t to_stride;
  uint32_t position_stride;
};

struct Arguments {
  const Piece* pieces;
  unsigned long long* sums;
  uint64_t count;
};

// These two mirror memra-pinned/src/transfer/grid.rs.
struct alignas(16) Column {
  uint64_t from_base, from_step, to_base, to_step, position, bytes;
};

struct alignas(16) Row {
  uint64_t from, to, page, unused[3];
};

// A piece for each column of each row. Both lists are in device memory.
struct Grid {
  const Column* columns;
  const Row* rows;
  unsigned long long* sums;
  uint32_t column_count;
  uint32_t row_count;
};

constexpr int WARP = 32;
// Loads that each lane has in flight. A warp then covers 4 KiB per round trip over the link.
constexpr int DEPTH = 8;

// The list is in host memory, so one lane reads each word of a piece and the warp shares them.
__device__ inline uint32_t fetch_word(const Arguments& arguments, uint64_t index, int lane) {
  bool wanted = index < arguments.count && lane < sizeof(Piece) / 4;
  return wanted ? __ldcv(reinterpret_cast<const uint32_t*>(arguments.pieces + index) + lane) : 0;
}

__device__ inline Piece share_words(uint32_t mine) {
  auto word = [&](int lane) { return __shfl_sync(~0u, mine, lane); };
  auto pair = [&](int lane) { return word(lane) | uint64_t(word(lane + 1)) << 32; };
  return {pair(0), pair(2), pair(4), word(6), word(7), word(8), word(9), word(10), word(11)};
}

// Moves a piece in units of `Unit`, and returns this lane's share of its sum.
template <typename Unit, bool STRIDED>
__device__ inline uint64_t move_units(const Piece& piece, int lane, const WordKeys& keys) {
  const uint32_t bytes = piece.run * piece.rows;
  // Where byte `at` of the piece lies on a side whose rows are `stride` apart.
  auto offset = [&](uint32_t at, uint32_t stride) -> uint64_t {
    return STRIDED ? uint64_t(at / piece.run) * stride + at % piece.run : at;
  };
  constexpr uint32_t STEP = WARP * sizeof(Unit);
  uint64_t sum = 0;
  for (uint32_t first = lane * sizeof(Unit); first < bytes; first += DEPTH * STEP) {
    Unit values[DEPTH];
#pragma unroll
    for (int i = 0; i < DEPTH; i++) {
      uint32_t at = first + i * STEP;
      if (at < bytes) values[i] = __ldcg(reinterpret_cast<const Unit*>(piece.from + offset(at, piece.from_stride)));
    }
#pragma unroll
    for (int i = 0; i < DEPTH; i++) {
      uint32_t at = first + i * STEP;
      if (at >= bytes) break;
      if (piece.to) __stcg(reinterpret_cast<Unit*>(piece.to + offset(at, piece.to_stride)), values[i]);
      sum += checksum::term(values[i], piece.position + offset(at, piece.position_stride), keys);
    }
  }
  return sum;
}

// Uses the widest unit that every address, length and stride of the piece allows.
__device__ inline uint64_t move_piece(const Piece& piece, int lane, const WordKeys& keys) {
  uint32_t low_bits = piece.from | piece.to | piece.position | piece.run | piece.from_stride | piece.to_stride |
                      piece.position_stride;
  if (low_bits % 16 == 0) {
    return piece.rows == 1 ? move_units<uint4, false>(piece, lane, keys) : move_units<uint4, true>(piece, lane, keys);
  }
  return low_bits % 4 == 0 ? move_units<uint32_t, true>(piece, lane, keys) : move_units<uint8_t, true>(piece, lane, keys);
}

// One warp to a piece. Each warp asks for its next piece before it moves the current one.
extern "C" __global__ void __launch_bounds__(512) checked_transfer(Arguments arguments) {
  __shared__ WordKeys keys;
  const int lane = threadIdx.x % WARP;
  const uint64_t warps = gridDim.x * (blockDim.x / WARP);
  uint64_t index = threadIdx.x / WARP * gridDim.x + blockIdx.x;
  uint32_t next = fetch_word(arguments, index, lane);
  keys.fill();
  for (; index < arguments.count; index += warps) {
    Piece piece = share_words(next);
    next = fetch_word(arguments, index + warps, lane);
    uint64_t sum = checksum::warp_total(move_piece(piece, lane, keys));
    if (lane == 0) atomicAdd(arguments.sums + piece.page, sum);
  }
}

__device__ inline Piece cell(const Column& column, const Row& row) {
  return {column.from_base + column.from_step * row.from, column.to_base + column.to_step * row.to,
          column.position, uint32_t(row.page), uint32_t(column.bytes), 1, 0, 0, 0};
}

// One warp to a cell.
extern "C" __global__ void __launch_bounds__(128) checked_grid(Grid grid) {
  __shared__ WordKeys keys;
  keys.fill();
  const int lane = threadIdx.x % WARP;
  const uint32_t index = blockIdx.x * (blockDim.x / WARP) + threadIdx.x / WARP;
  if (index / grid.column_count >= grid.row_count) return;
  Piece piece = cell(grid.columns[index % grid.column_count], grid.rows[index / grid.column_count]);
  uint64_t sum = checksum::warp_total(move_piece(piece, lane, keys));
  if (lane == 0) atomicAdd(grid.sums + piece.page, sum);
}
