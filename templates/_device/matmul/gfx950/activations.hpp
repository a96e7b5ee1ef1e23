// Activations are shared by a workgroup's waves, so they pass through LDS, in a stage.
//
// A reader takes `rows` consecutive rows of a matrix. `fetch_pass` starts some loads of one K tile,
// and `commit_pass` puts them into a stage. A K tile takes kPasses of each, and a pass touches no
// row before its `first_row`. Unless `wanted`, a fetch moves nothing, and needs no branch for that.
#pragma once

#include "../../loops.hpp"
#include "../scales.hpp"
#include "stage.hpp"

namespace ws::matmul {

// Quantises the chunks that neighbouring lanes hold of a row. FP8 has its own, in mxfp8.hpp.
template <Format kFormat, class Mxfp4Quantizer>
struct Encoder {
  template <dtypes::Dtype kDtype, int kChunks>
  static WS_DEVICE auto encode(const u32x4 (&chunks)[kChunks]) {
    u32x4 values[kChunks];
#pragma unroll
    for (int n = 0; n < kChunks; ++n) values[n] = quant::rounded_to_odd<kDtype>({{chunks[n]}});
    return Mxfp4Quantizer::in_neighbours(values);
  }
};

// Rows of bf16 or fp16, which are quantised on their way. Two lanes share a block, which halves the
// work on its scale, or four do if two would leave threads idle.
template <class S, dtypes::Dtype kDtype, class Quantizer>
class QuantizingReader {
  static constexpr int kBlockLanes = S::kRows * S::kKTileBlocks * 4 > S::kThreads ? 2 : 4;
  static constexpr int kChunks = 4 / kBlockLanes;
  static constexpr u32 kKTileBytes = S::kKTileBlocks * kBlockElems * sizeof(bf16);
  using Items = ThreadMap<S::kRows, S::kKTileBlocks * kBlockLanes, S::kThreads>;

 public:
  static constexpr int kPasses = Items::kPasses;

  struct Fetched {
    u32x4 values[kPasses][kChunks];
  };

  // Rows past the last repeat it, or stay as they were in the stage.
  WS_DEVICE QuantizingReader(const Operand& a, u32 first_row, u32 rows)
      : values_(a.data + u64(first_row) * a.stride, kOutOfBounds), rows_(rows) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const u32 start = smaller(Items::row(pass), rows - 1) * a.stride;
      offsets_[pass] =
          (Items::has(pass) ? start : kOutOfBounds) + Items::column(pass) * kChunks * sizeof(u32x4);
    }
  }

  static WS_DEVICE QuantizingReader dense(const Operand& a, u32 first_row, u32 rows) {
    return {a, first_row, rows};
  }

  static constexpr int first_row(int pass) { return Items::first_row(pass); }

  WS_DEVICE void fetch_pass(u32 k_tile, int pass, Fetched& fetched, bool wanted = true) const {
    const u32 block = k_tile * S::kKTileBlocks + Items::column(pass) / kBlockLanes;
    const u32 offset = S::clip(block, offsets_[pass]);
    const Buffer values = emptied_unless(wanted, values_);
#pragma unroll
    for (u32 n = 0; n < kChunks; ++n) {
      fetched.values[pass][n] = values.load<u32x4>(offset + n * 16, k_tile * kKTileBytes);
    }
  }

  WS_DEVICE void commit_pass(const Fetched& fetched, int pass, Stage<S>& stage) const {
    if (S::kRagged && first_row(pass) >= larger(S::kRows / 4, 4)) {
      sync_wave();  // Or the compiler would sink the loads past the branch.
      if (u32(first_row(pass)) >= rows_) return;
    }
    const auto quantized = Encoder<S::kA, Quantizer>::template encode<kDtype>(fetched.values[pass]);
    if (Items::has(pass)) stage.template put<Items>(pass, quantized);
  }

 private:
  Buffer values_;
  u32 rows_;
  u32 offsets_[kPasses];
};

// Rows that have their format already. With 32 rows or more they start at a multiple of 32, which
// lets shuffled scales be copied four at a time. An elastic tiling starts at any row, and so takes
// two of the four from one dword and two from another.
template <class S, Layout kScaleLayout>
class CopyingReader {
  using RowScales = Scales<kScaleLayout, S::kBlocks, S::kA>;
  static constexpr bool kQuads = RowScales::kQuads && S::kRows % 32 == 0;
  static constexpr int kBlockChunks = kStepChunks<S::kA>;
  static constexpr u32 kRowBytes = S::kBlocks * kBlockChunks * 16;
  using Chunks = ThreadMap<S::kRows, Stage<S>::kRowChunks, S::kThreads>;
  using Singles = ThreadMap<S::kRows, S::kKTileBlocks / RowScales::kSpan, S::kThreads>;
  using Quads = ThreadMap<S::kRows / 32, S::kKTileBlocks * 8, S::kThreads>;
  static constexpr int kScalePasses =
      kQuads ? Quads::kPasses : RowScales::kExist * Singles::kPasses;
  static constexpr int kScaleLoads = kQuads && S::kElastic ? 2 : 1;

 public:
  static constexpr int kPasses = Chunks::kPasses + kScalePasses;  // The codes', then the scales'.

