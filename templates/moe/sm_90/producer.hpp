// The producers' main loop. For each K tile they wait until a stage is empty, and start copying an
// M tile's rows and the team's panels into it. The copies' completion marks the stage full.
//
// Their instructions compete with the consumers' for issue, and a copy with a new address waits
// until the one before has read its registers. So each lane's copies lie close together, where
// they differ only by small constants, and it works out its own part of every address once.
#pragma once

#include "../../_device/mxfp4.hpp"
#include "activations.hpp"
#include "stages.hpp"
#include "tiling.hpp"

namespace ws::moe {

template <Tiling kTiling, Operands kOperands, class Panels>
class Producer {
  using Stage = moe::Stage<kTiling, kOperands>;
  static constexpr u32 kThreads = kTiling.team_producers();
  static constexpr u32 kWaves = kThreads / kWaveLanes;
  static constexpr u32 kRowLanes = 8;  // They copy a row's part of one swizzled tile.

 public:
  // The lanes copy the M tile's rows in passes of a few.
  static constexpr u32 kPassRows = kThreads / kRowLanes;
  static constexpr u32 kPasses = ceil_div(kTiling.rows, kPassRows);

  WS_DEVICE Producer(TeamRing<kTiling, Stage>& ring, u32 thread) : ring_(ring), thread_(thread) {
    const u32 chunk = own_panel() * Stage::kChunks + code_chunk(lane_index());
    own_code_ = held(chunk * Stage::kCodeStride + own_row());
    own_chunk_ = held(row(0) * kRowLanes + (thread ^ row(0)) % kRowLanes);
  }

  WS_DEVICE u32 row(u32 pass) const { return pass * kPassRows + thread_ / kRowLanes; }

  // The lane's row in a pass, if it `exists(pass)`, lies `locate(pass)` bytes into `rows`.
  // `also(k_tile, stage)` may start more copies.
  template <class Exists, class Locate, class Also>
  WS_DEVICE void load(const Weights& weights, Panels panels, KTiles k_tiles, RowSource rows,
                      Exists exists, Locate locate, Also also) {
    const u8* codes = weights.codes + u64(panels.first) * kRowCodes;
    codes += code_offset(Panels::offset(own_panel()) + own_row(),
                         k_tiles.begin * Stage::kChunks + code_chunk(lane_index()));
    const u8* values =
        rows.values + k_tiles.begin * kTiles * kLineBytes + thread_ % kRowLanes * sizeof(u32x4);
#pragma unroll 1
    for (u32 k_tile = k_tiles.begin; k_tile < k_tiles.end; ++k_tile) {
      ring_.fill([&](Stage& stage, u32 index) {
        copy_codes(codes, panels, k_tile, stage);
        stage.copy_scales(weights.scales, k_tile, thread_, panels);
        copy_rows(values, rows.count, exists, locate, k_tile, stage);
        if constexpr (Stage::kScalesRows) {
          copy_row_scales(rows.scales + k_tile, rows.count, exists, locate, stage);
        }
        also(k_tile, index);
      });
      codes = held(codes + code_offset(0, Stage::kChunks));
      values = held(values + kTiles * kLineBytes);
    }
  }

  // Starts bringing `rows` rows of weights into L2, without the codes of their padding.
  WS_DEVICE void prefetch(const Weights& weights, u64 first, u32 rows) const {
    constexpr bool kPadded = Stage::kLiveChunks < Stage::kRowChunks;
    for (u32 row = thread_ * kRows; kPadded && row < rows; row += kThreads * kRows) {
      prefetch_bulk(weights.codes + (first + row) * kRowCodes, code_offset(0, Stage::kLiveChunks));
    }
    if (thread_ > 0) return;
    if (!kPadded) prefetch_bulk(weights.codes + first * kRowCodes, rows * kRowCodes);
    if constexpr (Stage::kRowScales > 0) {
      prefetch_bulk(weights.scales + first * Stage::kRowScales, rows * Stage::kRowScales);
    }
  }

