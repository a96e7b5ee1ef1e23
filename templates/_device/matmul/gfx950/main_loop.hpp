// The main loop: a workgroup's rows times its columns, over its split of K.
//
// Every wave both loads and computes. Weights go from memory straight to the registers of the wave
// that multiplies them, kStages K tiles ahead. Activations are loaded to registers too, and from
// there go, quantised if need be, to one of two stages in LDS that all waves read.
//
// One barrier a K tile says both that its activations are in LDS, and that every wave has done with
// the other stage, which the next K tile's activations then fill halfway through the MFMAs. The
// compiler counts the waits for loads, which it can do only if no load is under a branch.
#pragma once

#include "../../loops.hpp"
#include "accumulators.hpp"
#include "activations.hpp"
#include "stage.hpp"

namespace ws::matmul {

template <class S>
struct Stages {
  Stage<S> buffers[S::kKTiles > 1 ? 2 : 1];
  typename Totals<S>::Exchange exchange;  // Last, since an LDS instruction's offset has 16 bits.

  WS_DEVICE Stage<S>& operator[](u32 index) { return buffers[index]; }
};

// It visits its split's K tiles from `first_k_tile` on, and wraps around.
template <class S, class Activations, class Weights>
class MainLoop {
  // Activations move on to LDS a K tile before the weights are used, so one stage of registers for
  // them matches two for the weights.
  static constexpr int kRowStages = S::kStages == 2 && S::kKTiles > 2 ? 1 : S::kStages;
  // A wave that issues many loads at once stalls until the last is queued, and memory then idles
  // while it quantises. One row tile has too few MFMAs to hide that, so loads and quantising
  // alternate.
  static constexpr bool kInterleaves = S::kFused && S::kRowTiles == 1;
  // Where the activations alone fill the compute unit's queue of loads, a barrier keeps every
  // wave's weights behind them.
  static constexpr bool kRowsGoFirst =
      S::kFused && S::kKTiles * S::kSplits == 1 && S::kRows * S::kBlocks >= 512;

 public:
  WS_DEVICE MainLoop(const Activations& activations, const Weights& weights, u32 split,
                     u32 first_k_tile)
      : activations_(activations), weights_(weights), split_(split), first_k_tile_(first_k_tile) {
#pragma unroll
    for (int stage = 0; stage < kRowStages; ++stage) {
      fetch_rows(stage, stage);
      keep_order();
      if (kRowsGoFirst) sync_workgroup();
      const int parts = S::kKTiles > 1 ? S::kColTiles * S::kSteps : 1;
      weights_.fetch_in_order(k_tile_at(stage), cols_[stage], parts);
    }
  }

  // All waves must call it. They need a barrier before they use `stages` again.
  WS_DEVICE void run(Accumulators<S>& acc, Stages<S>& stages) {
    const auto fetch_second = [&](int part, int parts) {
      if constexpr (kRowStages < S::kStages)
        weights_.fetch_part(k_tile_at(1), part, parts, cols_[1]);
    };
    stage_rows(stages, 0, 0, S::kKTiles - 1, fetch_second);
    if (!kInterleaves) [[clang::always_inline]]
      fetch_second(0, 1);

    constexpr int kRefilling = larger(S::kKTiles - larger(S::kStages, kRowStages + 1), 0);
    for_stages<int, S::kStages, kRefilling - kRefilling % S::kStages, S::kKTiles>(
        [&](int index, int stage) { advance(acc, stages, index, stage, S::kKTiles); },
        [&](int index, int stage) { advance(acc, stages, index, stage, S::kKTiles - 1 - index); });
  }

 private:
  WS_DEVICE u32 k_tile_at(u32 index) const {
    const u32 k_tile = index + first_k_tile_;
    return split_ * S::kKTiles + (k_tile >= S::kKTiles ? k_tile - S::kKTiles : k_tile);
  }

  WS_DEVICE void fetch_rows(u32 index, int stage) {
#pragma unroll
    for (int pass = 0; pass < Activations::kPasses; ++pass) {
      activations_.fetch_pass(k_tile_at(index), pass, rows_[stage]);
    }
  }

  // `later` counts the K tiles after this one; in the steady state any large number will do. It and
  // `stage` must fold to constants, so that no load is under a branch.
  WS_DEVICE void advance(Accumulators<S>& acc, Stages<S>& stages, u32 k_tile, int stage,
                         int later) {
    const auto refill = [&](int part, int parts) {
      if (later < S::kStages) return;
      weights_.fetch_part(k_tile_at(k_tile + S::kStages), part, parts, cols_[stage]);
    };
    sync_workgroup();
    multiply(stages[k_tile % 2], cols_[stage], acc, [&] {
      if (later > 0) stage_rows(stages, k_tile + 1, (stage + 1) % kRowStages, later - 1, refill);
    });
    if (!kInterleaves) [[clang::always_inline]]
      refill(0, 1);
    keep_order();
  }

  // Moves a K tile's activations to LDS, and reloads their registers. With kInterleaves it also
  // fetches weights, a part at a time.
  template <class FetchWeights>
  WS_DEVICE void stage_rows(Stages<S>& stages, u32 k_tile, int stage, int later,
                            FetchWeights fetch_weights) {
    const bool refills = later >= kRowStages;
    if constexpr (kInterleaves) {
#pragma unroll
      for (int pass = 0; pass < Activations::kPasses; ++pass) {
        [[clang::always_inline]] fetch_weights(pass, Activations::kPasses);
        keep_order();
        activations_.commit_pass(rows_[stage], pass, stages[k_tile % 2]);
        keep_order();
        if (refills) activations_.fetch_pass(k_tile_at(k_tile + kRowStages), pass, rows_[stage]);
        keep_order();
      }
    } else {
#pragma unroll
      for (int pass = 0; pass < Activations::kPasses; ++pass) {
        activations_.commit_pass(rows_[stage], pass, stages[k_tile % 2]);
      }
      keep_order();
      if (refills) fetch_rows(k_tile + kRowStages, stage);
      keep_order();
    }
  }

  Activations activations_;
  Weights weights_;
  u32 split_;
  u32 first_k_tile_;
  typename Activations::Fetched rows_[kRowStages];
  typename Weights::Fetched cols_[S::kStages];
};

}  // namespace ws::matmul
