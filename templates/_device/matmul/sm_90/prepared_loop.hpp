// The main loop for prepared activations. A *persistent* workgroup takes several output tiles in
// turn, and its copies run ahead into the next one.
//
// One producer lane fills a ring of stages by bulk copies, once the launch that prepares them has
// ended. The consumers do not wait for that launch to copy their weights, each wave to a ring of
// its own. Otherwise they work as in main_loop.hpp.
#pragma once

#include "main_loop.hpp"
#include "prepare.hpp"

namespace ws::matmul {

// Its fields are Tiling's. The producers are a warpgroup.
struct PreparedTiling {
  int rows, cols, waves, slices, steps;
  struct {
    int rows, weights;
  } stages;
  int splits, band;
  int short_rows;  // A launch may give each workgroup only so many.
  int staged;      // Whether the output leaves by way of LDS.
  int lds;         // In bytes.

  constexpr int threads() const { return (waves + kWarpgroupWaves) * kWaveLanes; }

  constexpr Tiling with_rows(int count) const {
    return {.rows = count,
            .cols = cols,
            .waves = waves,
            .slices = slices,
            .steps = steps,
            .stages = stages.rows,
            .splits = splits,
            .band = band};
  }
};

template <int kElems, PreparedTiling kTiling, int kHeight, Format kA, Format kB>
struct PreparedShape : Shape<kElems, kTiling.with_rows(kHeight), kA, kB> {
  static constexpr int kRowStages = kTiling.stages.rows, kWeightStages = kTiling.stages.weights;
  static constexpr int kBand = kTiling.band;
  static constexpr bool kStaged = kTiling.staged;
  // Slices and splits can add up only one output tile.
  static constexpr bool kPersistent = kTiling.slices * kTiling.splits == 1;
};

template <class S>
  requires(S::kWeightStages > 0)
struct Stages<S> {
  struct Operands {
    Stage<S> rows[S::kRowStages];
    WeightStage<S> cols[S::kWeightStages][S::kWaves];
  };

  union {
    Operands operands;
    typename Totals<S>::Exchange exchange;
  };
  Ring<S::kRowStages> ring;
};

// `Tiles` is a place in the workgroup's sequence of output tiles: `exists`, `advance`, and the
// tile's `first_row` and `first_col`.
template <class S, class Weights, class Tiles>
class PreparedLoop {
  static constexpr u32 kTileSteps = S::kSlices * S::kSteps;
  static_assert(Prepared<S>::kSteps % kTileSteps == 0);

 public:
  WS_DEVICE PreparedLoop(const Weights& weights, const Tiles& tiles, u32 split)
      : weights_(weights), ahead_(tiles), span_(split) {
    if (thread_index() == S::kThreads) {
#pragma unroll
      for (u32 stage = 0; stage < S::kRowStages; ++stage) {
        stages_.ring.full[stage].open(1);
        stages_.ring.empty[stage].open(S::kThreads);
      }
      fence_async_proxy();
    }
    if (!is_producer<S>()) {
      weights_.aim_copies();
#pragma unroll 1
      for (u32 stage = 0; stage < S::kWeightStages; ++stage) copy_weights(stage);
    }
    sync_workgroup();
  }

  // For one lane of the producers. A tile's rows past M keep whatever the stage held.
  WS_DEVICE void produce(const Prepared<S>& a, u32 m) {
    wait_for_previous_launch();
    for (; ahead_.exists(); ahead_.advance()) {
      const u32 rows = smaller<u32>(m - ahead_.first_row, S::kRows);
#pragma unroll 1
      for (u32 k_tile = 0; k_tile < span_.count(); ++k_tile, at_.advance()) {
        stages_.ring.producer_acquire(at_);
        copy_rows(a, (span_.first + k_tile) * kTileSteps, ceil_div(rows, kHalfRows));
      }
    }
  }

  // Adds the products of the next output tile.
  WS_DEVICE void consume(const Tiles& tile, Accumulators<S>& acc) {
    const u32 first_step = read_lane(S::slice(), 0) * S::kSteps;
    Weights weights = weights_;
    if (S::kPersistent) weights.move_to(wave_col(tile));
    weights.aim_reads();
#pragma unroll
    for (auto& each : acc) hold_registers(each);
#pragma unroll 1
    for (u32 k_tile = 0; k_tile < span_.count(); ++k_tile, at_.advance(), cols_at_.advance()) {
      wait_for_copies<S::kWeightStages - 1>();
      const Fragments<S, Weights> cols(weights, span_.first + k_tile, own_weights(cols_at_.stage));
      sync_wave();
      copy_weights(cols_at_.stage);

      multiply<S>(stages_.operands.rows[at_.stage], first_step, cols.values, acc,
                  [&] { stages_.ring.consumer_wait(at_); });
      if constexpr (kMultipliesFp8<S>) {
        // An arrival can overtake the loads of the rows' scales, and then so can a bulk copy. So
        // the arithmetic on those scales must come first.
#pragma unroll
        for (auto& each : acc) hold_registers(each);
        issue_loads();
      }
      stages_.ring.consumer_release(at_.stage);
    }
  }

 private:
  WS_DEVICE void copy_rows(const Prepared<S>& a, u32 first_step, u32 halves) const {
    Mbarrier& full = stages_.ring.full[at_.stage];
    Stage<S>& stage = stages_.operands.rows[at_.stage];
    const u32 side_bytes = halves * sizeof(SwizzledTile);
    const u32 scale_bytes = kMultipliesFp8<S> ? halves * kHalfRows * sizeof(float) : 0;
    full.arrive_expecting(kTileSteps * (kSides<S> * side_bytes + scale_bytes));
#pragma unroll
    for (u32 step = 0; step < kTileSteps; ++step) {
#pragma unroll
      for (u32 side = 0; side < kSides<S>; ++side) {
        const SwizzledTile* tiles = a.tiles(first_step + step, side, ahead_.first_row);
        full.copy_bulk(stage.tiles[step][side], tiles, side_bytes);
      }
      if constexpr (kMultipliesFp8<S>) {
        full.copy_bulk(stage.scales[step], a.scales(first_step + step, ahead_.first_row),
                       scale_bytes);
      }
    }
  }

  // Those of the next K tile. Past the last it commits an empty group, so that the waits can count.
  WS_DEVICE void copy_weights(u32 stage) {
    const bool exists = S::kPersistent ? ahead_.exists() : k_ahead_ < span_.count();
    if (exists) weights_.copy(span_.first + k_ahead_, own_weights(stage));
    commit_copies();
    if (++k_ahead_ == span_.count() && S::kPersistent) [[unlikely]] {
      k_ahead_ = 0;
      ahead_.advance();
      weights_.move_to(wave_col(ahead_));
      weights_.aim_copies();
    }
  }

  static WS_DEVICE u32 wave_col(const Tiles& tile) { return tile.first_col + S::first_wave_col(); }

  WS_DEVICE WeightStage<S>& own_weights(u32 stage) const {
    return stages_.operands.cols[stage][wave_];
  }

  Stages<S>& stages_ = held_shared_memory<Stages<S>>();
  Weights weights_;  // Those of the next copies.
  u32 wave_ = read_lane(wave_index(), 0);
  Tiles ahead_;  // That of the next copies, whose K tile is `k_ahead_` for a consumer.
  u32 k_ahead_ = 0;
  KSpan<S> span_;
  RingPosition<S::kRowStages> at_;
  RingPosition<S::kWeightStages> cols_at_;
};

}  // namespace ws::matmul
