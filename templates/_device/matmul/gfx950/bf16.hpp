// Activations in 16 bits, times weights of the same type or MXFP4. A K step takes four MFMAs.
#pragma once

#include "product.hpp"

namespace ws::matmul {

template <Format kActivations>
  requires(kStepChunks<kActivations> == 4)
struct Product<kActivations> {
  static constexpr int kPasses = 4;

  template <int kRow, int kSteps, class Rows, class Weights, int kColTiles, class Meanwhile>
  static WS_DEVICE void add(const Rows& rows, const Weights& weights, f32x4 (&acc)[kColTiles],
                            Meanwhile meanwhile) {
    unrolled<4 * kSteps>([&](auto index) {
      constexpr int kStep = index / 4, kChunk = index % 4;
      if constexpr (index > 0) space_chain<kPasses, kColTiles>();
      const u32x4 b = chunk<kChunk>(rows.codes[kRow][kStep]);
      unrolled<kColTiles>(
          [&](auto col) { acc[col] = mfma(operand<col, kStep, kChunk>(weights), b, acc[col]); });
      if constexpr (kChunk == 0) [[clang::always_inline]]
        meanwhile(Constant<kStep>{});
    });
  }

  static WS_DEVICE f32x4 mfma(u32x4 a, u32x4 b, f32x4 c) {
    return kActivations == Format::bf16 ? mfma_f32_16x16x32_bf16(a, b, c)
                                        : mfma_f32_16x16x32_f16(a, b, c);
  }

 private:
  template <int kIndex>
  static WS_DEVICE u32x4 chunk(Vector<u32, 16> chunks) {
    return {chunks[4 * kIndex], chunks[4 * kIndex + 1], chunks[4 * kIndex + 2],
            chunks[4 * kIndex + 3]};
  }

  // Widening is exact. The compiler does it once for all row tiles.
  template <int kCol, int kStep, int kIndex, class Weights>
  static WS_DEVICE u32x4 operand(const Weights& weights) {
    if constexpr (Weights::kChunks == 4) {
      return chunk<kIndex>(weights.codes[kCol][kStep]);
    } else {
      static_assert(kActivations == Format::bf16, "float16 lacks the range of MXFP4");
      const u32 scale = weights.scales[kCol][kStep] >> 8 * Weights::scale_byte(kCol, kStep) & 0xFF;
      return fp4_to_bf16(weights.codes[kCol][kStep][kIndex], u32x4(scale));
    }
  }
};

}  // namespace ws::matmul
