// The format of MXFP8 activations and MXFP4 weights. Both scales go to the MFMA.
#pragma once

#include "../fp8_rounding.hpp"
#include "format.hpp"

namespace ws::moe {

template <Problem kProblem>
struct Format<kProblem, Dtype::mxfp8> {
  static constexpr int kMfmaChunks = 2, kPasses = 8;

  template <int kChunk, class Panels, int kColTiles>
  static WS_DEVICE void add(const Panels& panels, const Operand* rows, f32x4 (&acc)[kColTiles]) {
    constexpr int kStep = kChunk / kMfmaChunks;
    const u32x8 codes = join(rows[0].chunk, rows[1].chunk);
    unrolled<kColTiles>([&](auto col) {
      acc[col] = mfma_scale_f32_16x16x128_f8f6f4<Panels::scale_byte(col, kStep), kStep>(
          panels.codes[col][kStep], panels.scales[col][kStep], codes, rows->scales, acc[col]);
    });
  }

  struct Writer {
    static constexpr bool kFinishesWithBarrier = false;

    WS_DEVICE Writer(u8* values, u8* scales, u32 rows, u32*) : h(values, scales, rows) {}

    // A panel is two of its K step's eight chunks. This places them as `mxfp8_chunk` finds them.
    WS_DEVICE void store(u32 row, bool exists, u32 panel, u32x4 octet) const {
      const u32x4 chunks[] = {octet};
      const auto [codes, scale] = Fp8Rounding<kProblem>::Rule::in_column(chunks);
      const u32 block = panel / 4 * 4 + panel % 2 * 2;  // The second chunk lies right after.
      h.store(row, exists, block, panel / 2 % 2, octet_column(), codes[0]);
      h.store_scale(row, exists, panel * kPanelColumns + octet_column(), scale.e8m0);
    }

    WS_DEVICE void finish(const MTile&, u32, u32) const {}

    Intermediates<kProblem> h;
  };
};

}  // namespace ws::moe
