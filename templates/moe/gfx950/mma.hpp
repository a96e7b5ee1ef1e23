// One wave's products of row tiles and panels of weights. Weights go straight to registers.
#pragma once

#include "../../_device/loops.hpp"
#include "../../_device/matmul/gfx950/weights.hpp"
#include "format.hpp"

namespace ws::moe {

// An expert's weights are kPanels matrices of kColumns x kElems (gate and up, or w2 alone), and a
// wave takes the same panel of each. A panel is two column tiles of 16.
// Only the first kLiveElems of a row are read. If kInterleaved, two matrices alternate 16 rows.
template <Problem kProblem, int kPanels, int kColumns, int kElems, int kLiveElems,
          bool kInterleaved = false>
struct PanelMma {
  static constexpr int kColTiles = 2 * kPanels;
  static constexpr u32 kExpertRows = kPanels * kColumns;
  static constexpr bool kShuffled = kProblem.layout == Layout::shuffled;
  static constexpr bool kFp8 = kProblem.w_dtype == Dtype::fp8_e4m3;
  using Format = moe::Format<kProblem>;
  static constexpr u32 kLiveBlocks = kLiveElems / quant::kBlockElems;
  static constexpr auto kFormat = kFp8 ? matmul::Format::fp8 : matmul::Format::mxfp4;

  struct Shape : matmul::WaveShape<kLiveElems, kColTiles, kFp8 ? 1 : 2, 1, 1, kFormat> {
    static constexpr int kRowBlocks = kElems / quant::kBlockElems;
    // So that shuffled scales come four at a time whatever K is. `clip_scales` makes up for it.
    static constexpr int kBlocks = ceil_div(kLiveBlocks, kKTileBlocks) * kKTileBlocks;
  };
  using Scales = matmul::Scales<kProblem.layout, Shape::kRowBlocks, kFormat, kFp8 ? 128 : 1>;
  // Weights stay out of L1, which the rows need. Plain ones cannot: two loads share each line.
  static constexpr Cache kCache = kShuffled ? Cache::kReadOnce : Cache::kKeep;
  using Reader = matmul::WeightReader<Shape, kProblem.layout, kCache, kPanels>;
  using Panels = typename Reader::Fetched;  // One K tile of them.

  // One row tile's accumulators. Element e of [tile_of(m, half)] belongs to matrix m, where it is
  // in row lane_row() and column lane_column(half) + e of the panel.
  using Accumulators = f32x4[kColTiles];

  static constexpr int tile_of(int m, int half) {
    return kInterleaved ? 2 * half + m : 2 * m + half;
  }

  // Unless it is `wanted`, this gives zeros and touches no memory.
  static WS_DEVICE Panels fetch(const Weights& weights, u32 expert, u32 panel, u32 k_tile,
                                bool wanted) {
    constexpr u32 kMultiple = kShuffled ? quant::kScaleTileBlocks : 1;
    constexpr u64 kRowScales = ceil_div(Shape::kRowBlocks, kMultiple) * kMultiple;
    const u64 first_row = expert * kExpertRows;
    const u64 first_scale =
        kFp8 ? first_row / 128 * (kElems / 128 * sizeof(float)) : first_row * kRowScales;
    const u32 rows = wanted ? kExpertRows : 0;
    const Reader reader(
        weights.codes + first_row * (kElems >> !kFp8), Scales(weights.scales + first_scale, rows),
        rows, panel * kPanelColumns * (1 + kInterleaved), kInterleaved ? kPanelColumns : kColumns);
    return reader.fetch(k_tile);
  }

  // A lane's scales for a K tile's second step come with those of its first, even from past the end
  // of K, where they may be NaN. Doing this in `fetch` would wait for the load.
  static WS_DEVICE void clip_scales(Panels& panels, bool is_last) {
    if constexpr (!kFp8 && kShuffled && kLiveBlocks % kKTileBlocks > 0) {
      const bool exists = !is_last || 4 + lane_quarter() < kLiveBlocks % kKTileBlocks;
      unrolled<kColTiles>([&](int tile) { panels.scales[tile][1] &= exists ? ~0u : 0xFFFF; });
    }
  }

  // The biases that go with a lane's accumulators. Zeros if there are none.
  static WS_DEVICE void fetch_bias(const Weights& weights, u32 expert, u32 panel,
                                   Accumulators& bias) {
    const Buffer all(weights.bias + expert * kExpertRows, weights.bias ? 4 * kExpertRows : 0);
#pragma unroll
    for (int col = 0; col < kColTiles; ++col) {
      const u32 column = col / 2 * kColumns + panel * kPanelColumns + lane_column(col % 2);
      bias[tile_of(col / 2, col % 2)] = kProblem.bias ? all.load<f32x4>(4 * column) : f32x4(0);
    }
  }

  // Multiplies a lane's chunks kFirst up to kEnd of one K tile, for kRowTiles row tiles, whose rows
  // are `operand_of(tile, chunk)`. `finish` must come before any other use of the accumulators.
  template <int kRowTiles, int kFirst = 0, int kEnd = kLaneChunks<kProblem>, class OperandOf>
  static WS_DEVICE void multiply(const Panels& panels, OperandOf operand_of, Accumulators* acc) {
    constexpr int kChunks = Format::kMfmaChunks;
    unrolled<kEnd / kChunks, kFirst / kChunks>([&](auto round) {
      constexpr int kChunk = round * kChunks;
      if (kChunk > kFirst) separate_rounds<kRowTiles>(acc);
#pragma unroll
      for (int tile = 0; tile < kRowTiles; ++tile) {
        const Operand rows[] = {operand_of(tile, kChunk), operand_of(tile, kChunk + kChunks - 1)};
        Format::template add<kChunk>(panels, rows, acc[tile]);
      }
    });
    // Otherwise the MFMAs sink below the next loads, which then need registers of their own.
    pin_all<kRowTiles>(acc);
  }

  // Waits out the MFMAs. Pinning keeps every later use of the accumulators below the wait.
  template <int kRowTiles>
  static WS_DEVICE void finish(Accumulators* acc) {
    wait_states<Format::kPasses ? Format::kPasses + 4 : 0>();  // As `wait_for_mfma`, of any length.
    keep_order();  // Later work that rose above the wait could overwrite an MFMA's C too soon.
    pin_all<kRowTiles>(acc);
  }

 private:
  template <int kRowTiles>
  static WS_DEVICE void pin_all(Accumulators* acc) {
#pragma unroll
    for (int i = 0; i < kRowTiles * kColTiles; ++i) pin(acc[i / kColTiles][i % kColTiles]);
  }

  // Stands between two rounds of one MFMA for each accumulator. An MFMA needs kPasses + 2 wait
  // states after one that wrote part of its C (ISA 7.6), and the ISA does not say that a later
  // writer lifts that. clang pads only for the latest, and may move an accumulator onto half of the
  // registers that an earlier one has left. A whole round and two of these gaps then make them up.
  template <int kRowTiles>
  static WS_DEVICE void separate_rounds(Accumulators* acc) {
    pin_all<kRowTiles>(acc);
    wait_states<(Format::kPasses + 2 - kRowTiles * kColTiles) / 2>();
    pin_all<kRowTiles>(acc);
  }
};

}  // namespace ws::moe
