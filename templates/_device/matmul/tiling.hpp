// How a workgroup divides its tile of activations x weights^T.
//
// One MMA multiplies a *row tile* of 16 activation rows by a *column tile* of 16 weight rows (the
// output's columns). A *K step* is 128 elements, or four *blocks* of 32, in every format. A *K
// tile* is the part of K that one stage of the pipeline holds.
//
// Every wave works on all of the workgroup's rows. Waves divide its columns, and as *slices* they
// divide each K tile (sliced-K). Workgroups may divide K too, as *splits* (split-K).
#pragma once

#include "../mxfp4.hpp"

namespace ws::matmul {

using quant::kBlockBytes;
using quant::kBlockElems;
using quant::kOutOfBounds;
using quant::Layout;

constexpr int kTileRows = 16;
constexpr int kStepBlocks = 4;

// What an operand is multiplied as. MX formats have an E8M0 scale for each block. `fp8` has an fp32
// one for each K step, which in weights serves 128 rows, and `fp8_e8m0` likewise.
enum class Format { mxfp4, mxfp8, fp8, fp8_e8m0, bf16, fp16 };

// The 16-byte chunks in a block, and so in a gfx950 lane's part of a K step.
template <Format kFormat>
constexpr int kStepChunks = kFormat == Format::mxfp4 ? 1
                            : kFormat < Format::bf16 ? 2
                                                     : 4;

template <Format kFormat>
constexpr bool kIsMx = kFormat <= Format::mxfp8;

struct Tiling {
  int rows;   // 4, 8, or a multiple of 16. If elastic, the most that a launch may choose.
  int cols;   // A multiple of 16 for each wave.
  int waves;  // Those that multiply.
  int slices;
  int steps;       // K steps of one slice in one K tile.
  int halves = 0;  // Whether workgroups take half as many rows, if one band then covers M.
  int stages;      // K tiles in flight.
  int splits;
  int band;           // Workgroups, one below the other, that run together to share weights in L2.
  int stagger = 0;    // Unless 0, workgroups that share an operand start at different K tiles.
  int fused;          // Whether the activations arrive unquantised.
  int elastic = 0;    // Unless 0, a launch gives the rows, and this many row tiles always run.
  int ragged = 0;     // Whether it skips quantising the rows past M, as elastic ones do.
  int producers = 0;  // Further waves, which only prepare activations.
  int lds_bytes;

  constexpr int threads() const { return (waves + producers) * kWaveLanes; }

  constexpr Tiling halved() const {
    Tiling half = *this;
    half.rows /= 2, half.halves = 0, half.lds_bytes = 0;  // It makes do with the whole one's LDS.
    return half;
  }
};

// One wave's way through K, of kElems elements. It is all that a reader of weights needs.
template <int kElems, int kWaveColTiles, int kWaveSteps, int kWaveSlices = 1, int kSplitCount = 1,
          Format kWeights = Format::mxfp4>
struct WaveShape {
  static constexpr Format kB = kWeights;
  static constexpr int kColTiles = kWaveColTiles;
  static constexpr int kSteps = kWaveSteps;
  static constexpr int kSlices = kWaveSlices;
  static constexpr int kSplits = kSplitCount;

  static constexpr int kBlocks = kElems / kBlockElems;
  static constexpr int kRowBlocks = kBlocks;  // In memory. A shape with padded rows hides this.
  static constexpr int kKTileBlocks = kSlices * kSteps * kStepBlocks;
  static constexpr int kKTiles = ceil_div(kBlocks, kKTileBlocks* kSplits);  // Of one split.

  static_assert(kSteps == 1 || kSteps % 2 == 0);

  // Waves that issue an MMA together are in the same slice.
  static WS_DEVICE u32 slice() { return kSlices == 1 ? 0 : wave_index() / kMmaWaves % kSlices; }

  static WS_DEVICE bool exists(u32 block) {
    return kKTiles * kKTileBlocks * kSplits == kBlocks || block < kBlocks;
  }

  // `offset`, unless `block` lies past the end of K. Both codes and scales go through this, since
  // the padding of scales may hold NaN.
  static WS_DEVICE u32 clip(u32 block, u32 offset) { return exists(block) ? offset : kOutOfBounds; }
};

// A workgroup's.
template <int kElems, Tiling kTiling, Format kActivations = Format::mxfp4,
          Format kWeights = Format::mxfp4>
struct Shape : WaveShape<kElems, kTiling.cols * kTiling.slices / kTiling.waves / kTileRows,
                         kTiling.steps, kTiling.slices, kTiling.splits, kWeights> {
  static constexpr Format kA = kActivations;
  static constexpr int kRows = kTiling.rows;
  static constexpr int kCols = kTiling.cols;
  static constexpr int kWaves = kTiling.waves;
  static constexpr bool kFused = kTiling.fused;
  static constexpr int kProducers = kTiling.producers;
  static constexpr int kStages = smaller(kTiling.stages, Shape::kKTiles);

  static constexpr int kThreads = kWaves * kWaveLanes;  // Without the producers.
  static constexpr int kWaveCols = Shape::kColTiles * kTileRows;
  static constexpr int kRowTiles = ceil_div(kRows, kTileRows);

  static constexpr bool kElastic = kTiling.elastic;
  static constexpr bool kRagged = kTiling.ragged || kElastic;
  static constexpr int kLeastRowTiles = kElastic ? kTiling.elastic : kRowTiles;

  // Whether a workgroup with `rows` rows works on this row tile.
  static WS_DEVICE bool has_row_tile(int tile, u32 rows) {
    return tile < kLeastRowTiles || u32(tile * kTileRows) < rows;
  }

  static_assert(kWaves % (kTiling.slices * kMmaWaves) == 0);
  static_assert(kWaveCols * kWaves == kCols * kTiling.slices);

  static WS_DEVICE u32 first_wave_col() {
    constexpr int kSharing = kTiling.slices * kMmaWaves;
    const u32 group = kSharing == kWaves ? 0 : wave_index() / kSharing;
    return (group * kMmaWaves + wave_index() % kMmaWaves) * kWaveCols;
  }
};

struct Operand {
  const u8* data;
  u32 stride;  // All strides are in bytes.
  const u8* scales;
  u32 scale_row_stride;
  u32 scale_block_stride;
};

// In a K step, a lane holds this block of row lane_row() of each operand.
WS_DEVICE u32 lane_block() { return lane_quarter(); }

}  // namespace ws::matmul
