// Where the scales of either operand lie.
#pragma once

#include "tiling.hpp"

namespace ws::matmul {

// The scales of a matrix with kBlocks blocks in a row. They must span less than 2 GiB. Those of MX
// formats have a layout. Others are always plain, and each serves kRows rows of a K step.
template <Layout kMxLayout, int kBlocks, Format kFormat = Format::mxfp4, int kRows = 1>
struct Scales {
  static constexpr bool kExist = kFormat < Format::bf16;
  static constexpr Layout kLayout = kIsMx<kFormat> ? kMxLayout : Layout::plain;
  static constexpr int kSpan = kIsMx<kFormat> ? 1 : kStepBlocks;  // In blocks.
  static constexpr int kBytes = kFormat == Format::fp8 ? 4 : 1;
  // Whether each dword holds four real scales: those of two tiles in two K steps.
  static constexpr bool kQuads = kLayout == Layout::shuffled && kBlocks % 8 == 0;

  static constexpr u32 kDenseStride = kBlocks / kSpan * kBytes;

  // The strides, in bytes, are those of the plain layout. Scales that rows share are always dense.
  WS_DEVICE Scales(const u8* data, u32 rows, u32 row_stride = kDenseStride,
                   u32 block_stride = kBytes)
      : row_stride(kRows > 1 ? kDenseStride : row_stride),
        block_stride(kRows > 1 ? kBytes : block_stride),
        buffer(data, bytes(rows)) {}

  WS_DEVICE u32 offset(u32 row, u32 block) const {
    return kLayout == Layout::shuffled ? quant::shuffled_scale_offset(row, block, kBlocks)
                                       : row / kRows * row_stride + block / kSpan * block_stride;
  }

  // The scale, or four, that lie `blocks` on from `start`. All lanes must agree on `blocks`.
  template <bool kFour>
  WS_DEVICE u32 load(u32 start, u32 blocks) const {
    // The bounds check ignores `step`. In a transposed view a row past the last is out of range
    // only with its block's offset, so plain MX scales add that to `start`.
    constexpr bool kAdds = kLayout == Layout::plain && kIsMx<kFormat>;
    const u32 step = kAdds ? 0 : offset(0, blocks);
    if (kAdds) start += offset(0, blocks);
    return kFour || kBytes == 4 ? buffer.load<u32>(start, step) : buffer.load<u8>(start, step);
  }

  WS_DEVICE u32 bytes(u32 rows) const {
    if (kLayout == Layout::shuffled) return offset(ceil_div(rows, 32) * 32, 0);
    return rows == 0 ? 0 : offset(rows - 1, kBlocks - 1) + kBytes;
  }

  u32 row_stride;
  u32 block_stride;
  Buffer buffer;
};

}  // namespace ws::matmul
