// *Preparing* activations: a launch of its own converts each patch once, and leaves it in memory as
// a stage holds it. The main loop then needs only bulk copies, however many workgroups want a row.
#pragma once

#include "stage.hpp"

namespace ws::matmul {

// For each K step and side, a swizzled tile for every eight rows. After those, FP8's scales for
// each K step. K is padded with zeros to an even number of steps.
template <class S>
class Prepared {
 public:
  static constexpr u32 kSteps = 2 * ceil_div(S::kBlocks, 2 * kStepBlocks);
  static constexpr u32 kStepSides = kMultipliesFp8<S> ? 1 : 2;

  WS_DEVICE Prepared(const u8* data, u32 m)
      : data_(const_cast<u8*>(data)), halves_(ceil_div(m, kHalfRows)) {}

  WS_DEVICE SwizzledTile* tiles(u32 step, u32 side, u32 row) const {
    const u64 index = u64(step * kStepSides + side) * halves_ + row / kHalfRows;
    return reinterpret_cast<SwizzledTile*>(data_) + index;
  }

  WS_DEVICE float* scales(u32 step, u32 row) const {
    return reinterpret_cast<float*>(tiles(kSteps, 0, 0)) + (u64(step) * halves_ * kHalfRows + row);
  }

 private:
  u8* data_;
  u32 halves_;
};

// A workgroup takes one stage of S: eight rows, and a K step for each wave. The last rows go first,
// so that L2 still holds the first when they are wanted.
template <class S, u32 kLdsBytes, class MakeReader>
WS_DEVICE void prepare_rows(MakeReader make_reader, u32 m, const Prepared<S>& prepared) {
  static_assert(Patch<S>::kCount == S::kWaves && S::kRows == kHalfRows);
  static_assert(sizeof(Stage<S>) <= kLdsBytes);
  Stage<S>& stage = shared_memory<Stage<S>>();
  allow_next_launch();
  const u32 k_tile = workgroup_x() % S::kKTiles, step = k_tile * S::kSteps + wave_index();
  const u32 first_row = (ceil_div(m, kHalfRows) - 1 - workgroup_x() / S::kKTiles) * kHalfRows;
  if (step >= prepared.kSteps) return;

  const auto reader = make_reader(first_row, m - first_row);
  const Patch<S> patch(stage, k_tile, wave_index());
  reader.copy(patch);
  wait_for_all_copies();
  sync_wave();
  reader.convert(patch);
  sync_wave();
#pragma unroll
  for (u32 n = 0; n < 2 * prepared.kStepSides; ++n) {
    const u32 row = n % 2 * 4 + lane_index() / 8, chunk = lane_index() % 8;
    store(&prepared.tiles(step, n / 2, first_row)->chunks[row][chunk],
          load<u32x4>(patch.at(row, n / 2, chunk)));
  }
  if (kMultipliesFp8<S> && lane_index() < kHalfRows) {
    prepared.scales(step, first_row)[lane_index()] = patch.scales[lane_index()];
  }
}

}  // namespace ws::matmul