 private:
  static constexpr u32 kTiles = kTiling.steps * Stage::kStepTiles;  // Swizzled, along a K tile.
  static constexpr u32 kLineBytes = kRowLanes * sizeof(u32x4);
  static constexpr u32 kHalfPanel = kPanelColumns / 2;
  static constexpr u32 kRowCodes = Stage::kRowChunks * sizeof(u32x4);
  static constexpr u32 kRows = quant::kInterleavedRows<kOperands.layout>;

  // Of chunk i of half a panel's K tile, counting in the order of global memory.
  static constexpr u32 code_row(u32 i) { return i / kRows / Stage::kChunks * kRows + i % kRows; }
  static constexpr u32 code_chunk(u32 i) { return i / kRows % Stage::kChunks; }

  static constexpr WS_DEVICE u32 code_offset(u32 row, u32 chunk) {
    return quant::code_offset<kOperands.layout, Stage::kRowChunks>(row, chunk);
  }

  // The waves take halves of panels round-robin. These say where the lane starts.
  WS_DEVICE u32 own_panel() const { return kWaves > 2 ? thread_ / kWaveLanes / 2 : 0; }
  WS_DEVICE u32 own_row() const {
    return (kWaves > 1 ? thread_ / kWaveLanes % 2 * kHalfPanel : 0) + code_row(lane_index());
  }

  WS_DEVICE void copy_codes(const u8* codes, Panels panels, u32 k_tile, Stage& stage) const {
#pragma unroll
    for (u32 half = 0; half < 2 * Stage::kPanels; half += kWaves) {
#pragma unroll
      for (u32 first = 0; first < kHalfPanel * Stage::kChunks; first += kWaveLanes) {
        const u32 panel = half / 2, row = half % 2 * kHalfPanel + code_row(first);
        const u32 chunk = code_chunk(first);
        copy_chunk_if(
            panels.exists(panel) && Stage::exists(k_tile, code_chunk(lane_index()) + chunk),
            &stage.codes[panel][chunk][row] + own_code_,
            codes + code_offset(Panels::offset(panel) + row, chunk));
      }
    }
  }

  // Even a copy that is predicated off is slow to issue, so every few passes the lanes see whether
  // all `count` rows are done.
  static WS_DEVICE bool is_past(u32 pass, u32 count) {
    return pass > 0 && pass % 2 == 0 && pass * kPassRows >= count;
  }

  // A row that does not exist keeps stale data, which reaches only its own accumulators.
  template <class Exists, class Locate>
  WS_DEVICE void copy_rows(const u8* values, u32 count, Exists exists, Locate locate, u32 k_tile,
                           Stage& stage) const {
#pragma unroll
    for (u32 pass = 0; pass < kPasses; ++pass) {
      if (is_past(pass, count)) break;
      const u32 tile = pass * kPassRows / kTileRows, row = pass * kPassRows % kTileRows;
#pragma unroll
      for (u32 i = 0; i < kTiles; ++i) {
        const u32 step = i / Stage::kStepTiles;
        const bool in_k = step == 0 || Stage::exists(k_tile, step * Stage::kStepChunks);
        copy_chunk_if(exists(pass) && in_k, stage.rows[i][tile].chunks[row] + (own_chunk_ ^ row),
                      values + locate(pass) + i * kLineBytes);
      }
    }
  }

  // There is a scale for each K step, so a row's offset among the values gives that of its scales.
  template <class Exists, class Locate>
  WS_DEVICE void copy_row_scales(const float* scales, u32 count, Exists exists, Locate locate,
                                 Stage& stage) const {
    if (thread_ % kRowLanes > 0) return;
#pragma unroll
    for (u32 pass = 0; pass < kPasses; ++pass) {
      if (is_past(pass, count)) break;
      const float* scale = scales + locate(pass) / (Stage::kStepTiles * kLineBytes);
      if (exists(pass)) copy_word_to_shared(&stage.row_scales[row(pass)], scale);
    }
  }

  TeamRing<kTiling, Stage>& ring_;
  u32 thread_;
  u32 own_code_, own_chunk_;  // The lane's first offsets in a stage, in chunks.
};

}  // namespace ws::moe
