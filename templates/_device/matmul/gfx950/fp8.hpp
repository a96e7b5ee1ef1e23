// FP8 x FP8. E8M0 scales go to the MFMA, the same one from each of a row's four lanes. fp32 scales
// cannot, so each K step's product starts from zero, and is scaled as it joins the accumulators.
#pragma once

#include "mxfp8.hpp"

namespace ws::matmul {

template <>
struct Product<Format::fp8> {
  static constexpr int kPasses = 8;

  template <int kRow, int kStep, class Rows, class Weights, int kColTiles, class Meanwhile>
  static WS_DEVICE void add(const Rows& rows, const Weights& weights, f32x4 (&acc)[kColTiles],
                            Meanwhile meanwhile) {
    f32x4 products[kColTiles];
    float scales[kColTiles];  // A lane's results are all in one row.
#pragma unroll
    for (int col = 0; col < kColTiles; ++col) {
      products[col] = mfma_f32_16x16x128_fp8(weights.codes[col][kStep], rows.codes[kRow][kStep], 0);
      pin(products[col]);
      scales[col] =
          bit_cast<float>(weights.scales[col][kStep]) * bit_cast<float>(rows.scales[kRow][kStep]);
    }
    [[clang::always_inline]] meanwhile(Constant<kStep>{});
#pragma unroll
    for (int n = 0; n < 4 * kColTiles; ++n) {
      float sum = multiply_add(products[n / 4][n % 4], scales[n / 4], acc[n / 4][n % 4]);
      pin(sum);  // Keeps it out of a packed instruction, which would wait for other waves' MFMAs.
      acc[n / 4][n % 4] = sum;
    }
  }
};

}  // namespace ws::matmul
