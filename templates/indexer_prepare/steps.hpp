// What is done to a key, or to a head of a query. A lane brings eight bf16, and each step rounds to
// bf16 again, as the model's own operations do. All lanes must be active.
#pragma once

#include "../../_device/indexer/writer.hpp"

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

WS_DEVICE f32x4 load_four(const float* table) { return load<f32x4>(table); }
WS_DEVICE f32x4 load_four(const bf16* table) { return unpack_bf16(load<u32x2>(table)); }

template <bool kNeox, class Table>
WS_DEVICE u32x4 rotate(u32x4 values, const Table* cos, const Table* sin) {
  const u32 channel = first_channel() % kRotated;
  u32x4 turned;
  if constexpr (kNeox) {
    u32x4 other;
#pragma unroll
    for (int n = 0; n < 4; ++n) other[n] = shuffle(values[n], lane_index() ^ 4);
    const float sign = channel < kRotated / 2 ? -1 : 1;
    const auto turn = [&](u32x2 mine, u32x2 theirs, u32 pair) {
      return pack_bf16(unpack_bf16(mine) * load_four(cos + pair) +
                       unpack_bf16(theirs) * sign * load_four(sin + pair));
    };
    turned = join(turn(low_half(values), low_half(other), channel % 32),
                  turn(high_half(values), high_half(other), channel % 32 + 4));
  } else {
    const f32x4 c = load_four(cos + channel / 2), s = load_four(sin + channel / 2);
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      const f32x2 x = unpack_bf16(values[n]);
      turned[n] = pack_bf16(f32x2{x.x * c[n] - x.y * s[n], x.y * c[n] + x.x * s[n]});
    }
  }
  return first_channel() < kRotated ? turned : values;
}

template <bool kPowerOfTwo>
WS_DEVICE auto quantize_query(u32x4 values) {
  using quant::Fp8Rule;
  using Quantizer = quant::Fp8Quantizer<kPowerOfTwo ? Fp8Rule::pow2 : Fp8Rule::reciprocal>;
  return Quantizer::template in_neighbours<kRowLanes, u32x4, 1>({values});
}

}  // namespace ws::indexer
