// One K step of a wave's product, on 16-bit MMAs. The tokens are the first operand and the weights
// the second, in tiles of 8 rows. Quantised operands are widened exactly.
#pragma once

#include "../operands.hpp"

namespace ws::batched {

struct Product {
  static WS_DEVICE void prefetch(const void* weights) { ws::prefetch(weights); }

  // A tile of tokens as the MMA takes it.
  template <Problem P>
  struct Operand {
    Activations<P> rows[2];
    float scales[2];
  };

  template <Problem P>
  static WS_DEVICE Operand<P> operand(const Activations<P> (&x)[2]) {
    Operand<P> result = {.scales = {1, 1}};
#pragma unroll
    for (int n = 0; n < 2; ++n) result.rows[n] = converted(x[n], result.scales[n]);
    return result;
  }

  template <Problem P>
  static WS_DEVICE void run(const Weights<P>& w, const Operand<P>& x, Eight (&sums)[2]) {
#pragma unroll
    for (int tile = 0; tile < P.columns / 8; ++tile) {
      f32x4 sum = 0;
#pragma unroll
      for (int n = 0; n < 8; ++n) {
        const u32x4 top = x.rows[0].chunks[n / 2], bottom = x.rows[1].chunks[n / 2];
        const u32x4 row = widened(w, tile, n / 2);
        const int i = n % 2 * 2;
        const u32x4 a = {top[i], bottom[i], top[i + 1], bottom[i + 1]};
        const u32x2 b = {row[i], row[i + 1]};
        sum = kOperands<P> == Dtype::bf16 ? mma_m16n8k16_bf16(a, b, sum)
                                          : mma_m16n8k16_f16(a, b, sum);
      }
#pragma unroll
      for (int n = 0; n < 4; ++n) {
        sums[n / 2].halves[tile / 2][tile % 2 * 2 + n % 2] = sum[n] * x.scales[n / 2];
      }
    }
  }

  // FP8 widens fastest to fp16, and MXFP4 needs bf16's range.
  template <Problem P>
  static constexpr Dtype kOperands = P.w_dtype == Dtype::mxfp4 ? Dtype::bf16
                                     : P.quantize_x            ? Dtype::fp16
                                                               : P.dtype;

  template <Problem P>
  static WS_DEVICE Activations<P> converted(Activations<P> x, float& scale) {
    if constexpr (P.w_dtype == Dtype::mxfp4) {
      x = x.for_fp4();
      const u32 block_scale = Fp4::scale_for(quant::peak_of(x.chunks));
#pragma unroll
      for (u32x4& chunk : x.chunks) {
        chunk = interleave_bf16(P.quantize_x ? round_to_fp4(chunk, block_scale) : chunk);
      }
    } else if constexpr (P.quantize_x) {
      const auto group = x.to_fp8();
#pragma unroll
      for (int n = 0; n < 4; ++n) {
        x.chunks[n] = join(fp8_to_half(group.codes[2 * n]), fp8_to_half(group.codes[2 * n + 1]));
      }
      scale = group.scale.value;
    }
    return x;
  }

  template <Problem P>
  static WS_DEVICE u32x4 widened(const Weights<P>& w, int tile, int chunk) {
    if constexpr (P.w_dtype == Dtype::mxfp4) {
      return fp4_to_bf16_interleaved(w.words[tile][0][chunk], e8m0_to_bf16x2(w.scales[tile]));
    } else if constexpr (P.w_dtype != Dtype::fp8_e4m3) {
      return w.words[tile][chunk];
    } else if constexpr (kOperands<P> == Dtype::fp16) {
      const u32x4 codes = w.words[tile][chunk / 2];
      return join(fp8_to_half(codes[chunk % 2 * 2]), fp8_to_half(codes[chunk % 2 * 2 + 1]));
    } else {
      return w.template widened<Dtype::bf16>(tile, chunk);
    }
  }
};

}  // namespace ws::batched
