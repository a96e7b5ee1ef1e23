// MXFP4 weights. Each lane widens a block of each panel to bf16, scale and all, so the tensor cores
// add up the whole of K. A chunk of codes is a block.
#pragma once

#include "../../_device/mxfp4.hpp"
#include "stages.hpp"
#include "tiling.hpp"

namespace ws::moe {

template <Tiling kTiling, Operands kOperands>
  requires(kOperands.weights == Dtype::mxfp4)
struct Stage<kTiling, kOperands> : StageShape<kTiling, kOperands, quant::kBlockElems> {
  using Shape = StageShape<kTiling, kOperands, quant::kBlockElems>;
  using Shape::kChunks, Shape::kPanels, Shape::kRowChunks;

  static constexpr bool kScalesRows = false;
  static constexpr bool kShuffled = kOperands.layout == Layout::shuffled;
  static constexpr u32 kRowScales = kShuffled ? ceil_div(kRowChunks, 8) * 8 : kRowChunks;
  // Plain scales come in aligned words, and a row's may start in the middle of one.
  static constexpr u32 kRowScaleWords = kShuffled ? 2 : kTiling.steps + (kRowChunks % 4 > 0);
  static constexpr u32 kCodeStride = kPanelColumns + 2;  // Padded, to spread reads over banks.

  SwizzledTile rows[2 * kTiling.steps][kTiling.row_tiles()];
  u32x4 codes[kPanels][kChunks][kCodeStride];
  u32 scales[kPanels][kPanelColumns * kRowScaleWords];

  // A scale's byte in its panel is the sum of these two.
  static WS_DEVICE u32 scale_of_lane(u32 row, u32 block) {
    if constexpr (kShuffled) return quant::shuffled_scale_offset(row, block, 8);
    return 4 * kRowScaleWords * row + row * kRowChunks % 4 + block;
  }

  static WS_DEVICE u32 scale_of_step(u32 k_tile, u32 step) {
    return kShuffled ? (k_tile * kTiling.steps + step) % 2 * 2 : step * kStepBlocks;
  }

  template <class Panels>
  WS_DEVICE void copy_scales(const u8* all, u32 k_tile, u32 thread, Panels panels) {
    constexpr u32 kThreads = kTiling.team_producers();
    const u8* source = all + u64(panels.first) * kRowScales;
    if constexpr (kShuffled) {  // A panel's tile of scales covers two K steps.
      constexpr u32 kTileChunks = 16;
      source += k_tile * kTiling.steps / 2 * sizeof(scales[0]);
#pragma unroll
      for (u32 first = 0; first < kPanels * kTileChunks; first += kThreads) {
        const u32 panel = (first + thread) / kTileChunks, chunk = thread % kTileChunks;
        if (!panels.exists(panel)) continue;
        copy_chunk_to_shared(&scales[0][4 * (first + thread)],
                             source + (Panels::offset(panel) * kRowScales + 16 * chunk));
      }
    } else {
      constexpr u32 kWords = kRowScaleWords, kPanelWords = kPanelColumns * kWords;
#pragma unroll 2
      for (u32 i = thread; i < 2 * panels.pairs * kPanelWords; i += kThreads) {
        const u32 panel = i / kPanelWords, word = i % kPanelWords;
        const u32 start = (Panels::offset(panel) + word / kWords) * kRowScales;
        const u32 offset = start / 4 * 4 + k_tile * kChunks + word % kWords * 4;
        if (offset < start + kRowScales) copy_word_to_shared(&scales[panel][word], source + offset);
      }
    }
  }
};

template <Tiling kTiling, Operands kOperands>
  requires(kOperands.weights == Dtype::mxfp4)
class Multiplier<kTiling, kOperands> {
  using Stage = moe::Stage<kTiling, kOperands>;
  static constexpr u32 kPairs = kTiling.pairs, kPanels = 2 * kPairs;  // The warpgroup's.
  static constexpr bool kInterleaved = kOperands.interleaved;

