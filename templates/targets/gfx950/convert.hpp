// Conversions between float, bf16, half, FP8 (OCP e4m3) and FP4 (e2m1). ISA 6.7 and 7.3.
//
// Packed values run from the low bits up. Narrowing rounds to nearest even.
#pragma once

#include "base.hpp"

namespace ws {

// 2^(byte - 127), for an E8M0 byte from 1 to 254.
WS_DEVICE float e8m0_to_float(u32 byte) { return bit_cast<float>(byte << 23); }

WS_DEVICE f32x2 unpack_bf16(u32 pair) {
  return {bit_cast<float>(pair << 16), bit_cast<float>(pair & 0xFFFF0000)};
}

WS_DEVICE f32x4 unpack_bf16(u32x2 quad) {
  return __builtin_shufflevector(unpack_bf16(quad.x), unpack_bf16(quad.y), 0, 1, 2, 3);
}

WS_DEVICE u32 pack_bf16(f32x2 pair) {
  return bit_cast<u32>(__builtin_convertvector(pair, Vector<__bf16, 2>));
}

WS_DEVICE u32x2 pack_bf16(f32x4 quad) { return {pack_bf16(quad.xy), pack_bf16(quad.zw)}; }

WS_YIELDS WS_DEVICE f32x2 unpack_half(u32 pair) {
  return __builtin_convertvector(bit_cast<Vector<_Float16, 2>>(pair), f32x2);
}

WS_YIELDS WS_DEVICE u32x2 pack_half(f32x4 quad) {
  return bit_cast<u32x2>(__builtin_convertvector(quad, Vector<_Float16, 4>));
}

WS_DEVICE f32x4 unpack_fp8(u32 quad) {
  const f32x2 low = __builtin_amdgcn_cvt_pk_f32_fp8(quad, false);
  const f32x2 high = __builtin_amdgcn_cvt_pk_f32_fp8(quad, true);
  return {low.x, low.y, high.x, high.y};
}

// Does not saturate: a magnitude that rounds above 448 gives NaN.
WS_DEVICE u32 pack_fp8(f32x4 quad) {
  const u32 low = __builtin_amdgcn_cvt_pk_fp8_f32(quad.x, quad.y, 0, false);
  return __builtin_amdgcn_cvt_pk_fp8_f32(quad.z, quad.w, low, true);
}

// Clamps the magnitudes to 448 first. NaN stays NaN.
WS_DEVICE u32 pack_fp8_saturating(f32x4 quad) {
  constexpr float kLargest = 448;
  quad = quad > kLargest ? kLargest : quad;
  return pack_fp8(quad < -kLargest ? -kLargest : quad);
}

// The two FP4 codes in byte `kByte` of `codes`, times their E8M0 scale, as a pair of bf16.
template <int kByte>
WS_DEVICE u32 fp4_to_bf16(u32 codes, u32 scale) {
  if constexpr (kMiscompilesBuiltins && (kByte == 1 || kByte == 2)) {  // clang 20 swaps these.
    return fp4_to_bf16<0>(codes >> 8 * kByte, scale);
  }
  return bit_cast<u32>(
      __builtin_amdgcn_cvt_scalef32_pk_bf16_fp4(codes, e8m0_to_float(scale), kByte));
}

// Element n of the result is the pair of codes in byte n of `codes`, times scale n.
WS_DEVICE u32x4 fp4_to_bf16(u32 codes, u32x4 scales) {
  return {fp4_to_bf16<0>(codes, scales.x), fp4_to_bf16<1>(codes, scales.y),
          fp4_to_bf16<2>(codes, scales.z), fp4_to_bf16<3>(codes, scales.w)};
}

// Eight bf16 values, divided by 2^(scale - 127), as FP4 codes. Saturates at 6.
WS_DEVICE u32 bf16_to_fp4(u32x4 values, u32 scale) {
  using Pair = Vector<__bf16, 2>;
  // The instruction reads only the divisor's exponent field. Scale 0 is still passed as the
  // denormal 2^-127, so that no block is divided by a float zero.
  const float divisor = bit_cast<float>(larger(scale << 23, 1u << 22));
  u32 codes = values.x;  // Every byte is replaced; starting from a dying register saves a move.
  codes = __builtin_amdgcn_cvt_scalef32_pk_fp4_bf16(codes, bit_cast<Pair>(values.x), divisor, 0);
  codes = __builtin_amdgcn_cvt_scalef32_pk_fp4_bf16(codes, bit_cast<Pair>(values.y), divisor, 1);
  codes = __builtin_amdgcn_cvt_scalef32_pk_fp4_bf16(codes, bit_cast<Pair>(values.z), divisor, 2);
  return __builtin_amdgcn_cvt_scalef32_pk_fp4_bf16(codes, bit_cast<Pair>(values.w), divisor, 3);
}

}  // namespace ws
