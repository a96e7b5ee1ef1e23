// The producers' main loop. For each K tile they wait until a stage is empty, and start copying an
// M tile's rows and the team's panels into it. The copies' completion marks the stage full.
//
// Their instructions compete with the consumers' for issue. So each lane works out its own part of
// every address once, and the rest is constants.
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
  static constexpr u32 kStepChunks = 8 * Stage::kStepTiles;  // In one of the M tile's rows.

 public:
  // The lanes copy the M tile's rows in passes of a few.
  static constexpr u32 kPassRows = kThreads / kStepChunks;
  static constexpr u32 kPasses = ceil_div(kTiling.rows, kPassRows);

  WS_DEVICE Producer(TeamRing<kTiling, Stage>& ring, u32 thread) : ring_(ring), thread_(thread) {
    const u32 chunk = thread % kStepChunks;
    own_code_ = held(code_chunk(thread) * Stage::kCodeStride + code_row(thread));
    own_chunk_ = held((chunk / 8 * kTiling.rows + row(0)) * 8 + (chunk ^ row(0)) % 8);
  }

  WS_DEVICE u32 row(u32 pass) const { return pass * kPassRows + thread_ / kStepChunks; }

  // The lane's row in a pass, if it `exists(pass)`, lies `locate(pass)` bytes into `rows`.
  // `also(k_tile, stage)` may start more copies.
  template <class Exists, class Locate, class Also>
  WS_DEVICE void load(const Weights& weights, Panels panels, KTiles k_tiles, RowSource rows,
                      Exists exists, Locate locate, Also also) {
    const u8* codes = weights.codes + u64(panels.first) * kRowCodes;
    codes += code_offset(code_row(thread_), k_tiles.begin * Stage::kChunks + code_chunk(thread_));
    const u8* values =
        rows.values + sizeof(u32x4) * (k_tiles.begin * kKTileChunks + thread_ % kStepChunks);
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
      values = held(values + sizeof(u32x4) * kKTileChunks);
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
  static constexpr u32 kKTileChunks = kTiling.steps * kStepChunks;
  static constexpr u32 kRowCodes = Stage::kRowChunks * sizeof(u32x4);
  static constexpr u32 kRows = quant::kInterleavedRows<kOperands.layout>;

  // Of chunk i of a panel's K tile, counting in the order of global memory.
  static constexpr u32 code_row(u32 i) { return i / kRows / Stage::kChunks * kRows + i % kRows; }
  static constexpr u32 code_chunk(u32 i) { return i / kRows % Stage::kChunks; }

  static constexpr WS_DEVICE u32 code_offset(u32 row, u32 chunk) {
    return quant::code_offset<kOperands.layout, Stage::kRowChunks>(row, chunk);
  }

  WS_DEVICE void copy_codes(const u8* codes, Panels panels, u32 k_tile, Stage& stage) const {
#pragma unroll
    for (u32 panel = 0; panel < Stage::kPanels; ++panel) {
#pragma unroll
      for (u32 first = 0; first < kPanelColumns * Stage::kChunks; first += kThreads) {
        const u32 row = code_row(first), chunk = code_chunk(first);
        if (!panels.exists(panel) || !Stage::exists(k_tile, code_chunk(thread_) + chunk)) continue;
        copy_chunk_to_shared(&stage.codes[panel][chunk][row] + own_code_,
                             codes + code_offset(Panels::offset(panel) + row, chunk));
      }
    }
  }

  // Even a copy that is predicated off is slow to issue, so every few passes the lanes see whether
  // all `count` rows are done.
  static WS_DEVICE bool is_past(u32 pass, u32 count) {
    return pass > 0 && pass % (kTiling.teams > 1 ? 4 : 2) == 0 && pass * kPassRows >= count;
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
      for (u32 step = 0; step < kTiling.steps; ++step) {
        if (!Stage::exists(k_tile, step * Stage::kStepChunks)) continue;
        copy_chunk_if(exists(pass),
                      stage.rows[Stage::kStepTiles * step][tile].chunks[row] + (own_chunk_ ^ row),
                      values + locate(pass) + sizeof(u32x4) * step * kStepChunks);
      }
    }
  }

  // There is a scale for each K step, so a row's offset among the values gives that of its scales.
  template <class Exists, class Locate>
  WS_DEVICE void copy_row_scales(const float* scales, u32 count, Exists exists, Locate locate,
                                 Stage& stage) const {
    if (thread_ % kStepChunks > 0) return;
#pragma unroll
    for (u32 pass = 0; pass < kPasses; ++pass) {
      if (is_past(pass, count)) break;
      const float* scale = scales + locate(pass) / (sizeof(u32x4) * kStepChunks);
      if (exists(pass)) copy_word_to_shared(&stage.row_scales[row(pass)], scale);
    }
  }

  TeamRing<kTiling, Stage>& ring_;
  u32 thread_;
  u32 own_code_, own_chunk_;  // The lane's first offsets in a stage, in chunks.
};

}  // namespace ws::moe
