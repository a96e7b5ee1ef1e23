// One K step of a wave's product. The weights are the MFMA's first operand, in two tiles.
#pragma once

#include "../operands.hpp"

namespace ws::batched {

struct Product {
  // Launches never overlap here, so there is no wait to fill.
  static WS_DEVICE void prefetch(const void*) {}

  template <Problem P>
  static WS_DEVICE void run(const Weights<P>& w, const Activations<P> (&x)[1], Eight (&sums)[1]) {
    f32x4(&tiles)[2] = sums[0].halves;
    tiles[0] = tiles[1] = f32x4(0);
    float scale = 1;
    if constexpr (!P.quantize_x) {
#pragma unroll
      for (int n = 0; n < 8; ++n) {
        const u32x4 a = widened(w, n % 2, n / 2), b = x[0].chunks[n / 2];
        tiles[n % 2] = P.dtype == Dtype::bf16 ? mfma_f32_16x16x32_bf16(a, b, tiles[n % 2])
                                              : mfma_f32_16x16x32_f16(a, b, tiles[n % 2]);
        if (n % 2 && n < 7) space_chain<4, 2>();
      }
    } else if constexpr (P.w_dtype == Dtype::mxfp4) {
      const auto block = Fp4::in_neighbours(x[0].for_fp4().chunks);
#pragma unroll
      for (int n = 0; n < 2; ++n) {
        tiles[n] = mfma_scale_f32_16x16x128_f8f6f4(w.words[n][0], w.scales[n], block.codes,
                                                   block.scale, tiles[n]);
      }
    } else {
      const auto group = x[0].to_fp8();
      u32x8 codes;
#pragma unroll
      for (int n = 0; n < 8; ++n) codes[n] = group.codes[n];
#pragma unroll
      for (int n = 0; n < 2; ++n) {
        tiles[n] = mfma_scale_f32_16x16x128_f8f6f4(join(w.words[n][0], w.words[n][1]), kUnitScale,
                                                   codes, kUnitScale, tiles[n]);
      }
      scale = group.scale.value;
    }
    // Branches follow. clang could sink an MFMA into one, and counts too few wait states across.
    pin(tiles[0]), pin(tiles[1]);
    wait_states<12>();
    pin(tiles[0]), pin(tiles[1]);
    sums[0] = sums[0] * scale;
  }

  template <Problem P>
  static WS_DEVICE u32x4 widened(const Weights<P>& w, int tile, int chunk) {
    if constexpr (P.w_dtype == Dtype::mxfp4) {
      return fp4_to_bf16(w.words[tile][0][chunk], u32x4(w.scales[tile]));
    } else if constexpr (P.w_dtype == Dtype::fp8_e4m3) {
      return w.template widened<P.dtype>(tile, chunk);
    } else {
      return w.words[tile][chunk];
    }
  }
};

}  // namespace ws::batched
