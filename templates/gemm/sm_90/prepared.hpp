// The GEMM in two launches: one prepares the activations, and the other multiplies.
#pragma once

#include "../../_device/matmul/sm_90/prepared_loop.hpp"
#include "../linear.hpp"
#include "epilogue.hpp"

namespace ws::gemm {

template <Problem kProblem>
WS_DEVICE void prepare(const Operand& a, u32 m, u8* prepared) {
  constexpr bool kQuantizes = kProblem.a_dtype < Dtype::mxfp4 && kProblem.a_format < Format::bf16;
  constexpr int kWaves = kPrepareThreads / kWaveLanes;
  constexpr Tiling kTiling{.rows = kHalfRows,
                           .cols = kWaves * kTileRows,
                           .waves = kWaves,
                           .slices = 1,
                           .steps = kWaves,
                           .stages = 1,
                           .splits = 1,
                           .fused = kQuantizes};
  using S = Shape<kProblem.k, kTiling, kProblem.a_format, kProblem.b_format>;
  const auto make_reader = [&](u32 first_row, u32 rows) {
    return read_activations<S, kProblem, kProblem.layout>(a, first_row, rows);
  };
  prepare_rows<S, kPrepareLdsBytes>(make_reader, m, {prepared, m});
}

// The output tiles of one workgroup, which takes every so many of them. They are numbered down each
// column of a band, so that those in progress together share both operands in L2. Unless it is
// persistent, the grid has a workgroup or a cluster for every tile.
template <class S, int kN>
class TileSequence {
  static constexpr u32 kAcross = ceil_div(kN, S::kCols);

 public:
  u32 first_row, first_col;

  WS_DEVICE explicit TileSequence(u32 m) : all_down_(ceil_div(m, S::kRows)) { locate(); }

  WS_DEVICE bool exists() const { return number_ < all_down_ * kAcross; }

  WS_DEVICE void advance() {
    number_ += workgroups_x() / S::kSplits;
    if (S::kPersistent && exists()) locate();
  }

 private:
  WS_DEVICE void locate() {
    const u32 top = number_ / (S::kBand * kAcross) * S::kBand;
    const u32 band = smaller<u32>(all_down_ - top, S::kBand), in_band = number_ - top * kAcross;
    const u32 across = band == S::kBand ? in_band / S::kBand : in_band / band;
    first_row = (top + in_band - across * band) * S::kRows;
    first_col = across * S::kCols;
  }

  u32 all_down_;
  u32 number_ = workgroup_x() / S::kSplits;
};

// Writes 16-bit output in whole lines. A warpgroup transposes 16 rows of its columns at a time, in
// two buffers of LDS that take turns, so that each turn needs one barrier.
template <class S, Dtype kDtype>
struct alignas(1024) OutputStage {
  static constexpr u32 kChunks = kWarpgroupWaves * S::kWaveCols / 8;  // In a row.
  static_assert(S::kRows % kTileRows == 0 && kBytesOf<kDtype> == 2);

  u32x4 chunks[S::kWaves / kWarpgroupWaves][2][kTileRows][kChunks + 1];  // Padded over the banks.

