// What surrounds the main loop: the bias, the reduction of split-K and the output's stores.
#pragma once

#include "../../_device/matmul/gfx950/elastic_loop.hpp"
#include "../interface.hpp"
#include "../problem.hpp"

namespace ws::gemm {

// The accumulators of the first slice of the first split start from the bias, and others from zero.
template <class S, Problem kProblem>
struct Bias {
  using Values = Floats<kProblem.out_dtype>;
  static constexpr u32 kBytes = kBytesOf<kProblem.out_dtype>;

  typename Values::Quad values[S::kColTiles] = {};

  WS_DEVICE Bias(const u8* bias, u32 first_col, u32 split) {
    if (!kProblem.bias) return;
    const Buffer buffer(bias, split + S::slice() == 0 ? kProblem.n * kBytes : 0);
#pragma unroll
    for (int tile = 0; tile < S::kColTiles; ++tile) {
      const u32 col = first_col + tile * kTileRows + 4 * lane_block();
      values[tile] = buffer.load<typename Values::Quad>(col * kBytes);
    }
  }

  WS_DEVICE void start(Accumulators<S>& acc) const {
#pragma unroll
    for (int tile = 0; tile < S::kRowTiles * S::kColTiles; ++tile) {
      acc[tile / S::kColTiles][tile % S::kColTiles] = Values::unpack(values[tile % S::kColTiles]);
    }
  }
};

// Split-K through global memory. Each wave writes its totals through to `partials`, and counts
// itself beside the same wave of the other splits. The last to arrive adds them all up, in the
// order of the splits and not that of arrival.
template <class S>
class SplitK {
  static constexpr int kPasses = Totals<S>::kPasses;
  // The passes whose partials are loaded together: all, if they and the totals fit the registers.
  static constexpr int kBatch =
      4 * kPasses * (S::kSplits + 1) <= 216 ? kPasses : larger(16 / S::kSplits, 1);
  static constexpr u32 kSplitBytes = S::kRows * S::kCols * sizeof(float);
  static constexpr u32 kBytes = S::kSplits * kSplitBytes;
  static_assert(kCounterThreads == kWaveLanes);

 public:
  static constexpr bool kSplitsAreNeighbours = false;  // An XCD's workgroups share activations.
  static constexpr int kLdsBytes = sizeof(Stages<S>);  // Of the whole kernel.

  WS_DEVICE SplitK(const Workspace& workspace, u64 tile, u32 split, u32 rows)
      : partials_(workspace.partials + tile * kBytes, kBytes),
        counter_(workspace.counters + (tile * S::kWaves + wave_index()) * kCounterStride),
        split_(split),
        rows_(rows) {
    if (S::kSplits == 1) return;
    load_argument(partials_.descriptor());
    // Reading the word beside the counter brings its line in, so that no atomic waits for HBM.
    neighbour_ = acquire(counter_ + 1);
  }

  // Whether this wave is the last, and so has the totals to write.
  WS_DEVICE bool reduce(Totals<S>& totals) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      if (!Totals<S>::is_needed(pass, rows_)) break;
      partials_.store<Cache::kCoherent>(offset(pass) + split_ * kSplitBytes, totals.values[pass]);
    }
    pin(neighbour_);
    if (!wave_arrives_last(counter_, S::kSplits)) return false;

#pragma unroll
    for (int first = 0; first < kPasses; first += kBatch) {
      add_up(totals, first, smaller(first + kBatch, kPasses));
    }
    return true;
  }

 private:
  WS_DEVICE void add_up(Totals<S>& totals, int first, int end) const {
    f32x4 parts[kPasses][S::kSplits];
#pragma unroll
    for (int n = first * S::kSplits; n < end * S::kSplits; ++n) {
      const int pass = n / S::kSplits, split = n % S::kSplits;
      if (!Totals<S>::is_needed(pass, rows_)) break;
      parts[pass][split] =
          partials_.load<f32x4, Cache::kCoherent>(offset(pass), split * kSplitBytes);
    }
    keep_order();
#pragma unroll
    for (int pass = first; pass < end; ++pass) {
      if (!Totals<S>::is_needed(pass, rows_)) break;
      totals.values[pass] = parts[pass][0];
#pragma unroll
      for (int split = 1; split < S::kSplits; ++split) totals.values[pass] += parts[pass][split];
      if (kBatch < kPasses) pin(totals.values[pass]);
    }
  }

  // Neighbouring lanes hold neighbouring rows, so this order gives a wave whole cache lines.
  WS_DEVICE u32 offset(int pass) const {
    const u32 row = Totals<S>::row(pass), run = Totals<S>::col(pass) / 4 * S::kRows + row;
    return Totals<S>::has(pass) && row < rows_ ? run * u32(sizeof(f32x4)) : kOutOfBounds;
  }

  Buffer partials_;
  u32* counter_;
  u32 split_;
  u32 rows_;
  u32 neighbour_ = 0;
};

// `out` starts at the workgroup's corner, from which `rows` and `cols` exist.
template <class S, Dtype kDtype>
class Writer {
  using Values = Floats<kDtype>;
  static constexpr int kPasses = Totals<S>::kPasses;
  static constexpr bool kPairs = kBytesOf<kDtype> == 2 && Totals<S>::kRun == 2;
  static constexpr int kPassStep = kPairs ? 2 : 1;
  // Offsets are worked out ahead of the main loop, unless they would hold too many registers.
  static constexpr bool kPrepares = kPasses <= 4;
  // Large outputs are written through, so that they do not wait in L2 for the end of the launch.
  // A store of under half a line would move a whole half.
  static constexpr bool kWritesThrough =
      S::kRows * S::kCols >= 64 * 128 && (kPairs || kBytesOf<kDtype> == 4);
  static constexpr Cache kCache = kWritesThrough ? Cache::kCoherent : Cache::kKeep;

 public:
  WS_DEVICE Writer(const Buffer& out, u32 stride, u32 rows, u32 cols)
      : out_(out), stride_(stride), rows_(rows), cols_(cols) {
    if (!kPrepares) return;
    load_argument(out.descriptor());
#pragma unroll
    for (int pass = 0; pass < kPasses; pass += kPassStep) pin(prepared_[pass] = offset(pass));
  }

  WS_DEVICE void write(const Totals<S>& totals) const {
#pragma unroll
    for (int pass = 0; pass < kPasses; pass += kPassStep) {
      if (!Totals<S>::is_needed(pass, rows_)) break;
      const u32 place = kPrepares ? prepared_[pass] : offset(pass);
      const auto first = Values::pack(totals.values[pass]);
      if constexpr (kPairs) {
        out_.store<kCache>(place, pair_results(first, Values::pack(totals.values[pass + 1])));
      } else {
        out_.store<kCache>(place, first);
      }
    }
  }

 private:
  WS_DEVICE u32 offset(int pass) const {
    const u32 row = Totals<S>::row(pass);
    const u32 col = Totals<S>::first_col(pass) + (kPairs ? paired_first_row() : 4 * lane_block());
    const bool exists = Totals<S>::has(pass) && row < rows_ && col < cols_;
    return exists ? row * stride_ + col * kBytesOf<kDtype> : kOutOfBounds;
  }

  Buffer out_;
  u32 stride_, rows_, cols_;
  u32 prepared_[kPasses];
};

}  // namespace ws::gemm
