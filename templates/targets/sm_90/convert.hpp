// Conversions between float, bf16, half, FP8 (OCP e4m3) and E8M0 scales.
//
// Packed values run from the low bits up. Narrowing rounds to nearest even; widening is exact.
#pragma once

#include "base.hpp"

namespace ws {

constexpr u32 kUnitScale = 127;

WS_DEVICE float e8m0_to_float(u32 byte) { return bit_cast<float>(byte << 23); }

// Any E8M0 scale, as two equal bf16. For bytes 0 and 255 it sets the top mantissa bit, which gives
// 2^-127 in place of zero and NaN in place of infinity.
WS_DEVICE u32 e8m0_to_bf16x2(u32 byte) {
  return (byte << 7 | (byte == 0 || byte == 255 ? 0x40 : 0)) * 0x00010001;
}

WS_DEVICE f32x2 unpack_bf16(u32 pair) {
  return {bit_cast<float>(pair << 16), bit_cast<float>(pair & 0xFFFF0000)};
}

WS_DEVICE f32x4 unpack_bf16(u32x2 quad) {
  const f32x2 low = unpack_bf16(quad.x), high = unpack_bf16(quad.y);
  return {low.x, low.y, high.x, high.y};
}

WS_DEVICE u32 pack_bf16(f32x2 pair) {
  u32 packed;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(packed) : "f"(pair.y), "f"(pair.x));
  return packed;
}

WS_DEVICE u32x2 pack_bf16(f32x4 quad) {
  return {pack_bf16(f32x2{quad.x, quad.y}), pack_bf16(f32x2{quad.z, quad.w})};
}

WS_DEVICE u32x2 pack_half(f32x4 quad) {
  u32x2 packed;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(packed.x) : "f"(quad.y), "f"(quad.x));
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(packed.y) : "f"(quad.w), "f"(quad.z));
  return packed;
}

WS_DEVICE f32x2 unpack_half(u32 pair) {
  f32x2 values;
  asm("cvt.f32.f16 %0, %1;" : "=f"(values.x) : "h"(u16(pair)));
  asm("cvt.f32.f16 %0, %1;" : "=f"(values.y) : "h"(u16(pair >> 16)));
  return values;
}

WS_DEVICE u32x2 fp8_to_half(u32 quad) {
  u32x2 pairs;
  asm("{ .reg .b16 low, high;\n"
      "  mov.b32 {low, high}, %2;\n"
      "  cvt.rn.f16x2.e4m3x2 %0, low;\n"
      "  cvt.rn.f16x2.e4m3x2 %1, high; }"
      : "=r"(pairs.x), "=r"(pairs.y)
      : "r"(quad));
  return pairs;
}

WS_DEVICE f32x4 unpack_fp8(u32 quad) {
  const u32x2 pairs = fp8_to_half(quad);
  const f32x2 low = unpack_half(pairs.x), high = unpack_half(pairs.y);
  return {low.x, low.y, high.x, high.y};
}

WS_DEVICE u32 pack_fp8_saturating(f32x4 quad) {
  u16 low, high;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(low) : "f"(quad.y), "f"(quad.x));
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(high) : "f"(quad.w), "f"(quad.z));
  return low_halves(low, high);
}

// For magnitudes that round to at most 448. Hopper has no conversion that does not saturate.
WS_YIELDS WS_DEVICE u32 pack_fp8(f32x4 quad) { return pack_fp8_saturating(quad); }

// Exchanges bytes 1 and 2: a 2 x 2 transposition.
WS_DEVICE u32 transpose_bytes(u32 quad) { return __byte_perm(quad, 0, 0x3120); }

WS_DEVICE u32 multiply_bf16x2(u32 a, u32 b) {
  asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

WS_DEVICE u32x4 multiply_bf16x2(u32x4 pairs, u32 factors) {
#pragma unroll
  for (int n = 0; n < 4; ++n) pairs[n] = multiply_bf16x2(pairs[n], factors);
  return pairs;
}

// a b + c on both halves, rounded once.
WS_DEVICE u32 multiply_add_bf16x2(u32 a, u32 b, u32 c) {
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// The larger magnitude in each half, with the sign of the product. A NaN is the largest.
WS_YIELDS WS_DEVICE u32 larger_magnitude_bf16x2(u32 a, u32 b) {
  asm("max.NaN.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// Two E8M0 scales as a pair of bf16. The maximum turns byte 0 into 2^-127, and the multiplication
// by zero turns byte 255 from infinity into NaN.
WS_DEVICE u32 e8m0_to_bf16x2(u32 low, u32 high) {
  const u32 pair = larger_u16x2((low << 7) + (high << 23), 0x00400040);
  return multiply_add_bf16x2(pair, 0, pair);
}

}  // namespace ws
