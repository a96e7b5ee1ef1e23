// RMSNorm of a row that a workgroup holds in registers, and the forms in which it is stored.
//
// All loads are issued together, and one barrier separates them from the stores. Past a buffer's
// end loads give zero and stores vanish, so a row's tail and an absent tensor need no branch.
#pragma once

#include "eight.hpp"
#include "fp8_quantizer.hpp"
#include "reduce.hpp"

namespace ws {

// A workgroup's row of shuffled MXFP4 scales. Their rows are padded to 256 and their blocks to 8.
template <u32 kBlocks, u32 kThreads>
struct ShuffledScales {
  static constexpr u32 kPadded = ceil_div(kBlocks, 8) * 8, kBandBytes = 32 * kPadded;

  u8* scales;
  u32 row;

  WS_DEVICE u8* operator()(u32 block) const {
    const u32 in_band = quant::shuffled_scale_offset(row % 32, block, kBlocks);
    return scales + u64(row / 32) * kBandBytes + in_band;
  }

  WS_DEVICE void zero_from(u32 first) const {
    if (first == kPadded) return;
    for (u32 block = first + thread_index(); block < kPadded; block += kThreads)
      *(*this)(block) = 0;
  }

  // For a workgroup past the last of `rows`. The first ones take the rows that complete a band of
  // 32, and the others a whole band each, which is contiguous.
  WS_DEVICE void zero_padding(u32 rows) const {
    const u32 bands = ceil_div(rows, 32);
    if (row < 32 * bands) return zero_from(0);
    u8* band = scales + u64(bands + row - 32 * bands) * kBandBytes;
    for (u32 at = 16 * thread_index(); at < kBandBytes; at += 16 * kThreads) {
      store(band + at, u32x4(0));
    }
  }
};

template <Dtype kDtype, u32 kWidth, u32 kThreads>
class NormedRow {
 public:
  // A row of a matrix that may be null.
  static WS_DEVICE Buffer in(const u16* matrix, i64 stride = 0) {
    return Buffer(matrix + workgroup_x() * stride, matrix ? 2 * kWidth : 0);
  }

  // Each lane reads its channels before it writes them, so outputs may replace inputs.
  WS_DEVICE void load(Buffer x, Buffer weight, const u16* residuals = nullptr, i64 stride = 0) {
    const Buffer residual = in(residuals, stride);
    absent_ = residuals ? 0 : 0x80008000;
#pragma unroll
    for (u32 pass = 0; pass < kPasses; ++pass) {
      inputs_[pass] = x.load<u32x4>(2 * channel(pass));
      residuals_[pass] = residual.load<u32x4>(2 * channel(pass));
    }
    // The weights are needed last, so no wave's should queue before another's values.
    if constexpr (kPasses > 1) sync_workgroup();
#pragma unroll
    for (u32 pass = 0; pass < kPasses; ++pass) {
      weights_[pass] = weight.load<u32x4>(2 * channel(pass));
    }
    keep_order();
  }

  // The norm is that of the sum before it is rounded. The gain is the weight plus kOffset.
  template <int kOffset>
  WS_DEVICE void normalize(float eps, Buffer sum = in(nullptr)) {
    f32x4 squares = 0;
#pragma unroll
    for (u32 pass = 0; pass < kPasses; ++pass) {
      const Eight residual = Eight::unpack<kDtype>(residuals_[pass] | absent_);
      values_[pass] = Eight::unpack<kDtype>(inputs_[pass]) + residual;
      for (const f32x4 half : values_[pass].halves) squares += half * half;
    }
    static WS_SHARED float by_wave[kThreads / kWaveLanes];
    const float own = (squares.x + squares.y) + (squares.z + squares.w);
    const float factor = fast_rsqrt(reduce_workgroup(own, Sum{}, by_wave) * (1.0f / kWidth) + eps);
#pragma unroll
    for (u32 pass = 0; pass < kPasses; ++pass) {
      sum.store(2 * channel(pass), values_[pass].template pack<kDtype>());
      Eight gains = Eight::unpack<kDtype>(weights_[pass]);
      if constexpr (kOffset != 0) gains = gains + Eight{{f32x4(kOffset), f32x4(kOffset)}};
      values_[pass] = values_[pass] * factor * gains;
    }
  }

  WS_DEVICE void store(Buffer to) const {
#pragma unroll
    for (u32 pass = 0; pass < kPasses; ++pass) {
      to.store(2 * channel(pass), values_[pass].template pack<kDtype>());
    }
  }

  // `scale_at(block)` is the address of a block's scale.
  template <quant::ScaleRule kRule, class Address>
  WS_DEVICE void store_mxfp4(u8* codes, Address scale_at) const {
#pragma unroll
    for (u32 pass = 0; pass < kPasses; ++pass) {
      const u32x4 values = quant::rounded_to_odd(values_[pass].bits());
      const auto block = quant::Quantizer<kRule, quant::Ties::even>::in_neighbours(values);
      Buffer(codes, kWidth / 2).store(channel(pass) / 2, block.codes);
      if (leads<32>(pass)) *scale_at(channel(pass) / 32) = block.scale;
    }
  }

  // A kGroup of 0 is the whole row.
  template <quant::Fp8Rule kRule, u32 kGroup>
  WS_DEVICE void store_fp8(u8* codes, float* scales, i64 scale_stride) const {
    using Quantizer = quant::Fp8Quantizer<kRule>;
    quant::Fp8Scale scale;
    if constexpr (kGroup == 0) {
      static WS_SHARED float by_wave[kThreads / kWaveLanes];
      float amax = 0;
      for (const Eight& values : values_) amax = larger(amax, quant::amax_of(values.halves));
      scale = Quantizer::scale_for(reduce_workgroup(amax, Max{}, by_wave));
    }
    constexpr u32 kShared = kGroup ? kGroup : kWidth;
#pragma unroll
    for (u32 pass = 0; pass < kPasses; ++pass) {
      const auto& halves = values_[pass].halves;
      if constexpr (kGroup > 0) scale = Quantizer::template in_neighbours<kGroup / 8>(halves).scale;
      const u32x2 packed = {Quantizer::encode(halves[0], scale),
                            Quantizer::encode(halves[1], scale)};
      Buffer(codes, kWidth).store(channel(pass), packed);
      if (leads<kShared>(pass)) scales[channel(pass) / kShared * scale_stride] = scale.value;
    }
  }

 private:
  static constexpr u32 kPasses = ceil_div(kWidth, 8 * kThreads);

  static WS_DEVICE u32 channel(u32 pass) { return 8 * (pass * kThreads + thread_index()); }

  template <u32 kGroup>
  static WS_DEVICE bool leads(u32 pass) {
    return channel(pass) % kGroup == 0 && channel(pass) < kWidth;
  }

  u32x4 inputs_[kPasses], residuals_[kPasses], weights_[kPasses];
  u32 absent_;  // Makes an absent residual -0, which keeps the sign of a zero in x.
  Eight values_[kPasses];
};

}  // namespace ws
