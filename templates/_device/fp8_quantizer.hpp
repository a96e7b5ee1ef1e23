// Quantising groups of values to FP8 under a scale of their own. Every family does it with this.
//
// A NaN or an infinity is never lost: its group gets a NaN scale, or it gets a NaN code.
#pragma once

#include "quantizer.hpp"

namespace ws::quant {

// How a group's largest magnitude becomes its scale.
enum class Fp8Rule {
  reciprocal,  // max(amax, 1e-10) * fp32(1 / 448)
  division,    // max(amax, 1e-10) / 448
  pow2,        // The least power of two that is no smaller than either of those.
  cache,       // max(amax, 1e-4) / 448
  cache_pow2,  // The least power of two that is no smaller than that.
  mx,          // As pow2, with no floor but E8M0's own.
  mx_half,     // As mx, but it steps up from a mantissa of 1.5, not above 1.75.
};

struct Fp8Scale {
  float value;
  float inverse;
  u32 e8m0;  // Of a power of two.
};

// A lane's codes, and the scale of the group that they belong to.
template <class Codes, int N>
struct Fp8Quantized {
  Codes codes[N];
  Fp8Scale scale;
};

WS_DEVICE float amax_of(f32x4 values, float amax = 0) {
#pragma unroll
  for (int n = 0; n < 4; ++n) amax = larger(amax, magnitude(values[n]));
  return amax;
}

template <int N>
WS_DEVICE float amax_of(const f32x4 (&values)[N]) {
  float amax = 0;
#pragma unroll
  for (int n = 0; n < N; ++n) amax = amax_of(values[n], amax);
  return amax;
}

template <int N>
WS_DEVICE float amax_of_bf16(const u32x4 (&chunks)[N]) {
  return bit_cast<float>(peak_of(chunks) << 16);
}

// `values` are N times four floats (f32x4), or N times eight bf16 (u32x4).
template <Fp8Rule kRule>
class Fp8Quantizer {
 public:
  static constexpr bool kPowerOfTwo =
      kRule != Fp8Rule::reciprocal && kRule != Fp8Rule::division && kRule != Fp8Rule::cache;

  // Each run of kLanes neighbouring lanes holds a group.
  template <int kLanes, class Values, int N>
  static WS_DEVICE auto in_neighbours(const Values (&values)[N]) {
    u32 amax = amax_bits(values);
    if constexpr (kLanes > 1) amax = reduce_neighbours<kLanes>(amax, Max{});
    return encode_all(values, scale_for(bit_cast<float>(amax)));
  }

  // The four lanes with the same lane_row() hold a group, as an MMA leaves it.
  template <class Values, int N>
  static WS_DEVICE auto in_column(const Values (&values)[N]) {
    const u32 amax = reduce_quarters(amax_bits(values), Max{});
    return encode_all(values, scale_for(bit_cast<float>(amax)));
  }

  static WS_DEVICE Fp8Scale scale_for(float amax) {
    // Magnitudes are compared as integers, where a NaN is the largest.
    const u32 bits = larger(bit_cast<u32>(amax), bit_cast<u32>(kFloor));
    const bool finite = bits < kInfinityBits;
    if constexpr (kPowerOfTwo) {
      const u32 e8m0 = (bits - kHeadroom) >> 23;
      const float value = bit_cast<float>(larger(e8m0 << 23, 1u << 22));  // 2^-127 is a denormal.
      return {finite ? value : kNaN, e8m0_to_float(254 - e8m0), finite ? e8m0 : kNaNScale};
    } else {
      amax = finite ? bit_cast<float>(bits) : kNaN;
      const float value = kRule == Fp8Rule::reciprocal ? amax * (1.0f / 448) : amax / 448;
      return {value, 1 / value, 0};
    }
  }

  // No value may exceed the amax that `scale` is for, as nothing is clamped.
  static WS_DEVICE u32 encode(f32x4 values, Fp8Scale scale) {
    return pack_fp8(values * scale.inverse);
  }

  static WS_DEVICE u32x2 encode(u32x4 bf16_values, Fp8Scale scale) {
    return {encode(unpack_bf16(low_half(bf16_values)), scale),
            encode(unpack_bf16(high_half(bf16_values)), scale)};
  }

 private:
  static constexpr u32 kInfinityBits = 0x7F800000;

  // 448 is 1.75 * 2^8. Taken from the bits of amax, this leaves the scale's exponent.
  static constexpr u32 kHeadroom = (8 << 23) - (kRule == Fp8Rule::mx_half ? 0x400000 : 0x1FFFFF);

  static constexpr float kFloor = kRule == Fp8Rule::mx || kRule == Fp8Rule::mx_half ? 0x1p-119f
                                  : kRule == Fp8Rule::cache || kRule == Fp8Rule::cache_pow2
                                      ? 1e-4f
                                      : 1e-10f;

  template <int N>
  static WS_DEVICE u32 amax_bits(const f32x4 (&values)[N]) {
    return bit_cast<u32>(amax_of(values));
  }

  template <int N>
  static WS_DEVICE u32 amax_bits(const u32x4 (&values)[N]) {
    return bit_cast<u32>(amax_of_bf16(values));
  }

  template <class Values, int N>
  static WS_DEVICE auto encode_all(const Values (&values)[N], Fp8Scale scale) {
    Fp8Quantized<decltype(encode(values[0], scale)), N> result = {.scale = scale};
#pragma unroll
    for (int n = 0; n < N; ++n) result.codes[n] = encode(values[n], scale);
    return result;
  }
};

}  // namespace ws::quant
