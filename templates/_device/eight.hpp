// Eight consecutive values as floats: what a lane of an elementwise kernel holds.
#pragma once

#include "dtypes.hpp"

namespace ws {

using dtypes::Dtype;

// What a pointer to a tensor of bf16, fp16, FP8 or packed FP4 points to.
template <Dtype kDtype>
constexpr auto element_of() {
  if constexpr (kDtype == Dtype::bf16 || kDtype == Dtype::fp16) return u16();
  else return u8();
}

template <Dtype kDtype>
using ElementOf = decltype(element_of<kDtype>());

struct Eight {
  f32x4 halves[2];

  template <Dtype kDtype>
  static WS_DEVICE Eight unpack(u32x4 chunk) {
    const dtypes::Octet<kDtype> octet = {{chunk}};
    return {{octet.half(0), octet.half(1)}};
  }

  template <Dtype kDtype>
  WS_DEVICE u32x4 pack() const {
    using Floats = dtypes::Floats<kDtype>;
    return join(Floats::pack(halves[0]), Floats::pack(halves[1]));
  }

  // For quant::rounded_to_odd.
  WS_DEVICE dtypes::Octet<Dtype::fp32> bits() const {
    return {{bit_cast<u32x4>(halves[0]), bit_cast<u32x4>(halves[1])}};
  }

  // FP8 is multiplied by `factor` first, and saturates. Other types ignore it.
  template <Dtype kDtype>
  WS_DEVICE void store(ElementOf<kDtype>* to, float factor) const {
    if constexpr (kDtype == Dtype::fp8_e4m3) {
      const Eight scaled = *this * factor;
      ws::store(
          to, u32x2{pack_fp8_saturating(scaled.halves[0]), pack_fp8_saturating(scaled.halves[1])});
    } else {
      ws::store(to, pack<kDtype>());
    }
  }

  WS_DEVICE Eight operator+(const Eight& other) const {
    return {{halves[0] + other.halves[0], halves[1] + other.halves[1]}};
  }
  WS_DEVICE Eight operator*(const Eight& other) const {
    return {{halves[0] * other.halves[0], halves[1] * other.halves[1]}};
  }
  WS_DEVICE Eight operator*(float factor) const {
    return {{halves[0] * factor, halves[1] * factor}};
  }
};

}  // namespace ws
