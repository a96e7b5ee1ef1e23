// What is done to a key, or to a head of a query. Each step rounds to bf16, as the model's own
// operations do. All lanes must be active.
#pragma once

#include "../../_device/indexer/writer.hpp"
#include "../../_device/rope.hpp"

namespace ws::indexer {

WS_DEVICE float sum_over_row(f32x4 values) {
  return reduce_neighbours<kRowLanes>(values.x + values.y + values.z + values.w, Sum());
}

WS_DEVICE Halves layer_norm(Halves values, const float* weight, const float* bias, float eps) {
  f32x4 quads[4], squares = 0;
#pragma unroll
  for (u32 n = 0; n < 4; ++n)
    quads[n] = Eight::unpack<Dtype::bf16>(values.chunks[n / 2]).halves[n % 2];
  const float mean = sum_over_row(quads[0] + quads[1] + quads[2] + quads[3]) / kChannels;
#pragma unroll
  for (f32x4& quad : quads) quad -= mean, squares += quad * quad;
  const float factor = fast_rsqrt(sum_over_row(squares) / kChannels + eps);
  const auto finish = [&](u32 n) {
    const u32 channel = n / 2 * kHalf + first_channel() + n % 2 * 4;
    return pack_bf16(quads[n] * factor * load<f32x4>(weight + channel) +
                     load<f32x4>(bias + channel));
  };
  return {{join(finish(0), finish(1)), join(finish(2), finish(3))}};
}

// Only the first half is rotated.
template <Dtype kTable, bool kNeox>
WS_DEVICE Halves rotate(Halves values, const Rope<Dtype::bf16, kTable, kHalf, kNeox>& rope) {
  const u32x4 own = values.chunks[0];
  u32x4 other = own;
  if constexpr (kNeox) {
#pragma unroll
    for (int n = 0; n < 4; ++n) other[n] = shuffle(own[n], lane_index() ^ kRowLanes / 2);
  }
  const Eight turned = rope.rotate(Eight::unpack<Dtype::bf16>(own),
                                   Eight::unpack<Dtype::bf16>(other), first_channel());
  return {{turned.pack<Dtype::bf16>(), values.chunks[1]}};
}

template <bool kPowerOfTwo>
WS_DEVICE auto quantize_query(const Halves& values) {
  using quant::Fp8Rule;
  using Quantizer = quant::Fp8Quantizer<kPowerOfTwo ? Fp8Rule::pow2 : Fp8Rule::reciprocal>;
  return Quantizer::template in_neighbours<kRowLanes>(values.chunks);
}

}  // namespace ws::indexer
