// FP8 x FP8 on the FP8 tensor cores. A scale covers one K step of a row of activations, or of 128
// rows of weights.
//
// Each K step is summed from zero, then scaled and added to the fp32 accumulators. That also keeps
// the tensor cores' own sums, which have only about 14 bits, short.
#pragma once

#include "../../fp8_quantizer.hpp"
#include "accumulators.hpp"
#include "dense_weights.hpp"
#include "stage.hpp"

namespace ws::matmul {

// A matrix of fp32 or E8M0 scales, with strides in bytes. An fp32 one travels to a word of LDS. No
// copy takes a single byte, so an E8M0 one is only prefetched, and then read from memory.
template <Format kFormat>
struct StepScales {
  const u8* data;
  u32 rows, row_stride, step_stride;

  WS_DEVICE const u8* at(u32 row, u32 step) const {
    return data + (row * row_stride + step * step_stride);
  }

  WS_DEVICE void copy(float* word, u32 row, u32 step, bool exists) const {
    if (kFormat == Format::fp8) copy_word_or_zeros(word, at(row, step), exists);
    else if (exists) prefetch(at(row, step));
  }

  WS_DEVICE float read(const float* word, u32 row, u32 step, bool exists) const {
    if (kFormat == Format::fp8) return *word;
    return unpack_bf16(e8m0_to_bf16x2(exists ? *at(row, step) : 0)).x;
  }
};

// A row's 128 codes replace the first half of its 16-bit values.
template <class S, dtypes::Dtype kDtype, class MxQuantizer>
  requires kMultipliesFp8<S>
class QuantizingReader<S, kDtype, MxQuantizer> : public WideRows<S> {
  using Quantizer =
      quant::Fp8Quantizer<S::kA == Format::fp8 ? quant::Fp8Rule::reciprocal : quant::Fp8Rule::pow2>;

 public:
  static WS_DEVICE QuantizingReader dense(const Operand& a, u32 first_row, u32 count) {
    return {{a, first_row, count}};
  }

  WS_DEVICE void convert(const Patch<S>& patch) const {
    const WideBlock block = this->own_block(patch);
    f32x4 values[8];
#pragma unroll
    for (int n = 0; n < 8; ++n)
      values[n] = dtypes::Octet<kDtype>{{block.chunks[n / 2]}}.half(n % 2);
    // As 16-bit integers, magnitudes are compared two at a time.
    const u32 amax = reduce_quarters(quant::peak_of(block.chunks), Max{});
    const auto scale = Quantizer::scale_for(dtypes::Floats<kDtype>::unpack(amax).x);
    sync_wave();
#pragma unroll
    for (int chunk = 0; chunk < 2; ++chunk) {
      u32x4 codes;
#pragma unroll
      for (int n = 0; n < 4; ++n) codes[n] = Quantizer::encode(values[4 * chunk + n], scale);
      store(patch.operand(lane_row(), 2 * lane_block() + chunk), codes);
    }
    if (lane_block() == 0) patch.scales[lane_row()] = scale.value;
  }
};

template <class S, Layout kScaleLayout>
  requires kMultipliesFp8<S>
class CopyingReader<S, kScaleLayout> {
 public:
  Rows<S> rows;
  StepScales<S::kA> scales;

  static WS_DEVICE CopyingReader dense(const Operand& a, u32 first_row, u32 count) {
    const u8* scales = a.scales + u64(first_row) * a.scale_row_stride;
    return {{a, first_row, count}, {scales, count, a.scale_row_stride, a.scale_block_stride}};
  }

  WS_DEVICE void copy(const Patch<S>& patch) const {
    rows.template copy_as_operand<8>(patch);
    const u32 row = patch.first_row + lane_index();
    if (lane_index() >= kHalfRows) return;
    scales.copy(patch.scales + lane_index(), row, patch.first_block / kStepBlocks,
                row < rows.count && is_within_k<S>(patch.first_block));
  }

