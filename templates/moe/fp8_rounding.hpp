// How an octet of x or h becomes FP8: MXFP8, or groups of 128 under an fp32 scale.
#pragma once

#include "../_device/fp8_quantizer.hpp"
#include "problem.hpp"

namespace ws::moe {

template <Problem kProblem>
struct Fp8Rounding {
  static constexpr bool kMicroscaled = kProblem.a_dtype == Dtype::mxfp8;
  static constexpr u32 kGroupElems = kMicroscaled ? quant::kBlockElems : kStepElems;
  static constexpr int kGroupLanes = kGroupElems / 8;
  using Rule = quant::Fp8Quantizer<kMicroscaled ? quant::Fp8Rule::mx : quant::Fp8Rule::reciprocal>;
  using Octet = quant::Quantized<u32x2>;  // Its scale is an E8M0 byte, or the bits of a float.

  // Each kGroupLanes neighbouring lanes hold a group.
  template <Dtype kFrom>
  static WS_DEVICE Octet in_neighbours(u32x4 values) {
    if constexpr (kFrom == Dtype::bf16) {
      const u32x4 chunks[] = {values};
      const auto [codes, scale] = Rule::template in_neighbours<kGroupLanes>(chunks);
      return {codes[0], bits_of(scale)};
    } else {
      const dtypes::Octet<kFrom> octet{{values}};
      const f32x4 halves[] = {octet.half(0), octet.half(1)};
      const auto [codes, scale] = Rule::template in_neighbours<kGroupLanes>(halves);
      return {u32x2{codes[0], codes[1]}, bits_of(scale)};
    }
  }

  // From a row of codes. All rows' scales lie plain and contiguous.
  static WS_DEVICE Octet given(const u8* row, const u8* scales, u32 token, u32 column) {
    const u32 group = token * (kProblem.hidden / kGroupElems) + column / kGroupElems;
    return {load<u32x2>(row + column),
            kMicroscaled ? scales[group] : load<u32>(scales + 4 * group)};
  }

 private:
  static WS_DEVICE u32 bits_of(quant::Fp8Scale scale) {
    return kMicroscaled ? scale.e8m0 : bit_cast<u32>(scale.value);
  }
};

}  // namespace ws::moe
