// The activations in global memory: x, which gate_up reads, and h, which it writes for down.
//
// Each row lies as wgmma will read it. `store` takes an octet, as `as_operand` gives it, for
// `column` of the row at `offset`. `store_step` does the same if the row `exists`, for a whole wave
// in which each 16 neighbouring lanes hold a K step.
#pragma once

#include "../fp8_rounding.hpp"
#include "../problem.hpp"
#include "tiling.hpp"

namespace ws::moe {

using Fp8Octet = quant::Quantized<u32x2>;

// Rows for a producer to copy.
struct RowSource {
  u32 count;
  const u8* values;
  const float* scales = nullptr;
};

// For MXFP4 weights. wgmma takes no scales, so MXFP4 and MXFP8 rows are widened to bf16 once, where
// they are made. That is exact. Rows are padded with zeros to whole K steps, and a K step lies in
// the order in which weights are widened: its chunk 4j + n holds two elements of each of the four
// blocks, numbers 8j + n and 8j + n + 4.
template <u32 kElems, Dtype kWeights, bool kFp8Rows>
class Activations {
 public:
  static constexpr u32 kRowBytes = ceil_div(kElems, kStepElems) * kStepElems * sizeof(bf16);

  WS_DEVICE Activations(const u8* values, const u8* /* scales */, u32 /* rows */, u32 = 0)
      : values_(const_cast<u8*>(values)) {}

  static WS_DEVICE u32 locate(u32 row) { return row * kRowBytes; }
  WS_DEVICE RowSource from(u32 row, u32 count) const { return {count, values_ + locate(row)}; }

  template <class Octet>
  WS_DEVICE void store(u32 offset, u32 column, Octet values) const {
    const u32x4 pairs = widened(values);
    const u32 step = column / kStepElems, block = column / 32 % kStepBlocks, octet = column / 8 % 4;
    u32* words = reinterpret_cast<u32*>(values_ + offset) + 64 * step + 16 * octet + block;
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      words[4 * n] = pairs[n];
      if (step != kElems / kStepElems) continue;
      // The row ends within this K step, after kTail blocks, whose lanes zero the others.
      constexpr u32 kTail = kElems % kStepElems ? kElems % kStepElems / 32 : 2;
#pragma unroll
      for (u32 later = kTail; later < kStepBlocks; later += kTail) {
        if (kTail < 3 || block == 0) words[4 * n + later] = 0;
      }
    }
  }

  // The lanes trade pairs, so that each stores a whole chunk. Those past the row's end give zeros.
  template <class Octet>
  WS_DEVICE void store_step(bool exists, u32 offset, u32 column, Octet values) const {
    const u32x4 chunk = transpose_neighbours<4>(widened(values));
    const u32 step = column / kStepElems, block = column / 32 % kStepBlocks, octet = column / 8 % 4;
    if (exists) ws::store(values_ + offset + 16 * (16 * step + 4 * octet + block), chunk);
  }

 private:
  static WS_DEVICE u32x4 widened(u32x4 values) { return interleave_bf16(values); }

  static WS_DEVICE u32x4 widened(quant::Quantized<u32> octet) {
    return fp4_to_bf16_interleaved(octet.codes, e8m0_to_bf16x2(octet.scale, octet.scale));
  }

  static WS_DEVICE u32x4 widened(Fp8Octet octet) {
    const u32x4 codes =
        join(pack_bf16(unpack_fp8(octet.codes.x)), pack_bf16(unpack_fp8(octet.codes.y)));
    return multiply_bf16x2(interleave_bf16(codes), e8m0_to_bf16x2(octet.scale, octet.scale));
  }

  u8* values_;
};

// For FP8 weights: codes, and a scale for each K step of each row. Unless kFp8Rows, the codes are
// widened to float16, in the order in which weights are: of each 16 elements, one chunk holds the
// first two of every four, and the next chunk the other two.
template <u32 kElems, bool kFp8Rows>
class Activations<kElems, Dtype::fp8_e4m3, kFp8Rows> {
  static constexpr u32 kElemBytes = kFp8Rows ? 1 : 2, kStepBytes = kStepElems * kElemBytes;

 public:
  WS_DEVICE Activations(const u8* values, const u8* scales, u32 /* rows */, u32 = 0)
      : values_(const_cast<u8*>(values)),
        scales_(reinterpret_cast<float*>(const_cast<u8*>(scales))) {}

  static WS_DEVICE u32 locate(u32 row) { return row * kElems * kElemBytes; }

  WS_DEVICE RowSource from(u32 row, u32 count) const {
    return {count, values_ + locate(row), scales_ + locate(row) / kStepBytes};
  }

  WS_DEVICE void store(u32 offset, u32 column, Fp8Octet octet) const {
    if constexpr (kFp8Rows) {
      ws::store(values_ + offset + column, octet.codes);
    } else {
      const u32x2 low = fp8_to_half(octet.codes.x), high = fp8_to_half(octet.codes.y);
      u8* first = values_ + offset + column / 16 * 32 + column % 16;
      ws::store(first, u32x2{low.x, high.x});
      ws::store(first + sizeof(u32x4), u32x2{low.y, high.y});
    }
    if (column % kStepElems > 0) return;
    scales_[offset / kStepBytes + column / kStepElems] = bit_cast<float>(octet.scale);
  }

  WS_DEVICE void store_step(bool exists, u32 offset, u32 column, Fp8Octet octet) const {
    if (exists) store(offset, column, octet);
  }

 private:
  u8* values_;
  float* scales_;
};

template <Problem kProblem, Dtype>
class Inputs : public Activations<kProblem.live_hidden(), kProblem.w_dtype, false> {
 public:
  static constexpr bool kInScratch = true;  // Even bf16 needs the new order.
  using Activations<kProblem.live_hidden(), kProblem.w_dtype, false>::Activations;

  // `prepare` has one workgroup on an SM at a time, so past kManyTokens each thread keeps
  // kManyOctets loads in flight. Rows count as whole K steps here.
  template <class Fetch>
  WS_DEVICE void store_many(u32 tokens, u32 job, Fetch fetch) const {
    constexpr u32 kElems = kProblem.live_hidden();
    constexpr u32 kRowOctets = ceil_div(kElems, kStepElems) * kStepElems / 8;
    const u32 first = job * kSortThreads * kManyOctets + thread_index();
    const auto token = [&](u32 i) { return (first + i * kSortThreads) / kRowOctets; };
    const auto column = [&](u32 i) { return (first + i * kSortThreads) % kRowOctets * 8; };
    decltype(fetch(0, 0)) octets[kManyOctets];
#pragma unroll
    for (u32 i = 0; i < kManyOctets; ++i) {
      octets[i] = fetch(smaller(token(i), tokens - 1), smaller(column(i), kElems - 8));
    }
#pragma unroll
    for (u32 i = 0; i < kManyOctets; ++i) {
      if (column(i) >= kElems) octets[i] = {};
      const auto put = [&](auto operand) {
        this->store_step(token(i) < tokens, this->locate(token(i)), column(i), operand);
      };
      if constexpr (kProblem.takes_codes()) {
        put(octets[i]);
      } else {
        put(as_operand<kProblem>(octets[i]));
      }
    }
  }
};

template <Problem kProblem>
using Intermediates = Activations<kProblem.live_intermediate(), kProblem.w_dtype,
                                  kProblem.w_dtype == Dtype::fp8_e4m3>;

}  // namespace ws::moe