 public:
  WS_DEVICE explicit Multiplier(u32 warpgroup) : warpgroup_(warpgroup) {
    constexpr u32 kPanelScales = sizeof(Stage::scales[0]);
    const u32 panel = kPanels * warpgroup + (kInterleaved ? panel_row() / kHalfPanel : 0);
    const u32 row = kInterleaved ? panel_row() % kHalfPanel : panel_row();
    const u32 block = panel * Stage::kChunks + lane_quarter();
    own_code_ = held(block * Stage::kCodeStride + row);
    own_scale_ = held(panel * kPanelScales + Stage::scale_of_lane(row, lane_quarter()));
    if (kPingPong && warpgroup == 1) pass_turn();
  }

  template <u32 kRowTiles, class Accumulators>
  WS_DEVICE void add(const Stage& stage, u32 k_tile, Accumulators& acc) const {
    const Fragments fragments = read(stage, k_tile);
    if (has_small_scales(stage)) [[likely]] {
      add_small<kRowTiles>(fragments, stage, k_tile, acc);
    } else {
      add_any<kRowTiles>(stage, k_tile, acc);
    }
  }

 private:
  // Where gate and up are interleaved, a lane's row of up lies this far after its row of gate, in
  // the same panel of the stage.
  static constexpr u32 kHalfPanel = kPanelColumns / 2;

  // Ping-pong: two warpgroups of one pair, alone on an SM, take turns at the tensor cores, so that
  // one widens while the other multiplies. Each has a named barrier for its turn.
  static constexpr bool kPingPong = kTiling.teams == 1 && kTiling.warpgroups() == 2 && kPairs == 1;
  static constexpr u32 kTurnBarriers = 14;                        // The first of the two.
  static constexpr u32 kGroupWords = kPingPong ? 4 : 2 / kPairs;  // Of codes, in a wgmma group.

  WS_DEVICE void await_turn() const {
    if constexpr (kPingPong) {
      issue_loads();  // It also keeps the widening on this side of the barrier.
      wait_at_barrier(kTurnBarriers + warpgroup_, 2 * kWarpgroupThreads);
    }
  }

  WS_DEVICE void pass_turn() const {
    if constexpr (kPingPong) pass_barrier(kTurnBarriers + 1 - warpgroup_, 2 * kWarpgroupThreads);
  }

  // A lane's block of each panel in each K step.
  struct Fragments {
    u32x4 codes[kTiling.steps][kPanels];
    u32 scales[kTiling.steps][kPanels];
  };

  // The stage's panel in which the lane's row of `panel` lies, and its row there, relative to the
  // lane's first.
  static constexpr u32 stored_panel(u32 panel) { return kInterleaved ? panel / 2 * 2 : panel; }
  static constexpr u32 stored_row(u32 panel) { return kInterleaved ? panel % 2 * kHalfPanel : 0; }

  WS_DEVICE const u32x4& codes(const Stage& stage, u32 step, u32 panel) const {
    return *(stage.codes[stored_panel(panel)][step * kStepBlocks] + stored_row(panel) + own_code_);
  }

  // 0 past the end of K. Stale codes there meet rows of zeros, but a stale scale could be NaN.
  WS_DEVICE u32 scale(const Stage& stage, u32 k_tile, u32 step, u32 panel) const {
    const u8* bytes = reinterpret_cast<const u8*>(stage.scales[stored_panel(panel)]) +
                      Stage::scale_of_lane(stored_row(panel), 0) + own_scale_;
    const bool exists = Stage::exists(k_tile, step * kStepBlocks + lane_quarter());
    return exists ? bytes[Stage::scale_of_step(k_tile, step)] : 0;
  }

  WS_DEVICE Fragments read(const Stage& stage, u32 k_tile) const {
    Fragments fragments;
#pragma unroll
    for (u32 i = 0; i < kPanels * kTiling.steps; ++i) {
      const u32 step = i / kPanels, panel = i % kPanels;
      fragments.codes[step][panel] = load<u32x4>(&codes(stage, step, panel));
      fragments.scales[step][panel] = scale(stage, k_tile, step, panel);
    }
    return fragments;
  }

