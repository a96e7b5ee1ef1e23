// What the main loops leave to the format of the operands: the matrix instruction, and how gate_up
// stores h. This file has MXFP4 and bf16 activations; mxfp8.hpp and fp8.hpp have the others.
#pragma once

#include "../../_device/loops.hpp"
#include "activations.hpp"

namespace ws::moe {

template <Problem kProblem, Dtype kDtype = kProblem.a_dtype>
struct Format {
  static constexpr int kMfmaChunks = 1;  // Of a lane's activations, in one MFMA.
  static constexpr int kPasses = 4;      // Its length, or 0 if it does not write the accumulators.

  // Adds the products of each column tile of `panels` and one MFMA's chunks, from a lane's kChunk.
  template <int kChunk, class Panels, int kColTiles>
  static WS_DEVICE void add(const Panels& panels, const Operand* rows, f32x4 (&acc)[kColTiles]) {
    unrolled<kColTiles>([&](auto col) {
      constexpr int kStep = kChunk / kBlockChunks<kProblem>, kByte = Panels::scale_byte(col, kStep);
      const u32x4 codes = panels.codes[col][kStep];
      const u32 scales = panels.scales[col][kStep];
      if constexpr (kDtype == Dtype::bf16) {
        // Widening is exact, and an MFMA takes any order of K that its operands share.
        const u32x4 widened = fp4_to_bf16(codes[kChunk % 4], u32x4(scales >> 8 * kByte & 0xFF));
        acc[col] = mfma_f32_16x16x32_bf16(widened, rows->chunk, acc[col]);
      } else {
        acc[col] = mfma_scale_f32_16x16x128_f8f6f4<kByte, kStep>(codes, scales, rows->chunk,
                                                                 rows->scales, acc[col]);
      }
    });
  }

  struct Writer {
    static constexpr bool kFinishesWithBarrier = false;

    WS_DEVICE Writer(u8* values, u8* scales, u32 rows, u32*) : h(values, scales, rows) {}

    // Takes a row's bf16 octet at `octet_column()` of a panel, which is one block wide.
    WS_DEVICE void store(u32 row, bool exists, u32 panel, u32x4 octet) const {
      if constexpr (kDtype == Dtype::mxfp4) {
        const auto [codes, scale] = Quantizer<kProblem>::in_column(octet);
        h.store(row, exists, panel, 0, octet_column() / 2, codes);
        h.store_scale(row, exists, panel * kPanelColumns + octet_column(), scale);
      } else {
        h.store(row, exists, panel, octet_column() / 8, 0, octet);
      }
    }

    // Follows the last store to a panel of the M tile at `index` of its list.
    WS_DEVICE void finish(const MTile&, u32 index, u32 panel) const {}

    Intermediates<kProblem> h;
  };
};

}  // namespace ws::moe
