// Activations are copied into a stage of LDS as they are. There they are replaced by the bf16
// values of their MXFP4 codes, which the tensor cores read.
//
// A wave does that a *patch* at a time: eight rows of one K step, a block to each lane.
#pragma once

#include "../../quantizer.hpp"
#include "../scales.hpp"
#include "weights.hpp"

namespace ws::matmul {

template <class S>
constexpr int kRowHalves = ceil_div(S::kRows, kHalfRows);

// A lane's block as bf16, in the pairs that `fp4_to_bf16_interleaved` gives.
struct WideBlock {
  u32x4 chunks[4];
};

template <class S>
struct Stage {
  SwizzledTile tiles[S::kSlices * S::kSteps][2][kRowHalves<S>];
};

template <class S>
struct Patch {
  static constexpr u32 kCount = S::kSlices * S::kSteps * kRowHalves<S>;

  WS_DEVICE Patch(Stage<S>& stage, u32 k_tile, u32 index)
      : first_row(index % kRowHalves<S> * kHalfRows),
        first_block(k_tile * S::kKTileBlocks + index / kRowHalves<S> * kStepBlocks),
        tiles_(&stage.tiles[index / kRowHalves<S>][0][index % kRowHalves<S>]) {}

  // A row has 256 bytes in the patch: eight chunks in the swizzled tile of each `side`.
  WS_DEVICE u32x4* at(u32 row, u32 side, u32 index) const {
    return &tiles_[side * kRowHalves<S>].chunks[row][index];
  }

  // An MMA takes any order of K that its operands share, so the rows get the one in which lanes
  // hold weights: each chunk has the same pair of elements from each of the four blocks.
  WS_DEVICE void put(const WideBlock& block) const {
    const u32 row = lane_index() % kHalfRows, pair = lane_index() / kHalfRows;
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      stmatrix_x4(at(row, n / 2, (n % 2 * 4 + pair) ^ row), block.chunks[n]);
    }
  }

  u32 first_row;
  u32 first_block;

 private:
  SwizzledTile* tiles_;
};

// The workgroup's rows. Those past `count` are zero, and so are blocks past the end of K.
struct Rows {
  const u8* data;
  u32 stride;
  u32 count;
};

// A reader's `copy` starts to fill a patch. Once all lanes' copies have finished, it can `widen`.
template <class S, dtypes::Dtype kDtype, class Quantizer>
class QuantizingReader {
 public:
  Rows rows;

  static WS_DEVICE QuantizingReader dense(const Operand& a, u32 first_row, u32 count) {
    return {{a.data + u64(first_row) * a.stride, a.stride, count}};
  }

  // Half a wave takes a row, so that it asks for whole lines.
  WS_DEVICE void copy(const Patch<S>& patch) const {
    const u32 block = lane_index() / 4 % kStepBlocks, chunk = lane_index() % 4;
    const u8* own = rows.data + ((patch.first_block + block) * 4 + chunk) * u32(sizeof(u32x4));
    const u32 own_row = lane_index() / 16;
#pragma unroll
    for (u32 n = 0; n < kHalfRows; n += 2) {
      const u32 row = patch.first_row + own_row + n;
      copy_chunk_or_zeros(place(patch, own_row, block, chunk) + n * 8, own + row * rows.stride,
                          row < rows.count && is_within_k<S>(patch.first_block + block));
    }
  }

  WS_DEVICE WideBlock widen(const Patch<S>& patch) const {
    WideBlock block;
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      const u32x4 chunk = load<u32x4>(place(patch, lane_row(), lane_block(), n));
      block.chunks[n] = quant::rounded_to_odd<kDtype>({{chunk}});
    }
    const u32 scale = Quantizer::scale_for(quant::peak_of(block.chunks));
#pragma unroll
    for (u32x4& chunk : block.chunks) {
      chunk = interleave_bf16(round_to_fp4(Quantizer::break_ties(chunk), scale));
    }
    return block;
  }

  // Chunks are swizzled, so that the eight lanes that read together have no bank conflict.
  static WS_DEVICE u32x4* place(const Patch<S>& patch, u32 row, u32 block, u32 chunk) {
    return patch.at(row, block / 2, (block % 2 * 4 + row % 2 * 2 + block / 2) ^ chunk);
  }
};

template <class S, Layout kScaleLayout>
class CopyingReader {
 public:
  Rows rows;
  Scales<kScaleLayout, S::kBlocks> scales;
  u32 first_scale_row;

  static WS_DEVICE CopyingReader dense(const Operand& a, u32 first_row, u32 count) {
    return {{a.data + u64(first_row) * a.stride, a.stride, count},
            {a.scales, first_row + count, a.scale_row_stride, a.scale_block_stride},
            first_row};
  }

  WS_DEVICE void copy(const Patch<S>& patch) const {
    const u32 offset = row(patch) * rows.stride + block(patch) * kBlockBytes;
    copy_chunk_or_zeros(place(patch, 0), rows.data + offset, exists(patch));
    if (kScaleLayout == Layout::shuffled && exists(patch)) {
      copy_word_to_shared(place(patch, 1), scales.buffer.address(scale_offset(patch) & ~3));
    }
  }

  WS_DEVICE WideBlock widen(const Patch<S>& patch) const {
    const u8* scale = kScaleLayout == Layout::shuffled
                          ? reinterpret_cast<u8*>(place(patch, 1)) + scale_offset(patch) % 4
                          : scales.buffer.address(scale_offset(patch));
    const u32 factors = e8m0_to_bf16x2(exists(patch) ? *scale : 0);
    const u32x4 codes = load<u32x4>(place(patch, 0));
    WideBlock block;
#pragma unroll
    for (int n = 0; n < 4; ++n) block.chunks[n] = fp4_to_bf16_interleaved(codes[n], factors);
    return block;
  }

  static WS_DEVICE u32 row(const Patch<S>& patch) { return patch.first_row + lane_row(); }
  static WS_DEVICE u32 block(const Patch<S>& patch) { return patch.first_block + lane_block(); }

  static WS_DEVICE u32x4* place(const Patch<S>& patch, u32 side) {
    return patch.at(lane_index() / 8, side, lane_index() % 8);
  }

  WS_DEVICE bool exists(const Patch<S>& patch) const {
    return row(patch) < rows.count && is_within_k<S>(block(patch));
  }

  WS_DEVICE u32 scale_offset(const Patch<S>& patch) const {
    return scales.offset(first_scale_row + row(patch), block(patch));
  }
};

}  // namespace ws::matmul