  WS_DEVICE void convert(const Patch<S>& patch) const {
    if (S::kA == Format::fp8 || lane_index() >= kHalfRows) return;
    float* own = patch.scales + lane_index();
    const u32 row = patch.first_row + lane_index();
    *own = scales.read(own, row, patch.first_block / kStepBlocks,
                       row < rows.count && is_within_k<S>(patch.first_block));
  }
};

template <class S>
  requires kMultipliesFp8<S>
struct alignas(128) WeightStage<S> {
  WeightCodes<S> codes;
  float scales[S::kSteps][S::kColTiles];
};

template <class S>
struct Fp8Weights {
  DenseOperands<S> operands;
  float scale;
};

template <class S, Layout kLayout, Cache kCache, int kRuns>
  requires kMultipliesFp8<S>
class WeightReader<S, kLayout, kCache, kRuns> : public DenseColumns<S, kLayout> {
  static constexpr u32 kScaleRows = 128;
  static_assert(S::kSteps * S::kColTiles <= kWaveLanes);

 public:
  using Fragment = Fp8Weights<S>;

  WS_DEVICE WeightReader(const u8* codes, const StepScales<S::kB>& scales, u32 rows, u32 first_row)
      : DenseColumns<S, kLayout>(codes, rows, first_row), scales_(scales) {}

  WS_DEVICE void copy(u32 k_tile, WeightStage<S>& stage) const {
    this->copy_codes(k_tile, stage.codes);
    if (lane_index() >= S::kSteps * S::kColTiles) return;
    const u32 step = first_step(k_tile) + lane_index() / S::kColTiles;
    scales_.copy(stage.scales[0] + lane_index(), scale_row(lane_index() % S::kColTiles), step,
                 is_within_k<S>(step * kStepBlocks));
  }

  WS_DEVICE Fragment read(u32 k_tile, int step, int tile, const WeightStage<S>& stage) const {
    Fragment fragment;
    this->read_operands(stage.codes, step, tile, fragment.operands);
    const u32 along = first_step(k_tile) + step;
    fragment.scale = scales_.read(&stage.scales[step][tile], scale_row(tile), along,
                                  is_within_k<S>(along * kStepBlocks));
    return fragment;
  }

 private:
  WS_DEVICE u32 first_step(u32 k_tile) const { return this->first_block(k_tile) / kStepBlocks; }
  WS_DEVICE u32 scale_row(u32 tile) const { return this->tile_row(tile) / kScaleRows; }

  StepScales<S::kB> scales_;
};

// Adds one K tile's products. While a warpgroup scales its sums, the others use the tensor cores.
template <class S, class Wait>
WS_DEVICE void multiply(const Stage<S>& stage, u32 first_step,
                        const Fp8Weights<S> (&weights)[S::kSteps][S::kColTiles],
                        Accumulators<S>& acc, Wait wait_for_stage) {
  wait_for_stage();
  const TileDescriptor first(stage.tiles[first_step][0]);
#pragma unroll
  for (int group = 0; group < S::kSteps * S::kColTiles; ++group) {
    const int step = group / S::kColTiles, tile = group % S::kColTiles;
    const auto& [cols, scale] = weights[step][tile];
    const TileDescriptor rows = first.at(step * kSides<S> * kRowHalves<S>);
    f32x4 sums[kRowHalves<S>];
    hold_registers(sums);
    wgmma_fence();
    wgmma_fp8<kRowHalves<S>, false>(cols[0], rows, sums);
#pragma unroll
    for (int n = 1; n < 4; ++n) wgmma_fp8<kRowHalves<S>, true>(cols[n], rows.at(0, n), sums);
    wgmma_commit_group();
    wgmma_wait_group<0>();
    hold_registers(sums);
    const float* row_scales = stage.scales[first_step + step] + 2 * lane_quarter();
#pragma unroll
    for (int half = 0; half < kRowHalves<S>; ++half) {
      const f32x2 scales = load<f32x2>(row_scales + half * kHalfRows) * scale;
#pragma unroll
      for (int n = 0; n < 4; ++n) {
        acc[tile][half][n] = multiply_add(sums[half][n], scales[n % 2], acc[tile][half][n]);
      }
    }
  }
}

}  // namespace ws::matmul
