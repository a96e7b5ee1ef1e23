// FP8 x FP8. E8M0 scales go to the MFMA, the same one from each of a row's four lanes. fp32 scales
// cannot, so each K step's product starts from zero, and is scaled as it joins the accumulators.
#pragma once

#include "mxfp8.hpp"
#include "product.hpp"

namespace ws::matmul {

template <>
struct Product<Format::fp8> {
  static constexpr int kPasses = 8;

  // Each step's products are scaled after the next step's MFMAs have started.
  template <int kRow, int kSteps, class Rows, class Weights, int kColTiles, class Meanwhile>
  static WS_DEVICE void add(const Rows& rows, const Weights& weights, f32x4 (&acc)[kColTiles],
                            Meanwhile meanwhile) {
    f32x4 products[kSteps][kColTiles];
    float scales[kSteps][kColTiles];  // A lane's results are all in one row.
    const auto join = [&](int step) {
#pragma unroll
      for (int n = 0; n < 4 * kColTiles; ++n) {
        const int col = n / 4;
        float sum = multiply_add(products[step][col][n % 4], scales[step][col], acc[col][n % 4]);
        pin(sum);  // Keeps it out of a packed instruction, which would wait for the MFMAs.
        acc[col][n % 4] = sum;
      }
    };
    unrolled<kSteps>([&](auto step) {
      const float row_scale = bit_cast<float>(rows.scales[kRow][step]);
#pragma unroll
      for (int col = 0; col < kColTiles; ++col) {
        products[step][col] =
            mfma_f32_16x16x128_fp8(weights.codes[col][step], rows.codes[kRow][step], 0);
        pin(products[step][col]);
        scales[step][col] = row_scale * bit_cast<float>(weights.scales[col][step]);
      }
      [[clang::always_inline]] meanwhile(step);
      if constexpr (step > 0) [[clang::always_inline]]
        join(step - 1);
    });
    [[clang::always_inline]] join(kSteps - 1);
  }
};

}  // namespace ws::matmul
