// A wave's accumulators: adding a K tile to them, and adding up the slices at the end.
#pragma once

#include "../../loops.hpp"
#include "product.hpp"
#include "stage.hpp"

namespace ws::matmul {

// Element e of [r][c] is row 16r + lane_row() of the workgroup, in column 16c + 4 lane_block() + e
// of the wave. It covers this wave's slice of K.
template <class S>
using Accumulators = f32x4[S::kRowTiles][S::kColTiles];

// Pins some row tiles' MFMAs here. The compiler would sink them past the next branch, and keep
// their operands in registers until then.
template <class S>
WS_DEVICE void pin_row_tiles(Accumulators<S>& acc, int first_row_tile, int end_row_tile) {
#pragma unroll
  for (int tile = first_row_tile * S::kColTiles; tile < end_row_tile * S::kColTiles; ++tile) {
    pin(acc[tile / S::kColTiles][tile % S::kColTiles]);
  }
}

// Adds one K tile's products, reading each row tile from LDS two ahead of its MFMAs. `halfway` is
// other work, which overlaps the first half's MFMAs.
template <class S, class Weights, class Halfway>
WS_DEVICE void multiply(const Stage<S>& stage, const Weights& weights, Accumulators<S>& acc,
                        Halfway halfway) {
  constexpr int kAhead = smaller(2, S::kRowTiles);
  constexpr int kHalf = ceil_div(S::kRowTiles, 2);
  typename Stage<S>::Fetched rows;
#pragma unroll
  for (int tile = 0; tile < kAhead; ++tile) stage.read(tile, rows);
  unrolled<S::kRowTiles>([&](auto tile) {
    if constexpr (tile + kAhead < S::kRowTiles) stage.read(tile + kAhead, rows);
    keep_order();
    Product<S::kA>::template add<tile, S::kSteps>(rows, weights, acc[tile], [](int) {});
    keep_order();
    if constexpr (tile + 1 == kHalf) {
      pin_row_tiles<S>(acc, 0, kHalf);
      [[clang::always_inline]] halfway();
    }
  });
  pin_row_tiles<S>(acc, kHalf, S::kRowTiles);
}

// Adds up the slices through LDS, in a fixed order. The waves that share columns take their 16 x 16
// tiles round-robin, kPasses each, and in runs of two if there are enough, which makes wider
// stores. With one slice these are the wave's accumulators, at no cost.
template <class S>
struct Totals {
  using Accumulators = matmul::Accumulators<S>;
  static constexpr int kTiles = S::kRowTiles * S::kColTiles;
  static constexpr int kRun = S::kColTiles % 2 == 0 && kTiles >= 2 * S::kSlices ? 2 : 1;
  static constexpr int kPasses = kRun * ceil_div(kTiles, kRun* S::kSlices);
  using Exchange = f32x4[S::kSlices > 1 ? S::kWaves * kTiles * kWaveLanes : 0];

  f32x4 values[kPasses];

  WS_DEVICE Totals(const Accumulators& acc, Exchange& exchange, u32 rows) {
    const auto slot = [&](u32 wave, u32 tile) -> f32x4& {
      return exchange[(wave * kTiles + tile) * kWaveLanes + lane_index()];
    };
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      if (S::kSlices > 1 && !S::has_row_tile(tile / S::kColTiles, rows)) break;
      (S::kSlices > 1 ? slot(wave_index(), tile) : values[tile]) =
          acc[tile / S::kColTiles][tile % S::kColTiles];
    }
    if constexpr (S::kSlices > 1) {
      sync_workgroup();
      const u32 first_wave = wave_index() - S::slice();
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        if (!is_needed(pass, rows)) break;
        values[pass] = 0;
        if (!has(pass)) continue;
        values[pass] = slot(first_wave, tile(pass));
#pragma unroll
        for (int slice = 1; slice < S::kSlices; ++slice) {
          values[pass] += slot(first_wave + slice, tile(pass));
        }
      }
    }
  }

  static constexpr int first_tile(int pass) {
    return pass / kRun * kRun * S::kSlices + pass % kRun;
  }
  static WS_DEVICE u32 tile(int pass) { return first_tile(pass) + kRun * S::slice(); }
  static WS_DEVICE bool has(int pass) {
    return first_tile(pass) + kRun * (S::kSlices - 1) < kTiles || tile(pass) < kTiles;
  }

  // Whether any slice's tile of this pass, and so of any later one, has some of the `rows` rows.
  static WS_DEVICE bool is_needed(int pass, u32 rows) {
    return S::has_row_tile(first_tile(pass) / S::kColTiles, rows);
  }

  // Within the workgroup: this lane's row, and the first of the tile's 16 columns.
  static WS_DEVICE u32 row(int pass) { return tile(pass) / S::kColTiles * kTileRows + lane_row(); }
  static WS_DEVICE u32 first_col(int pass) {
    return S::first_wave_col() + tile(pass) % S::kColTiles * kTileRows;
  }
  static WS_DEVICE u32 col(int pass) { return first_col(pass) + 4 * lane_block(); }
};

}  // namespace ws::matmul
