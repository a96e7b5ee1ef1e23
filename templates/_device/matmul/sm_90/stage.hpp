// Activations are copied into a stage of LDS as they are. There they are *converted*: replaced by
// the values that the tensor cores read.
//
// A wave does that a *patch* at a time: eight rows of one K step, a block to each lane. A reader's
// `copy` starts to fill a patch. Once all lanes' copies have finished, it can `convert`.
#pragma once

#include "../contract.hpp"
#include "columns.hpp"

namespace ws::matmul {

template <class S>
constexpr int kRowHalves = ceil_div(S::kRows, kHalfRows);

template <class S>
constexpr bool kMultipliesFp8 = S::kB == Format::fp8 || S::kB == Format::fp8_e8m0;

// A patch takes this many swizzled tiles, its *sides*: 128 bytes of each row.
template <class S>
constexpr int kSides = kMultipliesFp8<S> && !S::kFused ? 1 : 2;

template <class S>
struct Stage {
  SwizzledTile tiles[S::kSlices * S::kSteps][kSides<S>][kRowHalves<S>];
};

template <class S>
  requires kMultipliesFp8<S>
struct Stage<S> {
  SwizzledTile tiles[S::kSlices * S::kSteps][kSides<S>][kRowHalves<S>];
  float scales[S::kSlices * S::kSteps][kRowHalves<S> * kHalfRows];
};

// A lane's block, in 16 bits.
struct WideBlock {
  u32x4 chunks[4];
};

template <class S>
struct Patch {
  static constexpr u32 kCount = S::kSlices * S::kSteps * kRowHalves<S>;

  WS_DEVICE Patch(Stage<S>& stage, u32 k_tile, u32 index)
      : first_row(index % kRowHalves<S> * kHalfRows),
        first_block(k_tile * S::kKTileBlocks + index / kRowHalves<S> * kStepBlocks),
        tiles_(&stage.tiles[index / kRowHalves<S>][0][index % kRowHalves<S>]) {
    if constexpr (kMultipliesFp8<S>) scales = stage.scales[0] + index * kHalfRows;
  }

  WS_DEVICE u32x4* at(u32 row, u32 side, u32 index) const {
    return &tiles_[side * kRowHalves<S>].chunks[row][index];
  }

  // Where wgmma looks for a row's chunk.
  WS_DEVICE u32x4* operand(u32 row, u32 chunk) const { return at(row, chunk / 8, chunk % 8 ^ row); }

  // Stores bf16, in the pairs that `fp4_to_bf16_interleaved` gives, once all lanes have read the
  // patch. An MMA takes any order of K that its operands share, so the rows get the one in which
  // lanes hold MXFP4 weights: each chunk has the same pair of elements from each of the four
  // blocks.
  WS_DEVICE void put(const WideBlock& block) const {
    const u32 row = lane_index() % kHalfRows, pair = lane_index() / kHalfRows;
    sync_wave();
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      stmatrix_x4(at(row, n / 2, (n % 2 * 4 + pair) ^ row), block.chunks[n]);
    }
  }

  u32 first_row;
  u32 first_block;
  float* scales = nullptr;  // Of FP8 rows.

 private:
  SwizzledTile* tiles_;
};

// The workgroup's rows. Those past `count` are zero, and so are blocks past the end of K.
template <class S>
struct Rows {
  const u8* data;
  u32 stride;
  u32 count;

  WS_DEVICE Rows(const Operand& a, u32 first_row, u32 count)
      : data(a.data + u64(first_row) * a.stride), stride(a.stride), count(count) {}

  // Copies a patch with kChunks chunks in a row, each to `place(row, chunk)`. Neighbouring lanes
  // take a row, so that they ask for whole lines.
  template <u32 kChunks, class Place>
  WS_DEVICE void copy(const Patch<S>& patch, Place place) const {
    const u32 chunk = lane_index() % kChunks, own_row = lane_index() / kChunks;
    const u8* own = data + u64(patch.first_block) * (kChunks / kStepBlocks * sizeof(u32x4));
    const bool in_k = is_within_k<S>(patch.first_block + chunk / (kChunks / kStepBlocks));
#pragma unroll
    for (u32 n = 0; n < kHalfRows; n += kWaveLanes / kChunks) {
      const u32 row = patch.first_row + own_row + n;
      copy_chunk_or_zeros(place(own_row + n, chunk),
                          own + (row * stride + chunk * u32(sizeof(u32x4))), row < count && in_k);
    }
  }

  // The same, to where wgmma reads them.
  template <u32 kChunks>
  WS_DEVICE void copy_as_operand(const Patch<S>& patch) const {
    copy<kChunks>(patch, [&](u32 row, u32 chunk) { return patch.operand(row, chunk); });
  }
};

// What the readers that convert 16-bit activations share.
template <class S>
class WideRows {
 public:
  WS_DEVICE WideRows(const Operand& a, u32 first_row, u32 count) : rows_(a, first_row, count) {}

  WS_DEVICE void copy(const Patch<S>& patch) const {
    rows_.template copy<16>(
        patch, [&](u32 row, u32 chunk) { return place(patch, row, chunk / 4, chunk % 4); });
  }

 protected:
  static WS_DEVICE WideBlock own_block(const Patch<S>& patch) {
    WideBlock block;
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      block.chunks[n] = load<u32x4>(place(patch, lane_row(), lane_block(), n));
    }
    return block;
  }

 private:
  // Chunks are swizzled, so that the eight lanes that read together have no bank conflict.
  static WS_DEVICE u32x4* place(const Patch<S>& patch, u32 row, u32 block, u32 chunk) {
    return patch.at(row, block / 2, (block % 2 * 4 + row % 2 * 2 + block / 2) ^ chunk);
  }

  Rows<S> rows_;
};

}  // namespace ws::matmul
