// Quantises a matrix to FP8 by groups or by rows, with the options that a call chooses.
#pragma once

#include "../_device/fp8_rows.hpp"
#include "interface.hpp"

namespace ws::quant::fp8 {

// `*num_rows * factor`, within the matrix.
WS_DEVICE u32 live_rows(u32 rows, const int* num_rows, u32 factor) {
  return num_rows ? smaller<u64>(rows, u64(larger(*num_rows, 0)) * factor) : rows;
}

// Shuffled scales are padded to 256 rows and 8 groups. Needs a thread for each, padding included.
WS_DEVICE void zero_padding(u8* scales, u32 all_rows, u32 rows, u32 groups) {
  const u32 padded_groups = ceil_div(groups, kScaleTileBlocks) * kScaleTileBlocks;
  const u32 index = workgroup_x() * kQuantizeThreads + thread_index();
  const u32 row = index / padded_groups, group = index % padded_groups;
  if (row < ceil_div(all_rows, 256) * 256 && (row >= rows || group >= groups)) {
    scales[shuffled_scale_offset(row, group, groups)] = 0;
  }
}

// A kGroup of 0 is the whole row.
template <Fp8Rule kRule, u32 kGroup, dtypes::Dtype kDtype>
WS_DEVICE void quantize_matrix(Fp8Input<kDtype> x, u32 all_rows, u32 rows, u32 options, u8* codes,
                               u8* scales) {
  constexpr bool kMayBeBytes = Fp8Quantizer<kRule>::kPowerOfTwo;
  const Fp8Output out = {
      .codes = codes,
      .scales = scales,
      .e8m0 = kMayBeBytes && (options & kE8M0Scales),
      .transposed = bool(options & kTransposedScales),
      .shuffled = kMayBeBytes && kGroup == kBlockElems && (options & kShuffledScales)};
  if constexpr (kGroup == 0) quantize_whole_rows<kRule>(x, rows, out);
  else quantize_groups<kRule, kGroup>(x, rows, out);
  if (out.shuffled) zero_padding(scales, all_rows, rows, x.row_chunks / 2);
}

}  // namespace ws::quant::fp8
