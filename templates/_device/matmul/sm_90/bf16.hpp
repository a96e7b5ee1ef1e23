// 16-bit activations that are not quantised, beside MXFP4 weights or weights of their own type.
#pragma once

#include "../scales.hpp"
#include "accumulators.hpp"
#include "dense_weights.hpp"
#include "stage.hpp"

namespace ws::matmul {

template <Format kFormat>
constexpr bool kIsWide = kFormat == Format::bf16 || kFormat == Format::fp16;

// Beside MXFP4 weights they only take those weights' order of K.
template <class S, Layout kScaleLayout>
  requires(S::kA == Format::bf16 && S::kB == Format::mxfp4)
class CopyingReader<S, kScaleLayout> : public WideRows<S> {
 public:
  static WS_DEVICE CopyingReader dense(const Operand& a, u32 first_row, u32 count) {
    return {{a, first_row, count}};
  }

  WS_DEVICE void convert(const Patch<S>& patch) const {
    WideBlock block = this->own_block(patch);
#pragma unroll
    for (u32x4& chunk : block.chunks) chunk = interleave_bf16(chunk);
    patch.put(block);
  }
};

template <class S, Layout kScaleLayout>
  requires kIsWide<S::kB>
class CopyingReader<S, kScaleLayout> {
 public:
  Rows<S> rows;

  static WS_DEVICE CopyingReader dense(const Operand& a, u32 first_row, u32 count) {
    return {{a, first_row, count}};
  }

  WS_DEVICE void copy(const Patch<S>& patch) const { rows.template copy_as_operand<16>(patch); }
  WS_DEVICE void convert(const Patch<S>&) const {}
};

template <class S>
  requires kIsWide<S::kB>
struct WeightStage<S> {
  WeightCodes<S> codes;
};

template <class S>
struct WideWeights {
  DenseOperands<S> operands;
};

template <class S, Layout kLayout, Cache kCache, int kRuns>
  requires kIsWide<S::kB>
class WeightReader<S, kLayout, kCache, kRuns> : public DenseColumns<S, kLayout> {
 public:
  using Fragment = WideWeights<S>;

  WS_DEVICE WeightReader(const u8* codes, const Scales<kLayout, S::kBlocks, S::kB>& /* none */,
                         u32 rows, u32 first_row)
      : DenseColumns<S, kLayout>(codes, rows, first_row) {}

  WS_DEVICE void copy(u32 k_tile, WeightStage<S>& stage) const {
    this->copy_codes(k_tile, stage.codes);
  }

  WS_DEVICE Fragment read(u32, int step, int tile, const WeightStage<S>& stage) const {
    Fragment fragment;
    this->read_operands(stage.codes, step, tile, fragment.operands);
    return fragment;
  }
};

// Adds one K tile's products, as one wgmma group.
template <class S, class Wait>
WS_DEVICE void multiply(const Stage<S>& stage, u32 first_step,
                        const WideWeights<S> (&weights)[S::kSteps][S::kColTiles],
                        Accumulators<S>& acc, Wait wait_for_stage) {
  wait_for_stage();
  const TileDescriptor first(stage.tiles[first_step][0]);
  wgmma_fence();
#pragma unroll
  for (int n = 0; n < 8 * S::kSteps * S::kColTiles; ++n) {
    const int tile = n % S::kColTiles, k = n / S::kColTiles;
    const u32x4 cols = weights[k / 8][tile].operands[k % 8];
    const TileDescriptor rows = first.at(k / 4 * kRowHalves<S>, k % 4);
    if constexpr (S::kB == Format::bf16) wgmma_bf16<kRowHalves<S>>(cols, rows, acc[tile]);
    else wgmma_half<kRowHalves<S>, false>(cols, rows, acc[tile]);
  }
  wgmma_commit_group();
  finish_products<S>(acc);
}

}  // namespace ws::matmul
