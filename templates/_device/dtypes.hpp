// The float types that tensors arrive and leave in, for code that takes its type from a spec.
#pragma once

namespace ws::dtypes {

enum class Dtype { bf16, fp16, fp32, mxfp4, mxfp8, fp8_e4m3 };

// Kernels hold values as their bits. A `Quad` is four of them.
template <Dtype kDtype>
struct Floats {
  using Bits = u16;
  using Quad = u32x2;

  static WS_DEVICE f32x4 unpack(Quad quad) {
    if (kDtype == Dtype::bf16) return unpack_bf16(quad);
    const f32x2 low = unpack_half(quad.x), high = unpack_half(quad.y);
    return {low.x, low.y, high.x, high.y};
  }

  static WS_DEVICE Quad pack(f32x4 values) {
    return kDtype == Dtype::bf16 ? pack_bf16(values) : pack_half(values);
  }
};

template <>
struct Floats<Dtype::fp32> {
  using Bits = u32;
  using Quad = u32x4;

  static WS_DEVICE f32x4 unpack(Quad quad) { return bit_cast<f32x4>(quad); }
  static WS_DEVICE Quad pack(f32x4 values) { return bit_cast<Quad>(values); }
};

template <Dtype kDtype>
constexpr u32 kBytesOf = sizeof(typename Floats<kDtype>::Bits);

// Eight consecutive values, a quarter of an MXFP4 block: one chunk, or two of fp32.
template <Dtype kDtype>
struct Octet {
  static constexpr int kChunks = kBytesOf<kDtype> / 2;

  u32x4 chunks[kChunks];

  // The first four values, or the last.
  WS_DEVICE f32x4 half(int n) const {
    if constexpr (kChunks == 2) return Floats<kDtype>::unpack(chunks[n]);
    else return Floats<kDtype>::unpack(n ? high_half(chunks[0]) : low_half(chunks[0]));
  }
};

}  // namespace ws::dtypes
