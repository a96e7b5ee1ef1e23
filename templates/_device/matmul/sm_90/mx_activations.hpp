// Activations in an MX format, which become the bf16 values of their codes. That is exact.
#pragma once

#include "../../quantizer.hpp"
#include "../scales.hpp"
#include "stage.hpp"

namespace ws::matmul {

// As quant::peak_of, in half the instructions.
WS_DEVICE u32 peak_of(const WideBlock& block) {
  const auto& [a, b, c, d] = block.chunks;
  constexpr auto larger = larger_magnitude_bf16x2<>;
  const auto column = [&](int n) { return larger(larger(a[n], b[n]), larger(c[n], d[n])); };
  const u32 pair = larger(larger(column(0), column(1)), larger(column(2), column(3)));
  return larger(pair, repeat_half(pair, 1)) & 0x7FFF;
}

// The values of a block, as bf16.
template <Format kFormat>
struct MxValues;

template <>
struct MxValues<Format::mxfp4> {
  // Quantises and dequantises them. `amax` is the bits of their largest magnitude.
  template <class Quantizer>
  static WS_DEVICE void round(WideBlock& block, u32 amax) {
    const auto round_by = [&](auto rounded) {
      const u32 scale = Quantizer::scale_for(amax);
#pragma unroll
      for (u32x4& chunk : block.chunks) chunk = rounded(Quantizer::break_ties(chunk), scale);
    };
    if (Quantizer::kStaysUnderSeven && amax < kQuickFp4End) [[likely]]
      round_by(quickly_round_to_fp4<>);
    else round_by(round_to_fp4);
  }

  // The n-th eight of a block's codes, times the pair in `scales`, and interleaved.
  static WS_DEVICE u32x4 widen(const u32x4* block, int n, u32 scales) {
    return fp4_to_bf16_interleaved(block[0][n], scales);
  }
};

// It rounds the values to those of their codes, and never forms the codes.
template <class S, dtypes::Dtype kDtype, class Quantizer>
  requires kIsMx<S::kA>
class QuantizingReader<S, kDtype, Quantizer> : public WideRows<S> {
 public:
  static WS_DEVICE QuantizingReader dense(const Operand& a, u32 first_row, u32 count) {
    return {{a, first_row, count}};
  }

  WS_DEVICE void convert(const Patch<S>& patch) const {
    WideBlock block = this->own_block(patch);
#pragma unroll
    for (u32x4& chunk : block.chunks) chunk = quant::rounded_to_odd<kDtype>({{chunk}});
    MxValues<S::kA>::template round<Quantizer>(block, peak_of(block));
#pragma unroll
    for (u32x4& chunk : block.chunks) chunk = interleave_bf16(chunk);
    patch.put(block);
  }
};

// Each lane copies its own block, and the word that holds its scale if that is shuffled.
template <class S, Layout kScaleLayout>
  requires kIsMx<S::kA>
class CopyingReader<S, kScaleLayout> {
  static constexpr int kChunks = kStepChunks<S::kA>;

 public:
  Rows<S> rows;
  Scales<kScaleLayout, S::kBlocks> scales;
  u32 first_scale_row;

  static WS_DEVICE CopyingReader dense(const Operand& a, u32 first_row, u32 count) {
    return {{a, first_row, count},
            {a.scales, first_row + count, a.scale_row_stride, a.scale_block_stride},
            first_row};
  }

  WS_DEVICE void copy(const Patch<S>& patch) const {
    const u8* own = rows.data + (row(patch) * rows.stride + block(patch) * kChunks * kBlockBytes);
#pragma unroll
    for (int n = 0; n < kChunks; ++n) {
      copy_chunk_or_zeros(place(patch, n), own + n * kBlockBytes, exists(patch));
    }
    if (kScaleLayout == Layout::shuffled) {
      const u8* word = scales.buffer.address(scale_offset(patch) & ~3);
      copy_word_or_zeros(place(patch, kChunks), word, exists(patch));
    }
  }

  WS_DEVICE void convert(const Patch<S>& patch) const {
    const u8* scale = kScaleLayout == Layout::shuffled
                          ? reinterpret_cast<u8*>(place(patch, kChunks)) + scale_offset(patch) % 4
                          : scales.buffer.address(scale_offset(patch));
    const u32 factors = e8m0_to_bf16x2(exists(patch) ? *scale : 0);
    u32x4 codes[kChunks];
#pragma unroll
    for (int n = 0; n < kChunks; ++n) codes[n] = load<u32x4>(place(patch, n));
    WideBlock block;
#pragma unroll
    for (int n = 0; n < 4; ++n) block.chunks[n] = MxValues<S::kA>::widen(codes, n, factors);
    patch.put(block);
  }

 private:
  static WS_DEVICE u32 row(const Patch<S>& patch) { return patch.first_row + lane_row(); }
  static WS_DEVICE u32 block(const Patch<S>& patch) { return patch.first_block + lane_block(); }

  // One of the four chunks that the patch has for each lane.
  static WS_DEVICE u32x4* place(const Patch<S>& patch, u32 n) {
    return patch.at(n % 2 * 4 + lane_index() / 8, n / 2, lane_index() % 8);
  }

  WS_DEVICE bool exists(const Patch<S>& patch) const {
    return row(patch) < rows.count && is_within_k<S>(block(patch));
  }

  WS_DEVICE u32 scale_offset(const Patch<S>& patch) const {
    return scales.offset(first_scale_row + row(patch), block(patch));
  }
};

}  // namespace ws::matmul
