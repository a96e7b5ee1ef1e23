// A wave's accumulators, and adding up the slices at the end.
#pragma once

#include "stage.hpp"

namespace ws::matmul {

// The weights are the A operand, so that 8 rows fill an instruction. Element e of [c][h] is row
// 8h + 2 lane_quarter() + e % 2 of the workgroup, in column 16c + tile_col(e / 2) of the wave. It
// covers this wave's slice of K.
template <class S>
using Accumulators = f32x4[S::kColTiles][kRowHalves<S>];

// Named barriers: 1 is for all consumers, and each of their warpgroups has one from here on.
constexpr u32 kFirstGroupBarrier = 2;

// Waits for all wgmmas, after which the stage is free and the accumulators can be read.
template <class S>
WS_DEVICE void finish_products(Accumulators<S>& acc) {
  wgmma_wait_group<0>();
#pragma unroll
  for (auto& tile : acc) hold_registers(tile);
}

// Adds up the slices through LDS, in a fixed order. The waves that share columns each take a run of
// *fragments*, of 8 rows by 16 columns. With one slice these are the wave's accumulators.
template <class S>
struct Totals {
  using Accumulators = matmul::Accumulators<S>;
  static constexpr int kFragments = S::kColTiles * kRowHalves<S>;
  static constexpr int kPasses = ceil_div(kFragments, S::kSlices);
  static constexpr int kRounds = ceil_div(kPasses, S::kSplits);
  static constexpr int kColWaves = S::kWaves / S::kSlices;
  using Exchange = f32x4[S::kSlices > 1 ? S::kWaves * kFragments * kWaveLanes : 1];

  f32x4 values[kPasses];
  u32 first = S::slice() * kPasses;  // The fragment in values[0].

  WS_DEVICE Totals(const Accumulators& acc, Exchange& exchange, u32 /* rows */) {
    const auto slot = [&](u32 slice, u32 fragment) {
      const u32 wave = slice * kColWaves + col_wave();
      return &exchange[(wave * kFragments + fragment) * kWaveLanes + lane_index()];
    };
    if constexpr (S::kSlices > 1) {
      wait_at_barrier(1, S::kThreads);  // `exchange` takes the place of the stages.
#pragma unroll
      for (int n = 0; n < kFragments; ++n) store(slot(S::slice(), n), fragment_of(acc, n));
      wait_at_barrier(1, S::kThreads);
    }
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      values[pass] = fragment_of(acc, pass);
      if (S::kSlices == 1 || !has(pass)) continue;
      values[pass] = load<f32x4>(slot(0, first + pass));
#pragma unroll
      for (int slice = 1; slice < S::kSlices; ++slice) {
        values[pass] += load<f32x4>(slot(slice, first + pass));
      }
    }
  }

  // Whether the wave's run is so long.
  static WS_DEVICE bool has(u32 pass) {
    return kFragments % S::kSlices == 0 || S::slice() * kPasses + pass < kFragments;
  }

  // Whether values[round] is the wave's to write, once the splits are added up.
  WS_DEVICE bool holds(u32 round) const {
    const u32 pass = first - S::slice() * kPasses + round * S::kSplits;
    return ((round + 1) * S::kSplits <= kPasses || pass < kPasses) && has(pass);
  }

  static WS_DEVICE u32 col_wave() { return S::first_wave_col() / S::kWaveCols; }

  static WS_DEVICE f32x4 fragment_of(const Accumulators& acc, int fragment) {
    return acc[fragment / kRowHalves<S>][fragment % kRowHalves<S>];
  }
};

}  // namespace ws::matmul
