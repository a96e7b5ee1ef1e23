// What differs between formats in the main loop. Those whose scales the MFMA can apply share this,
// and the others have a header each.
#pragma once

#include "weights.hpp"

namespace ws::matmul {

// `add` adds the products of row tile kRow to its accumulators, and calls `meanwhile(step)` once
// each K step's MFMAs have begun. The weights are the A operand, so that a lane gets neighbouring
// columns.
template <Format kActivations>
struct Product {
  static constexpr int kPasses = 4 * kStepChunks<kActivations>;  // Of four cycles, for an MFMA.

  template <int kRow, int kSteps, class Rows, class Weights, int kColTiles, class Meanwhile>
  static WS_DEVICE void add(const Rows& rows, const Weights& weights, f32x4 (&acc)[kColTiles],
                            Meanwhile meanwhile) {
    unrolled<kSteps * kColTiles>([&](auto index) {
      constexpr int kCol = index % kColTiles, kStep = index / kColTiles;
      if constexpr (kCol == 0 && kStep > 0) space_chain<kPasses, kColTiles>();
      acc[kCol] = mfma_scale_f32_16x16x128_f8f6f4<Weights::scale_byte(kCol, kStep),
                                                  Rows::scale_byte(kRow, kStep)>(
          weights.codes[kCol][kStep], weights.scales[kCol][kStep], rows.codes[kRow][kStep],
          rows.scales[kRow][kStep], acc[kCol]);
      if constexpr (kCol == 0) [[clang::always_inline]]
        meanwhile(Constant<kStep>{});
    });
  }
};

}  // namespace ws::matmul
