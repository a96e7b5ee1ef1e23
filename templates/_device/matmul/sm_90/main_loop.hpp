// The main loop: a workgroup's rows times its columns, over its split of K.
//
// Producer waves copy activations into a ring of stages in LDS, and convert them there. Their
// `full` mbarrier says that wgmma may read a stage, and the consumers' `empty` that it may be
// filled again. Each consumer wave copies its own weights, so it only waits for its own copy group;
// it reads them into registers and issues the wgmmas. The formats supply the readers of both
// operands, and `multiply`.
//
// For a few rows the ring often holds all of K. Loops stay rolled, since a short launch spends much
// of its time fetching code.
#pragma once

#include "../../sm_90/ring.hpp"
#include "accumulators.hpp"
#include "mx_activations.hpp"
#include "weights.hpp"

namespace ws::matmul {

template <class S>
struct Stages {
  static constexpr u32 kCount = smaller(larger(S::kStages, 2), S::kKTiles);

  struct Operands {
    Stage<S> rows[kCount];
    WeightStage<S> cols[kCount][S::kWaves];
  };

  union {
    Operands operands;
    typename Totals<S>::Exchange exchange;
  };
  Ring<kCount> ring;
};

template <class S>
WS_DEVICE bool is_producer() {
  // Reading one lane tells the compiler that the branch on this is uniform.
  return read_lane(wave_index(), 0) >= S::kWaves;
}

// The K tiles of a split. The last split may be short.
template <class S>
struct KSpan {
  static constexpr u32 kAll = ceil_div(S::kBlocks, S::kKTileBlocks);

  u32 first;

  WS_DEVICE explicit KSpan(u32 split) : first(split * S::kKTiles) {}

  WS_DEVICE u32 count() const {
    return kAll % S::kSplits ? smaller<u32>(S::kKTiles, kAll - first) : S::kKTiles;
  }

  // The first test is for the compiler: even the last split has so many.
  WS_DEVICE bool has(u32 k_tile) const {
    return k_tile < kAll - (S::kSplits - 1) * S::kKTiles || k_tile < count();
  }
};

// A wave's weights for one K tile, in registers. Each lane's own copies of it must have finished.
template <class S, class Weights>
struct Fragments {
  typename Weights::Fragment values[S::kSteps][S::kColTiles];

  WS_DEVICE Fragments(const Weights& weights, u32 k_tile, const WeightStage<S>& stage) {
    sync_wave();
#pragma unroll
    for (int n = 0; n < S::kSteps * S::kColTiles; ++n) {
      const int step = n / S::kColTiles, tile = n % S::kColTiles;
      values[step][tile] = weights.read(k_tile, step, tile, stage);
    }
  }
};

// It always starts at its split's first K tile: with one L2, staggering would gain nothing.
template <class S, class Activations, class Weights>
class MainLoop {
  static constexpr u32 kStages = Stages<S>::kCount;
  static constexpr bool kRefills = S::kKTiles > kStages;
  using Position = RingPosition<kStages>;

  // A unit's loads are served in order, and a wave stalls once too many wait. So each operand's
  // copies run only about this far ahead. One stage of rows is being multiplied.
  static constexpr u32 kBytesAhead = 48 * 1024;
  static constexpr u32 kRowsAhead =
      smaller(larger<u32>(kBytesAhead / sizeof(Stage<S>), 2), kStages - kRefills);
  static constexpr u32 kWeightsAhead =
      smaller(larger<u32>(kBytesAhead / S::kWaves / sizeof(WeightStage<S>), 3), kStages);

 public:
  // The barrier also puts the first K tile's copies ahead of all others.
  WS_DEVICE MainLoop(const Activations& activations, const Weights& weights, u32 split, u32)
      : activations_(activations), weights_(weights), span_(split) {
    const bool produces = is_producer<S>();
    if (produces) {
      copy_rows(0, 0);
    } else {
      weights_.aim_copies();
      copy_weights(0, 0);
    }
    if (thread_index() == 0) {
#pragma unroll
      for (u32 stage = 0; stage < kStages; ++stage) {
        stages_.ring.full[stage].open(S::kProducers * kWaveLanes);
        if (kRefills) stages_.ring.empty[stage].open(S::kThreads);
      }
    }
    sync_workgroup();
    if (produces) {
#pragma unroll 1
      for (u32 k_tile = 1; k_tile < kRowsAhead; ++k_tile) copy_rows(k_tile, k_tile);
    } else {
#pragma unroll 1
      for (u32 k_tile = 1; k_tile < kWeightsAhead; ++k_tile) copy_weights(k_tile, k_tile);
    }
  }

