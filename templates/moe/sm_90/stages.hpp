// The stages in LDS through which a team's producers pass operands to its consumers.
#pragma once

#include "../../_device/sm_90/ring.hpp"
#include "../problem.hpp"
#include "tiling.hpp"

namespace ws::moe {

// What a projection multiplies.
struct Operands {
  Dtype weights;
  Layout layout;
  u32 elems, live_elems;     // In a row of weights, and the first of them that make up K.
  bool interleaved = false;  // Whether each panel is 16 rows of gate and then 16 of up.
  bool fp8_rows = false;     // Whether the M tile's rows are FP8, rather than 16 bits wide.
};

// gate_up multiplies FP8 in float16. The FP8 tensor cores' short sums would move enough of h across
// rounding boundaries to put some tokens' error over 1e-2.
constexpr Operands gate_up_operands(Problem problem) {
  return {problem.w_dtype, problem.layout, u32(problem.hidden), u32(problem.live_hidden()),
          problem.gate_mode == GateMode::interleave};
}

constexpr Operands down_operands(Problem problem) {
  return {problem.w_dtype,
          problem.layout,
          u32(problem.intermediate),
          u32(problem.live_intermediate()),
          false,
          problem.w_dtype == Dtype::fp8_e4m3};
}

// Each format of weights defines these two: mxfp4.hpp and fp8.hpp.
//
// A stage is one K tile of an M tile's rows and of the team's panels. Beside what `StageShape` has:
//   rows[tile of K][row tile], codes[panel][chunk][row]
//   copy_scales(scales, k_tile, thread, panels)   starts a producer's copies of the weights' scales
//   row_scales[row]                               if kScalesRows
template <Tiling kTiling, Operands kOperands>
struct Stage;

// A consumer warpgroup's `add<kRowTiles>(stage, k_tile, acc)`, which leaves no wgmma in flight.
template <Tiling kTiling, Operands kOperands>
class Multiplier;

// A chunk of weights has kChunkElems.
template <Tiling kTiling, Operands kOperands, u32 kChunkElems>
struct StageShape {
  static constexpr u32 kPanels = 2 * kTiling.team_pairs();
  static constexpr u32 kStepChunks = kStepElems / kChunkElems;  // In a row of weights.
  static constexpr u32 kChunks = kTiling.steps * kStepChunks;
  static constexpr u32 kRowChunks = kOperands.elems / kChunkElems;
  static constexpr u32 kLiveChunks = kOperands.live_elems / kChunkElems;
  static constexpr u32 kKTiles = ceil_div(kLiveChunks, kChunks);
  static constexpr u32 kStepTiles = kOperands.fp8_rows ? 1 : 2;  // Swizzled ones, along K.

  static WS_DEVICE bool exists(u32 k_tile, u32 chunk) {
    return kLiveChunks % kChunks == 0 || k_tile * kChunks + chunk < kLiveChunks;
  }
};

// Where a team's panels lie. A pair begins kPairStride rows of weights after the one before, and
// its second panel kPanelStride after its first.
template <u32 kPairStride, u32 kPanelStride>
struct Panels {
  u32 first;  // Among all experts' rows.
  u32 pairs;  // Those that exist. The others keep stale data, which reaches only their own results.

  static constexpr u32 offset(u32 panel) {
    return panel / 2 * kPairStride + panel % 2 * kPanelStride;
  }

  WS_DEVICE bool exists(u32 panel) const { return panel / 2 < pairs; }
};

// A thread's way round its team's ring.
template <Tiling kTiling, class Stage>
class TeamRing {
 public:
  using Stages = Stage[kTiling.teams][kTiling.depth];
  using Mbarriers = Ring<kTiling.depth>[kTiling.teams];

  // A thread for each stage calls this; others may too. A barrier must follow before any use.
  static WS_DEVICE void open(Mbarriers& rings, u32 thread) {
    if (thread >= kTiling.teams * kTiling.depth) return;
    const u32 team = thread / kTiling.depth, stage = thread % kTiling.depth;
    rings[team].full[stage].open(kTiling.team_producers());
    rings[team].empty[stage].open(kTiling.team_consumers());
  }

  WS_DEVICE TeamRing(Stages& stages, Mbarriers& rings, u32 team)
      : stages_(stages[team]), ring_(rings[team]) {}

  // For producers. `copy(stage, index)` starts the lane's copies to the next stage.
  template <class Copy>
  WS_DEVICE void fill(Copy copy) {
    ring_.producer_acquire(at_);
    copy(stages_[at_.stage], at_.stage);
    ring_.producer_commit_copies(at_);
    at_.advance();
  }

  // For consumers, which release stages in the order in which they took them.
  WS_DEVICE const Stage& take() {
    ring_.consumer_wait(at_);
    fence_async_proxy();
    const Stage& stage = stages_[at_.stage];
    at_.advance();
    return stage;
  }

  WS_DEVICE void release() { ring_.consumer_release(held_.stage), held_.advance(); }
  WS_DEVICE u32 held() const { return held_.stage; }  // The stage that is released next.

 private:
  Stage* stages_;
  Ring<kTiling.depth>& ring_;
  RingPosition<kTiling.depth> at_, held_;
};

}  // namespace ws::moe
