// Rotary position embedding. A pair (a, b) becomes (a cos - b sin, b cos + a sin), in float32.
#pragma once

#include "eight.hpp"

namespace ws {

// Pair j is channels j and j + kWidth / 2 if kNeox, and otherwise 2j and 2j + 1. A table has a row
// of kWidth / 2 values for each position.
template <Dtype kDtype, Dtype kTable, u32 kWidth, bool kNeox>
class Rope {
 public:
  struct Table {
    const void* rows;
    i64 stride;  // In elements.
  };

  // `position` is the same in all lanes. Outside the tables, nothing is read and results are zero.
  WS_DEVICE Rope(Table cos, Table sin, i64 position, u32 positions)
      : exists_(u64(position) < positions), cos_(row(cos, position)), sin_(row(sin, position)) {}

  WS_DEVICE bool exists() const { return exists_; }

  // Eight rotated channels of `x`, from a multiple of 8.
  WS_DEVICE Eight rotate(const u16* x, u32 channel) const {
    const auto eight = [&](u32 at) { return Eight::unpack<kDtype>(load<u32x4>(x + at)); };
    const Eight own = eight(channel);
    return rotate(own, kNeox ? eight((channel + kPairs) % kWidth) : own, channel);
  }

  // The same from registers. Only neox needs `other`, the channels half the width away.
  WS_DEVICE Eight rotate(const Eight& own, const Eight& other, u32 channel) const {
    if constexpr (kNeox) {
      const u32 pair = channel % kPairs;
      const Eight cos = {{four(cos_, pair), four(cos_, pair + 4)}};
      const Eight sin = {{four(sin_, pair), four(sin_, pair + 4)}};
      return own * cos + other * sin * (channel < kPairs ? -1.0f : 1.0f);
    } else {
      const f32x4 c = four(cos_, channel / 2), s = four(sin_, channel / 2);
      const f32x4 low = own.halves[0], high = own.halves[1];
      const f32x4 a = {low.x, low.z, high.x, high.z}, b = {low.y, low.w, high.y, high.w};
      const f32x4 even = a * c - b * s, odd = b * c + a * s;
      return {{{even.x, odd.x, even.y, odd.y}, {even.z, odd.z, even.w, odd.w}}};
    }
  }

 private:
  using Angles = dtypes::Floats<kTable>;
  static constexpr u32 kPairs = kWidth / 2, kBytes = dtypes::kBytesOf<kTable>;

  WS_DEVICE Buffer row(Table table, i64 position) const {
    const i64 offset = u32(position) * table.stride * kBytes;
    return Buffer(static_cast<const u8*>(table.rows) + offset, exists_ ? kPairs * kBytes : 0);
  }

  static WS_DEVICE f32x4 four(Buffer row, u32 pair) {
    return Angles::unpack(row.load<typename Angles::Quad>(pair * kBytes));
  }

  bool exists_;
  Buffer cos_, sin_;
};

}  // namespace ws