  struct Fetched {
    u32x4 codes[Chunks::kPasses];
    u32 scales[larger(kScalePasses, 1)][kScaleLoads];
  };

  WS_DEVICE CopyingReader(const Operand& a, u32 first_row, u32 rows)
      : codes_(a.data + u64(first_row) * a.stride, (rows - 1) * a.stride + kRowBytes),
        scales_(a.scales, first_row + rows, a.scale_row_stride, a.scale_block_stride) {
    if (!kQuads) scales_.buffer = Buffer(a.scales, kOutOfBounds);  // Each offset is checked here.
    // Rows past the last lie past the buffer's end, unless rows overlap. Then they repeat the last.
    const u32 furthest = a.stride < kRowBytes ? (rows - 1) * a.stride : kOutOfBounds;
#pragma unroll
    for (int pass = 0; pass < Chunks::kPasses; ++pass) {
      code_offsets_[pass] = smaller(Chunks::row(pass) * a.stride, furthest) + chunk(pass) * 16;
    }
#pragma unroll
    for (int pass = 0; pass < kScalePasses; ++pass) {
      const auto [row, block, exists] = scale_place(pass);
#pragma unroll
      for (int n = 0; n < kScaleLoads; ++n) {
        const u32 offset = scales_.offset(first_row + row + n * kTileRows, block);
        const bool wanted = kQuads ? exists : row < rows;
        scale_offsets_[pass][n] = wanted ? offset & ~u32(kScaleLoads - 1) : kOutOfBounds;
      }
    }
    scale_shift_ = 8 * (scales_.offset(first_row + lane_row(), 0) % 2);
  }

  static WS_DEVICE CopyingReader dense(const Operand& a, u32 first_row, u32 rows) {
    return {a, first_row, rows};
  }

  static constexpr int first_row(int pass) {
    if (pass < Chunks::kPasses) return Chunks::first_row(pass);
    pass -= Chunks::kPasses;
    return kQuads ? 32 * Quads::first_row(pass) : Singles::first_row(pass);
  }

  WS_DEVICE void fetch_pass(u32 k_tile, int pass, Fetched& fetched, bool wanted = true) const {
    const u32 first_block = k_tile * S::kKTileBlocks;
    if (pass < Chunks::kPasses) {
      const u32 offset = S::clip(first_block + chunk(pass) / kBlockChunks, code_offsets_[pass]);
      const Buffer codes = emptied_unless(wanted, codes_);
      fetched.codes[pass] = codes.load<u32x4>(offset, first_block * kBlockChunks * 16);
      return;
    }
    pass -= Chunks::kPasses;
    RowScales scales = scales_;
    scales.buffer = emptied_unless(wanted, scales_.buffer);
#pragma unroll
    for (int n = 0; n < kScaleLoads; ++n) {
      const u32 offset = S::clip(first_block + scale_place(pass).block, scale_offsets_[pass][n]);
      fetched.scales[pass][n] = scales.template load<kQuads>(offset, first_block);
    }
  }

  WS_DEVICE void commit_pass(const Fetched& fetched, int pass, Stage<S>& stage) const {
    if (pass < Chunks::kPasses) {
      if (!Chunks::has(pass)) return;
      *Chunks::template in<Stage<S>::kPitch>(stage.codes, pass) = fetched.codes[pass];
      return;
    }
    pass -= Chunks::kPasses;
    u32 value = fetched.scales[pass][0];
    if constexpr (kScaleLoads == 2) {
      constexpr u32 kEven = 0x00FF00FF;  // The bytes of the first row tile of a pair.
      value = (value >> scale_shift_ & kEven) | (fetched.scales[pass][1] << scale_shift_ & ~kEven);
    }
    // Otherwise clang may join the last passes' two branches, and keep `fetched` in memory.
    if constexpr (!kQuads) pin(value);
    const auto [row, block, exists] = scale_place(pass);
    if (exists) stage.template put_scale<kQuads>(row, block, value);
  }

 private:
  struct Place {
    u32 row, block;
    bool exists;
  };

  // Of its row, that this thread copies. A lane that widens MXFP4 weights holds a whole block of
  // them, so the 4 x 4 chunks of each K step are transposed to match.
  static WS_DEVICE u32 chunk(int pass) {
    const u32 place = Chunks::column(pass);
    if (kBlockChunks < 4 || S::kB != Format::mxfp4) return place;
    return place / 16 * 16 + place % 4 * 4 + place / 4 % 4;
  }

  // Of the scale that this thread copies, or the first of its four.
  static WS_DEVICE Place scale_place(int pass) {
    if (!kQuads)
      return {Singles::row(pass), Singles::column(pass) * RowScales::kSpan, Singles::has(pass)};
    const u32 block = Quads::column(pass) / kWaveLanes * 8 + lane_block();
    return {Quads::row(pass) * 32 + lane_row(), block, Quads::has(pass)};
  }

  Buffer codes_;
  RowScales scales_;
  u32 code_offsets_[Chunks::kPasses];
  u32 scale_offsets_[larger(kScalePasses, 1)][kScaleLoads];
  u32 scale_shift_;  // 8 where the lane's first row lies in the second tile of a pair.
};

}  // namespace ws::matmul