  WS_DEVICE void write(const Accumulators<S>& acc, const Writer<S, kDtype>& to) {
    const u32 group = wave_index() / kWarpgroupWaves, thread = thread_index() % kWarpgroupThreads;
    const u32 row = thread / 8, col = (group * kChunks + thread % 8) * 8;
    u8* out = to.out.address(row * to.stride + 2 * col);
    u32x4* own = &chunks[group][0][lane_index() / 16 * kHalfRows + lane_index() % 8]
                        [wave_index() % kWarpgroupWaves * 2 * S::kColTiles + lane_index() / 8 % 2];
    if (S::kRowTiles % 2) wait_at_barrier(kFirstGroupBarrier + group, kWarpgroupThreads);
#pragma unroll
    for (int turn = 0; turn < S::kRowTiles; ++turn) {
#pragma unroll
      for (int tile = 0; tile < S::kColTiles; ++tile) {
        const f32x4* sums = &acc[tile][2 * turn];
        stmatrix_x4_trans(own + turn % 2 * kTileRows * (kChunks + 1) + 2 * tile,
                          join(Floats<kDtype>::pack(sums[0]), Floats<kDtype>::pack(sums[1])));
      }
      wait_at_barrier(kFirstGroupBarrier + group, kWarpgroupThreads);
#pragma unroll
      for (int line = 0; line < S::kColTiles; ++line) {
        const u32x4 values = load<u32x4>(&chunks[group][turn % 2][row][8 * line + thread % 8]);
        const bool exists = turn * kTileRows + row < to.rows && col + 64 * line < to.cols;
        if (exists) store(out + 128 * line, values);
      }
      out += kTileRows * to.stride;
    }
  }
};

// Where the accumulators need it, the producers give their registers to the consumers.
template <class S>
struct RegisterShares {
  static constexpr int kGroups = S::kWaves / kWarpgroupWaves;
  static constexpr int kAtLaunch = 512 / (kGroups + 1) / 8 * 8;
  static constexpr int kProducer = kGroups == 2 ? 40 : 32;
  static constexpr int kConsumer = kAtLaunch + (kAtLaunch - kProducer) / kGroups / 8 * 8;
  static constexpr int kSums = 4 * kRowHalves<S> * (S::kColTiles + kMultipliesFp8<S>);
  static constexpr bool kMoves = kGroups > 1 && kSums + 80 > kAtLaunch;
};

template <class S, Problem kProblem>
struct StagedLds {
  Stages<S> stages;
  OutputStage<S, kProblem.out_dtype> output;
};

template <class S, Problem kProblem>
constexpr int prepared_lds_bytes() {
  if constexpr (S::kStaged) return sizeof(StagedLds<S, kProblem>);
  else return SplitK<S>::kLdsBytes;
}

template <class S, Problem kProblem>
WS_DEVICE void multiply_tiles(const u8* a, const Operand& b, u32 m, const Output& out) {
  using Weights = WeightReader<S, kProblem.layout, Cache::kKeep, 1>;
  using Tiles = TileSequence<S, kProblem.n>;
  using Registers = RegisterShares<S>;

  Tiles tile(m);
  const u32 split = workgroup_x() % S::kSplits;
  const Weights weights(b.data, {b.scales, kProblem.n, b.scale_row_stride, b.scale_block_stride},
                        kProblem.n, tile.first_col + S::first_wave_col());
  PreparedLoop<S, Weights, Tiles> loop(weights, tile, split);
  const SplitK<S> split_k(out.workspace, 0, split, 0);

  if (is_producer<S>()) {
    if constexpr (Registers::kMoves) lower_registers<Registers::kProducer>();
    if (thread_index() == S::kThreads) loop.produce({a, m}, m);
    sync_wave();
    if (S::kSplits > 1) Mailbox::meet();
  } else {
    if constexpr (Registers::kMoves) raise_registers<Registers::kConsumer>();
    do {
      Accumulators<S> accumulators;
      Bias<S, kProblem>(out.bias, tile.first_col + S::first_wave_col(), split).start(accumulators);
      loop.consume(tile, accumulators);

      const u64 corner =
          u64(tile.first_row) * out.stride + tile.first_col * kBytesOf<kProblem.out_dtype>;
      const Writer<S, kProblem.out_dtype> writer{
          Buffer(out.data + corner, kOutOfBounds), out.stride,
          smaller<u32>(m - tile.first_row, S::kRows), kProblem.n - tile.first_col};
      if constexpr (S::kStaged) {
        shared_memory<StagedLds<S, kProblem>>().output.write(accumulators, writer);
      } else {
        Totals<S> totals(accumulators, shared_memory<typename Totals<S>::Exchange>(), 0);
        if (S::kSplits == 1 || split_k.reduce(totals)) writer.write(totals);
      }
      tile.advance();
    } while (S::kPersistent && tile.exists());
  }
}

// `a` is what `prepare` left, and `rows` is the tiling's own or its `short_rows`.
template <Problem kProblem, PreparedTiling kTiling>
WS_DEVICE void linear(const Operand& a, const Operand& b, u32 m, u32 rows, const Output& out) {
  constexpr Format kA = kProblem.a_format, kB = kProblem.b_format;
  using Tall = PreparedShape<kProblem.k, kTiling, kTiling.rows, kA, kB>;
  using Short = PreparedShape<kProblem.k, kTiling, kTiling.short_rows, kA, kB>;
  static_assert(prepared_lds_bytes<Tall, kProblem>() == kTiling.lds, "the plan's LDS");
  const bool is_tall = Short::kRows == Tall::kRows || rows == Tall::kRows;
  if (is_tall) multiply_tiles<Tall, kProblem>(a.data, b, m, out);
  else multiply_tiles<Short, kProblem>(a.data, b, m, out);
}

}  // namespace ws::gemm
