// What is done to a key, or to a head of a query. A lane brings eight bf16, and each step rounds to
// bf16 again, as the model's own operations do. All lanes must be active.
#pragma once

#include "../../_device/indexer/writer.hpp"
#include "../../_device/rope.hpp"

namespace ws::indexer {

constexpr u32 kRotated = 64;  // The first channels.

WS_DEVICE float sum_over_row(f32x4 values) {
  return reduce_neighbours<kRowLanes>(values.x + values.y + values.z + values.w, Sum());
}

WS_DEVICE u32x4 layer_norm(u32x4 values, const float* weight, const float* bias, float eps) {
  f32x4 low = unpack_bf16(low_half(values)), high = unpack_bf16(high_half(values));
  const float mean = sum_over_row(low + high) / kChannels;
  low -= mean, high -= mean;
  const float factor = fast_rsqrt(sum_over_row(low * low + high * high) / kChannels + eps);
  return join(pack_bf16(low * factor * load<f32x4>(weight) + load<f32x4>(bias)),
              pack_bf16(high * factor * load<f32x4>(weight + 4) + load<f32x4>(bias + 4)));
}

template <Dtype kTable, bool kNeox>
WS_DEVICE u32x4 rotate(u32x4 values, const Rope<Dtype::bf16, kTable, kRotated, kNeox>& rope) {
  u32x4 other = values;
  if constexpr (kNeox) {
#pragma unroll
    for (int n = 0; n < 4; ++n) other[n] = shuffle(values[n], lane_index() ^ kRotated / 16);
  }
  const Eight turned = rope.rotate(Eight::unpack<Dtype::bf16>(values),
                                   Eight::unpack<Dtype::bf16>(other), first_channel() % kRotated);
  u32x4 packed = turned.pack<Dtype::bf16>();
  pin(packed);  // Or the tables' loads would sink into a branch, behind the norm.
  return first_channel() < kRotated ? packed : values;
}

template <bool kPowerOfTwo>
WS_DEVICE auto quantize_query(u32x4 values) {
  using quant::Fp8Rule;
  using Quantizer = quant::Fp8Quantizer<kPowerOfTwo ? Fp8Rule::pow2 : Fp8Rule::reciprocal>;
  return Quantizer::template in_neighbours<kRowLanes, u32x4, 1>({values});
}

}  // namespace ws::indexer