  // All waves must call it, and the producers exit in it.
  WS_DEVICE void run(Accumulators<S>& acc, Stages<S>&) {
    if (is_producer<S>()) {
      produce();
      if (S::kSplits > 1) Mailbox::meet();
      end_wave();
    }
    consume(acc);
  }

 private:
  WS_DEVICE void produce() const {
    Position at, ahead = Position::of(kRowsAhead);
#pragma unroll 1
    for (u32 k_tile = 0; k_tile < span_.count(); ++k_tile, advance(at), advance(ahead)) {
      wait_for_copies<kRowsAhead - 1>();
      sync_wave();
      for_each_patch(k_tile, at.stage, [&](const Patch<S>& patch) { activations_.convert(patch); });
      fence_async_proxy();
      stages_.ring.producer_commit(at);
      const u32 next = k_tile + kRowsAhead;
      if (kRefills && span_.has(next)) stages_.ring.producer_acquire(ahead);
      kRowsAhead < S::kKTiles ? copy_rows(next, ahead.stage) : commit_copies();
    }
  }

  WS_DEVICE void consume(Accumulators<S>& acc) {
    const u32 first_step = read_lane(S::slice(), 0) * S::kSteps;
    weights_.aim_reads();
#pragma unroll
    for (auto& tile : acc) hold_registers(tile);
    Position at, ahead = Position::of(kWeightsAhead);
#pragma unroll 1
    for (u32 k_tile = 0; k_tile < span_.count(); ++k_tile, advance(at), advance(ahead)) {
      wait_for_copies<kWeightsAhead - 1>();
      const Fragments<S, Weights> cols(weights_, span_.first + k_tile, own_weights(at.stage));
      if (kRefills) sync_wave();
      const u32 stage = kWeightsAhead == kStages ? at.stage : ahead.stage;
      kWeightsAhead < S::kKTiles ? copy_weights(k_tile + kWeightsAhead, stage) : commit_copies();

      multiply<S>(stages_.operands.rows[at.stage], first_step, cols.values, acc,
                  [&] { stages_.ring.consumer_wait(at); });
      if (kRefills) stages_.ring.consumer_release(at.stage);
    }
  }

  // Past the last K tile these commit an empty group, so that the waits can count.
  WS_DEVICE void copy_rows(u32 k_tile, u32 stage) const {
    if (span_.has(k_tile)) {
      for_each_patch(k_tile, stage, [&](const Patch<S>& patch) { activations_.copy(patch); });
    }
    commit_copies();
  }

  WS_DEVICE void copy_weights(u32 k_tile, u32 stage) const {
    if (span_.has(k_tile)) weights_.copy(span_.first + k_tile, own_weights(stage));
    commit_copies();
  }

  // Those of this producer wave.
  template <class Body>
  WS_DEVICE void for_each_patch(u32 k_tile, u32 stage, Body body) const {
#pragma unroll 2
    for (u32 pass = 0; pass < ceil_div(Patch<S>::kCount, S::kProducers); ++pass) {
      const u32 index = pass * S::kProducers + (wave_index() - S::kWaves) % S::kProducers;
      if (Patch<S>::kCount % S::kProducers && index >= Patch<S>::kCount) break;
      body(Patch<S>(stages_.operands.rows[stage], span_.first + k_tile, index));
    }
  }

  WS_DEVICE WeightStage<S>& own_weights(u32 stage) const {
    return stages_.operands.cols[stage][wave_];
  }

  static WS_DEVICE void advance(Position& at) { kRefills ? at.advance() : void(++at.stage); }

  Stages<S>& stages_ = held_shared_memory<Stages<S>>();
  Activations activations_;
  Weights weights_;
  KSpan<S> span_;
  u32 wave_ = read_lane(wave_index(), 0);
};

}  // namespace ws::matmul
