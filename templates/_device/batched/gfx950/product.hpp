// One K step of a wave's product. The weights are the MFMA's first operand, in one or two tiles.
#pragma once

#include "../operands.hpp"

namespace ws::batched {

struct Product {
  // Launches never overlap here, so there is no wait to fill.
  static WS_DEVICE void prefetch(const void*) {}

  // A tile of tokens as the MFMA takes it.
  template <Problem P>
  static WS_DEVICE auto operand(const Activations<P> (&x)[1]) {
    if constexpr (!P.quantize_x) return x[0];
    else if constexpr (P.w_dtype == Dtype::mxfp4) return Fp4::in_neighbours(x[0].for_fp4().chunks);
    else return x[0].to_fp8();
  }

  template <Problem P, class Operand>
  static WS_DEVICE void run(const Weights<P>& w, const Operand& x, Eight (&sums)[1]) {
    constexpr int kCount = P.columns / 16;
    f32x4(&tiles)[2] = sums[0].halves;
    tiles[0] = tiles[1] = f32x4(0);
    float scale = 1;
    if constexpr (!P.quantize_x) {
#pragma unroll
      for (int n = 0; n < 4 * kCount; ++n) {
        const u32x4 a = widened(w, n % kCount, n / kCount), b = x.chunks[n / kCount];
        f32x4& tile = tiles[n % kCount];
        if (n > 0 && n % kCount == 0) space_chain<4, kCount>();
        tile = P.dtype == Dtype::bf16 ? mfma_f32_16x16x32_bf16(a, b, tile)
                                      : mfma_f32_16x16x32_f16(a, b, tile);
      }
    } else if constexpr (P.w_dtype == Dtype::mxfp4) {
#pragma unroll
      for (int n = 0; n < kCount; ++n) {
        tiles[n] =
            mfma_scale_f32_16x16x128_f8f6f4(w.words[n][0], w.scales[n], x.codes, x.scale, tiles[n]);
      }
    } else {
      u32x8 codes;
#pragma unroll
      for (int n = 0; n < 8; ++n) codes[n] = x.codes[n];
#pragma unroll
      for (int n = 0; n < kCount; ++n) {
        tiles[n] = mfma_f32_16x16x128_fp8(join(w.words[n][0], w.words[n][1]), codes, tiles[n]);
      }
      scale = x.scale.value;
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