  // Whether every scale is under 2, so that one multiplication widens a code. Each wave looks at
  // all of the warpgroup's, because the four must issue the same wgmmas.
  WS_DEVICE bool has_small_scales(const Stage& stage) const {
    constexpr u32 kChunks = kPanels * sizeof(stage.scales[0]) / sizeof(u32x4);
    const auto* chunks = reinterpret_cast<const u32x4*>(stage.scales[kPanels * warpgroup_]);
    u32x4 bits = 0;
#pragma unroll
    for (u32 first = 0; first < kChunks; first += kWaveLanes) {
      bits |= load<u32x4>(chunks + (first + lane_index()) % kChunks);
    }
    return ballot((bits.x | bits.y | bits.z | bits.w) & 0x80808080) == 0;
  }

  // One wgmma group runs while the next is widened.
  template <u32 kRowTiles, class Accumulators>
  WS_DEVICE void add_small(const Fragments& fragments, const Stage& stage, u32 k_tile,
                           Accumulators& acc) const {
#pragma unroll
    for (u32 first = 0; first < 4 * kTiling.steps; first += kGroupWords) {
      const u32 step = first / 4;
      if (step > 0 && !Stage::exists(k_tile, step * kStepBlocks)) break;
      issue_group<kRowTiles, kGroupWords>(stage, first, acc, [&](u32 panel, u32 word) {
        return multiply_bf16x2(fp4_to_tiny_bf16(fragments.codes[step][panel][word % 4]),
                               tiny_to_scaled(fragments.scales[step][panel]));
      });
      wgmma_wait_group<1>();
    }
    wgmma_wait_group<0>();
  }

  // Scales of 2 or more are rare, so this is short rather than quick.
  template <u32 kRowTiles, class Accumulators>
  WS_DEVICE void add_any(const Stage& stage, u32 k_tile, Accumulators& acc) const {
#pragma unroll 1
    for (u32 first = 0; first < 4 * kTiling.steps; ++first) {
      const u32 step = first / 4;
      if (step > 0 && !Stage::exists(k_tile, step * kStepBlocks)) break;
      issue_group<kRowTiles, 1>(stage, first, acc, [&](u32 panel, u32 word) {
        const u32 byte = scale(stage, k_tile, step, panel), factors = e8m0_to_bf16x2(byte, byte);
        return fp4_to_bf16_interleaved(codes(stage, step, panel)[word % 4], factors);
      });
      wgmma_wait_group<0>();
    }
  }

  // Issues one wgmma group. A word of codes from each panel of a pair makes the A operands of two
  // wgmmas.
  template <u32 kRowTiles, u32 kWords, class Accumulators, class Widen>
  WS_DEVICE void issue_group(const Stage& stage, u32 first_word, Accumulators& acc,
                             Widen widen) const {
    u32x4 weights[kPairs][2 * kWords];
#pragma unroll
    for (u32 pair = 0; pair < kPairs; ++pair) {
#pragma unroll
      for (u32 i = 0; i < kWords; ++i) {
        const u32x4 first = widen(2 * pair, first_word + i);
        const u32x4 second = widen(2 * pair + 1, first_word + i);
        weights[pair][2 * i] = {first.x, second.x, first.y, second.y};
        weights[pair][2 * i + 1] = {first.z, second.z, first.w, second.w};
      }
      hold_registers(weights[pair]);
    }
    const bool takes_turn = kWords == kGroupWords || first_word % kGroupWords == 0;
    if (takes_turn) await_turn();
    wgmma_fence();
    const TileDescriptor rows(stage.rows[0]);
#pragma unroll
    for (u32 n = 0; n < 2 * kWords * kPairs; ++n) {
      const u32 i = n / kPairs, pair = n % kPairs, k = 2 * first_word + i;
      wgmma_bf16<kRowTiles>(weights[pair][i], rows.at(k / 4 * kTiling.row_tiles(), k % 4),
                            acc[pair]);
    }
    wgmma_commit_group();
    if (takes_turn) pass_turn();
  }

  u32 warpgroup_;
  u32 own_code_, own_scale_;  // The lane's first offsets in a stage.
};

}  // namespace ws::moe
