// The GEMM: finds a workgroup's output tile, runs the main loop over its split of K, and writes it.
#pragma once

#include "../_device/matmul/contract.hpp"
#include "output_tile.hpp"
#include "problem.hpp"

namespace ws::gemm {

// From the target's epilogue.hpp.
template <class S, Problem kProblem>
struct Bias;
template <class S>
class SplitK;
template <class S, Dtype kDtype>
class Writer;

// The reader of the workgroup's `rows` rows of A, from `first_row`.
template <class S, Problem kProblem, Layout kScaleLayout>
WS_DEVICE auto read_activations(const Operand& a, u32 first_row, u32 rows) {
  // Where an earlier launch of this call quantised them, it shuffled their scales.
  constexpr Layout kLayout = kProblem.a_dtype >= Dtype::mxfp4 ? kScaleLayout : Layout::shuffled;
  using Fused = QuantizingReader<S, kProblem.a_dtype, Quantizer<kProblem>>;
  if constexpr (S::kFused) return Fused::dense(a, first_row, rows);
  else return CopyingReader<S, kLayout>::dense(a, first_row, rows);
}

template <class S, class Activations, class Weights, class Tile>
WS_DEVICE auto start_main_loop(const Activations& activations, const Weights& weights,
                               const Tile& tile, u32 rows) {
  if constexpr (S::kElastic) {
    const auto order = tile.template k_order<S::kKTiles>();
    return ElasticLoop<S, Activations, Weights, decltype(order)>(activations, weights, order, rows);
  } else {
    return MainLoop<S, Activations, Weights>(activations, weights, tile.split,
                                             tile.template first_k_tile<S::kKTiles>());
  }
}

template <Problem kProblem, Tiling kTiling, Layout kAScaleLayout = kProblem.layout>
  requires(kTiling.cols >= kTileRows)
WS_DEVICE void linear(const Operand& a, const Operand& b, u32 m, u32 partition, const Output& out) {
  using S = Shape<kProblem.k, kTiling, kProblem.a_format, kProblem.b_format>;
  static_assert(!kTiling.lds_bytes || SplitK<S>::kLdsBytes == kTiling.lds_bytes, "the plan's LDS");
  if constexpr (kTiling.halves) {
    if (2 * m <= kTiling.band * kTiling.rows) {
      return linear<kProblem, kTiling.halved(), kAScaleLayout>(a, b, m, partition, out);
    }
  }
  // Plain rows come as half lines, which the cache has to keep until the other half is wanted.
  constexpr bool kReadOnce = kTiling.band == 1 && kProblem.layout == Layout::shuffled;
  using Weights = WeightReader<S, kProblem.layout, kReadOnce ? Cache::kReadOnce : Cache::kKeep, 1>;
  auto& stages = shared_memory<Stages<S>>();

  const auto tile =
      find_output_tile<kProblem.n, kTiling, SplitK<S>::kSplitsAreNeighbours>(partition);
  const u32 first_row = tile.down * tile.height, first_col = tile.across * S::kCols;
  if (tile.is_padding()) return;
  if (!S::kElastic && kTiling.band > 1 && first_row >= m) return;
  const u32 rows = tile.rows(m - first_row);
  const u32 wave_col = first_col + S::first_wave_col();

  const Bias<S, kProblem> bias(out.bias, wave_col, tile.split);
  const auto activations = read_activations<S, kProblem, kAScaleLayout>(a, first_row, rows);
  const Weights weights(b.data, {b.scales, kProblem.n, b.scale_row_stride, b.scale_block_stride},
                        kProblem.n, wave_col);
  auto main_loop = start_main_loop<S>(activations, weights, tile, rows);

  // The first loads are on their way, so the epilogue's address arithmetic costs nothing here.
  SplitK<S> split_k(out.workspace, tile.index(), tile.split, rows);
  constexpr u64 kOutBytes = kBytesOf<kProblem.out_dtype>;
  const Buffer corner(out.data + u64(first_row) * out.stride + first_col * kOutBytes, kOutOfBounds);
  const Writer<S, kProblem.out_dtype> writer{corner, out.stride, rows, kProblem.n - first_col};

  typename Totals<S>::Accumulators accumulators;
  bias.start(accumulators);
  main_loop.run(accumulators, stages);

  Totals<S> totals(accumulators, stages.exchange, rows);
  if constexpr (S::kSplits > 1) {
    if (!split_k.reduce(totals)) return;
  }
  writer.write(totals);
}

}  // namespace ws::gemm
