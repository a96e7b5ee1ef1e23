// Quantising blocks of 32 values to MXFP4. Every family that quantises does it with this.
//
// A block that holds an infinity or a NaN gets the NaN scale, and codes that mean nothing.
#pragma once

#include "dtypes.hpp"
#include "mxfp4.hpp"

namespace ws::quant {

constexpr u32 kNaNScale = 255;

enum class ScaleRule { even, floor, rceil, ceil, half };
enum class Ties { even, away };

// Narrows eight values to the bf16 that a Quantizer takes, without changing their scale or codes.
// They are truncated, and the lowest bit is set if that lost anything. Every threshold of a scale
// rule and every tie between codes is a bf16 whose lowest bit is clear, so no value moves onto one
// or across it.
template <dtypes::Dtype kDtype>
WS_DEVICE u32x4 rounded_to_odd(const dtypes::Octet<kDtype>& values) {
  if constexpr (kDtype == dtypes::Dtype::bf16) {
    return values.chunks[0];
  } else {
    u32x4 pairs;
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      const u32x4 wide = bit_cast<u32x4>(values.half(n / 2));
      const u32 first = wide[n % 2 * 2], second = wide[n % 2 * 2 + 1];
      const u32 exact = saturating_sub_u16x2(0x00010001, low_halves(first, second));
      pairs[n] = high_halves(first, second) | (exact ^ 0x00010001);
    }
    return pairs;
  }
}

// The bits of the largest magnitude among kChunks times eight 16-bit values. Magnitudes are
// compared as integers, where a NaN is the largest and so cannot get lost.
template <int kChunks>
WS_DEVICE u32 peak_of(const u32x4 (&values)[kChunks]) {
  u32 pair = 0;
#pragma unroll
  for (int n = 0; n < 4 * kChunks; ++n) {
    pair = larger_u16x2(pair, values[n / 4][n % 4] & 0x7FFF7FFF);
  }
  return larger(pair & 0xFFFF, pair >> 16);
}

WS_DEVICE u32 peak_of(u32x4 values) { return peak_of<1>({values}); }

// A lane's codes, and the E8M0 scale of the block that they belong to.
template <class Codes>
struct Quantized {
  Codes codes;
  u32 scale;
};

// The forms differ in which lanes hold a block. A chunk, one u32x4, is eight of its values.
template <ScaleRule kRule, Ties kTies>
class Quantizer {
 public:
  // Whether every value is under 7 times its scale, and so rounds to a code without saturating.
  static constexpr bool kStaysUnderSeven = kRule != ScaleRule::floor;

  // Each of 4 / kChunks neighbouring lanes holds kChunks consecutive chunks of the block.
  template <int kChunks>
  static WS_DEVICE Quantized<Vector<u32, kChunks>> in_neighbours(const u32x4 (&values)[kChunks]) {
    u32 amax = peak_of(values);
    if constexpr (kChunks < 4) amax = reduce_neighbours<4 / kChunks>(amax, Max{});
    Quantized<Vector<u32, kChunks>> result = {.scale = scale_for(amax)};
#pragma unroll
    for (int n = 0; n < kChunks; ++n) result.codes[n] = encode(values[n], result.scale);
    return result;
  }

  // Lanes 4n to 4n + 3 hold a chunk each, as a coalesced load leaves a block.
  static WS_DEVICE Quantized<u32> in_neighbours(u32x4 values) {
    const auto [codes, scale] = in_neighbours<1>({values});
    return {codes[0], scale};
  }

  // The four lanes with the same lane_row() hold a chunk each, as an MMA leaves a block.
  static WS_DEVICE Quantized<u32> in_column(u32x4 values) {
    const u32 scale = scale_for(reduce_quarters(peak_of(values), Max{}));
    return {encode(values, scale), scale};
  }

  // `amax` is the bits of the block's largest magnitude.
  static WS_DEVICE u32 scale_for(u32 amax) {
    constexpr u32 kHeadroom = (2 << kMantissaBits) - kCarry;  // FP4's largest exponent is 2.
    const u32 scale = (larger(amax, kHeadroom) - kHeadroom) >> kMantissaBits;
    return amax < kInfinityBits ? scale : kNaNScale;
  }

  static WS_DEVICE u32 encode(u32x4 values, u32 scale) {
    return bf16_to_fp4(break_ties(values), scale);
  }

  // Conversions round ties to even. Setting the lowest bit moves a tie outwards, and is too little
  // to move any other value onto or across one.
  static WS_DEVICE u32x4 break_ties(u32x4 values) {
    return kTies == Ties::away ? values | 0x00010001 : values;
  }

 private:
  static constexpr u32 kMantissaBits = 7;
  static constexpr u32 kInfinityBits = 0x7F80;

  // Added to the bits of amax, this carries into the exponent where the rule takes the next scale.
  static constexpr u32 kCarry = kRule == ScaleRule::floor   ? 0x00   // Never.
                                : kRule == ScaleRule::even  ? 0x20   // From 1.75.
                                : kRule == ScaleRule::rceil ? 0x3F   // Above 1.5.
                                : kRule == ScaleRule::half  ? 0x40   // From 1.5.
                                                            : 0x7F;  // Above 1.
};

}  // namespace ws::quant
