// Conversions between bf16 and FP4 (e2m1), for which sm_90 has no instructions.
#pragma once

#include "base.hpp"
#include "convert.hpp"

namespace ws {

// The bits of `a` where kMask is set, and those of `b` elsewhere. nvcc would take two instructions.
template <u32 kMask>
WS_DEVICE u32 select_bits(u32 a, u32 b) {
  asm("lop3.b32 %0, %0, %1, %2, 0xE4;" : "+r"(a) : "r"(b), "n"(kMask));
  return a;
}

// Eight FP4 codes as bf16 values 2^126 times too small; pair n holds codes n and n + 4. A code's
// three magnitude bits go to bits 6 to 8 and its sign to bit 15, which is six places further from
// them than in the code. Each select_bits opens that gap for two pairs at once.
WS_DEVICE u32x4 fp4_to_tiny_bf16(u32 codes) {
  const u32 low = select_bits<0x00770077>(codes, codes << 6);
  const u32 high = select_bits<0x88008800>(codes, codes >> 6);
  return u32x4{low << 6, low << 2, high << 4, high} & 0x81C081C0;
}

// Up to this E8M0 byte, the scale times 2^126 fits in a bf16, so one multiplication both undoes the
// 2^-126 and applies the scale.
constexpr u32 kMostRebiasedScale = 128;

// The pair of bf16 for that multiplication: from an E8M0 byte in each half of `scales`, or from one
// byte for both halves.
constexpr WS_DEVICE u32 rebias_e8m0(u32 scales) { return (scales + 126 * 0x00010001) << 7; }
constexpr WS_DEVICE u32 tiny_to_scaled(u32 byte) { return (byte + 126) * 0x00800080; }

// scales / smaller_scales as a pair of bf16, from an E8M0 byte in each half of both. It is the
// second factor for scales above kMostRebiasedScale.
WS_DEVICE u32 e8m0_quotients(u32 scales, u32 smaller_scales) {
  const u32 quotients = (scales - smaller_scales + kUnitScale * 0x00010001) << 7;
  return multiply_add_bf16x2(scales << 7, 0, quotients);  // The product makes NaN of 255.
}

// Eight FP4 codes as bf16, times the pair of bf16 in `scales`. Pair n holds codes n and n + 4.
WS_DEVICE u32x4 fp4_to_bf16_interleaved(u32 codes, u32 scales) {
  const u32x4 pairs = multiply_bf16x2(fp4_to_tiny_bf16(codes), tiny_to_scaled(kUnitScale));
  return multiply_bf16x2(pairs, scales);
}

// Reorders eight bf16 as `fp4_to_bf16_interleaved` does its codes.
WS_DEVICE u32x4 interleave_bf16(u32x4 v) {
  return {low_halves(v.x, v.z), high_halves(v.x, v.z), low_halves(v.y, v.w), high_halves(v.y, v.w)};
}

// Quantises eight bf16 to FP4 under `scale` and dequantises them again. Between a power of two p
// and 2p, FP4's step is p / 2, as bf16's is near 96 p; so adding 96 p and subtracting it rounds to
// FP4.
WS_DEVICE u32x4 round_to_fp4(u32x4 values, u32 scale) {
  constexpr u32 kOne = 0x3F803F80, kSix = 0x40C040C0, k96 = 0x42C042C0, kSigns = 0x80008000;
  const u32 reciprocal = (2 * kUnitScale - scale) * 0x00800080, scales = e8m0_to_bf16x2(scale);
#pragma unroll
  for (int n = 0; n < 4; ++n) {
    u32 pair = multiply_bf16x2(values[n], reciprocal);
    asm("min.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(kSix));
    const u32 power = larger_u16x2(pair & 0x7F807F80, kOne);
    pair = multiply_add_bf16x2(power, k96 | kSigns, multiply_add_bf16x2(power, k96, pair));
    values[n] = multiply_bf16x2(pair, scales);
  }
  return values;
}

constexpr u32 kQuickFp4End = 0x7C00;  // The bits of 2^121.

// The same in three instructions for a pair, rather than seven, if every magnitude is under both
// kQuickFp4End and 7 times the scale. Near 64 v, bf16's step is what FP4's is near v, so taking
// 64 v away and adding it again rounds v. FP4's step stops shrinking at twice the scale, so values
// under `least` take 64 times that instead.
WS_YIELDS WS_DEVICE u32x4 quickly_round_to_fp4(u32x4 values, u32 scale) {
  constexpr u32 k64 = 0x42804280, kSigns = 0x80008000;
  const u32 least = larger(scale * 0x00800080 + 0x00400040, 0x00600060u);  // 1.5 times the scale.
#pragma unroll
  for (int n = 0; n < 4; ++n) {
    const u32 pair = larger_magnitude_bf16x2(values[n], least);
    values[n] = multiply_add_bf16x2(pair, k64, multiply_add_bf16x2(pair, k64 | kSigns, values[n]));
  }
  return values;
}

// As round_to_fp4, for e4m3 under a scale that leaves nothing above 448. Its step is p / 8, as
// bf16's is near 24 p, down to p = 1 / 64.
WS_DEVICE u32x4 round_to_fp8(u32x4 values, u32 scale) {
  constexpr u32 kLeastNormal = 0x3C803C80, k24 = 0x41C041C0, kSigns = 0x80008000;
  const u32 reciprocal = (2 * kUnitScale - scale) * 0x00800080, scales = e8m0_to_bf16x2(scale);
#pragma unroll
  for (int n = 0; n < 4; ++n) {
    u32 pair = multiply_bf16x2(values[n], reciprocal);
    const u32 power = larger_u16x2(pair & 0x7F807F80, kLeastNormal);
    pair = multiply_add_bf16x2(power, k24 | kSigns, multiply_add_bf16x2(power, k24, pair));
    values[n] = multiply_bf16x2(pair, scales);
  }
  return values;
}

// The code of a scaled magnitude y is min(2y, y + 2, y / 2 + 4, 7), rounded. From 64 up a bf16's
// step is 1 / 2, so adding half of each of those lines to 64 leaves its rounded value in the low
// bits.
WS_DEVICE u32 bf16_to_fp4(u32x4 values, u32 scale) {
  constexpr u32 kOneHalf = 0x3F003F00, k64 = 0x42804280, kCode = 0x00010001;
  const u32 steep = (2 * kUnitScale - scale) * 0x00800080;  // The scale's reciprocal.
  const u32 middle = multiply_bf16x2(steep, kOneHalf), flat = multiply_bf16x2(middle, kOneHalf);
  u32x4 pairs;
#pragma unroll
  for (int n = 0; n < 4; ++n) {
    const auto line = [&](u32 slope, u32 intercept) {
      return multiply_add_bf16x2(values[n] & 0x7FFF7FFF, slope, k64 + intercept * kCode);
    };
    const u32 least = __vimin3_u16x2(line(steep, 0), line(middle, 2), line(flat, 4));
    pairs[n] = __vminu2(least, k64 + 7 * kCode);
  }
  const auto four_codes = [&](int n) {  // In bytes 0 and 2.
    const u32 signs = __byte_perm(values[n], values[n + 1], 0x7531) >> 4 & 0x08080808;
    const u32 bytes = (__byte_perm(pairs[n], pairs[n + 1], 0x6420) & 0x07070707) | signs;
    return bytes | bytes >> 4;
  };
  return __byte_perm(four_codes(0), four_codes(2), 0x6420);
}

}  // namespace ws
