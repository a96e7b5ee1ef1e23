// The main loop of an elastic tiling, whose workgroups have any number of rows up to kRows. It
// skips the loads and the MFMAs of the row tiles that they lack.
//
// Operands take the ways that main_loop.hpp describes. Here the loads are spread between the MFMAs,
// since a wave that issues many at once stalls on the queue and idles its matrix core. A K tile
// goes in *turns*, one for each row tile. The weights load in the turns that are never skipped.
// Then each pass of activations goes with the first row tile that it covers. The compiler's waits
// assume that every branch skipped its loads; in this order that makes them only a little early.
#pragma once

#include "main_loop.hpp"

namespace ws::matmul {

// Loops over these are folds, which compile far faster than a recursion 16 deep.
template <class, int... kIndices>
struct Indices {};
template <int kCount>
using IndicesBelow = __make_integer_seq<Indices, int, kCount>;

// `k_tile_at(index)` gives the K tiles in their order, and may give anything past the last.
template <class S, class Activations, class Weights, class Order>
class ElasticLoop {
  static constexpr int kStages = S::kKTiles > 1 ? larger(S::kStages, 2) : 1;
  static constexpr int kColsAhead = larger(kStages - 1, 1), kRowsAhead = 2;  // In K tiles.
  // Two row tiles, unless they take many registers or the accumulators leave few.
  static constexpr bool kIsDeep =
      S::kSteps * kStepChunks<S::kA> > 2 || (!kIsMx<S::kA> && S::kRowTiles * S::kColTiles > 24);
  static constexpr int kReadsAhead = smaller(kIsDeep ? 1 : 2, S::kRowTiles);
  // Unless 0, this row tile is held back until after the next barrier, where its MFMAs hide the
  // first reads. Those before it each come a turn later.
  static constexpr int kHeld = S::kKTiles > 1 ? S::kLeastRowTiles - 1 : 0;
  static constexpr int kMany = S::kKTiles;  // For `later`, in the rolled loop.
  // Loads past the last K tile move nothing, yet take their turn in the queue. Unrolling the end
  // avoids them. MXFP4's many kernels would take too long to compile, and tall tiles hide the cost.
  static constexpr bool kPeels = S::kA != Format::mxfp4 && S::kRowTiles <= 8;
  static constexpr int kRollable = S::kKTiles - kPeels * larger(kColsAhead, kRowsAhead);
  static constexpr int kRolled =
      kRollable < 2 * kStages + 3 * kPeels ? 0 : kRollable - kRollable % kStages;

  template <int kPass>
  static constexpr int kTurnOf =
      larger(Activations::first_row(kPass) / kTileRows, S::kLeastRowTiles - 1);

  using Passes = IndicesBelow<Activations::kPasses>;
  using Rows = typename Activations::Fetched;

 public:
  WS_DEVICE ElasticLoop(const Activations& activations, const Weights& weights, Order k_tile_at,
                        u32 rows)
      : activations_(activations), weights_(weights), k_tile_at_(k_tile_at), rows_(rows) {
#pragma unroll
    for (int index = 0; index < kStages; ++index) {
      const u32 k_tile = k_tile_at(index);
      if (index < kRowsAhead) {
        Rows& fetched = index ? next_rows_ : first_rows_;
        for_passes(Passes{}, [&](int pass) { activations_.fetch_pass(k_tile, pass, fetched); });
      }
      keep_order();
      if (index >= kColsAhead) break;
      weights_.fetch_in_order(k_tile, cols_[index]);
    }
  }

  // All waves must call it. They need a barrier before they use `stages` again.
  WS_DEVICE void run(Accumulators<S>& acc, Stages<S>& stages) {
    pin_row_tiles<S>(acc, 0, S::kRowTiles);  // They get their first values while the loads travel.
    next_cols_ = target(kColsAhead);
    keep_order();
    for_passes(Passes{}, [&](int pass) { activations_.commit_pass(first_rows_, pass, stages[0]); });
    current_ = &stages[0];
    next_ = &stages[S::kKTiles > 1];

    if constexpr (kRolled > 0) {
#pragma unroll 1
      for (u32 first = 0; first < kRolled; first += kStages) {
#pragma unroll
        for (int stage = 0; stage < kStages; ++stage) advance(acc, first + stage, stage, kMany);
      }
    }
    if constexpr (kRolled < S::kKTiles) {
#pragma unroll
      for (int index = kRolled; index < S::kKTiles; ++index) {
        advance(acc, index, index % kStages, S::kKTiles - 1 - index);
      }
    }
    if constexpr (kHeld > 0) {
      Product<S::kA>::template add<kHeld, S::kSteps>(held_, cols_[(S::kKTiles - 1) % kStages],
                                                     acc[kHeld], [](int) {});
      pin_row_tiles<S>(acc, kHeld, kHeld + 1);
    }
    wait_for_mfma();
    wait_states<Product<S::kA>::kPasses - 4>();
    keep_order();  // Or later VALU work moves up, and overwrites a C operand that is being read.
    pin_row_tiles<S>(acc, 0, S::kRowTiles);
  }

 private:
  // A K tile to load. The rolled loop's loads past the last find their buffers empty.
  struct Target {
    u32 k_tile;
    bool exists;
  };

  // What one K tile's turns share. `later` counts the K tiles after it. That and `stage` must fold
  // to constants.
  struct Round {
    u32 index;
    int stage, later;
    Target cols, rows;
    typename Stage<S>::Fetched read;
  };

  WS_DEVICE void advance(Accumulators<S>& acc, u32 index, int stage, int later) {
    Round round;
    round.index = index, round.stage = stage, round.later = later, round.cols = next_cols_;
    sync_workgroup();
#pragma unroll
    for (int tile = 0; tile < kReadsAhead; ++tile) current_->read(tile, round.read);
    keep_order();
    take_turns(IndicesBelow<S::kRowTiles>{}, acc, round);
    Stage<S>* const done = current_;
    current_ = next_;
    next_ = done;
  }

  template <int... kTurns>
  WS_DEVICE void take_turns(Indices<int, kTurns...>, Accumulators<S>& acc, Round& round) {
    (void)((S::has_row_tile(kTurns, rows_) && (take_turn<kTurns>(acc, round), true)) && ...);
  }

  template <int kTurn>
  WS_DEVICE void take_turn(Accumulators<S>& acc, Round& round) {
    constexpr int kTile = kTurn > kHeld ? kTurn : kTurn > 0 ? kTurn - 1 : kHeld;
    constexpr bool kIsHeld = kHeld > 0 && kTile == kHeld;
    auto& last_cols = cols_[(round.stage + kStages - 1) % kStages];
    // A wave has time for only a few instructions behind each MFMA, so it reads a step at a time
    // and loads after the last. Under fp32 scales it loads while it waits for the last products.
    constexpr bool kLoadsEarly = S::kA == Format::fp8;
    const auto meanwhile = [&](auto step) {
      pin(acc[kTile][0]);
      keep_order();
      if constexpr (kTurn + kReadsAhead < S::kRowTiles) {
        current_->read(kTurn + kReadsAhead, round.read, step, step + 1);
      }
      if constexpr (kLoadsEarly && step == S::kSteps - 1) load<kTurn>(round, last_cols);
      keep_order();
    };
    if (kIsHeld && round.later == S::kKTiles - 1) {
      // Nothing is held yet. Seeing scales of zero, clang would switch to the unscaled opcode.
      unrolled<S::kSteps>(meanwhile);
    } else {
      Product<S::kA>::template add<kTile, S::kSteps>(kIsHeld ? held_ : round.read,
                                                     kIsHeld ? last_cols : cols_[round.stage],
                                                     acc[kTile], meanwhile);
    }
    pin_row_tiles<S>(acc, kTile, kTile + 1);
    keep_order();
    if constexpr (!kLoadsEarly) load<kTurn>(round, last_cols);
    if constexpr (kHeld > 0 && kTurn == kHeld) held_ = round.read;
    sync_wave();  // Or the compiler would sink loads into the branch that uses them.
  }

  // A turn's share of the loads.
  template <int kTurn>
  WS_DEVICE void load(Round& round, typename Weights::Fetched& cols) {
    if (kTurn < S::kLeastRowTiles && round.later >= kColsAhead) {
      weights_.only_if(round.cols.exists)
          .fetch_part(round.cols.k_tile, kTurn, S::kLeastRowTiles, cols);
    }
    if constexpr (kTurn == smaller(1, S::kLeastRowTiles - 1)) aim(round);
    stage_passes<kTurn>(Passes{}, round);
    keep_order();
  }

  // The weights are aimed a K tile early: just after the barrier no other wave's MFMAs hide this.
  WS_DEVICE void aim(Round& round) {
    // clang may keep the loop's counter in a VGPR, and would then loop over each load's lanes.
    const u32 index = round.later == kMany ? afresh(round.index) : round.index;
    next_cols_ = target(index + 1 + kColsAhead);
    round.rows = kColsAhead == kRowsAhead ? round.cols : target(index + kRowsAhead);
  }

  WS_DEVICE Target target(u32 index) const {
    return {k_tile_at_(index), kPeels || index < S::kKTiles};
  }

  template <int kTurn, int... kPasses>
  WS_DEVICE void stage_passes(Indices<int, kPasses...>, const Round& round) {
    ((kTurnOf<kPasses> == kTurn ? stage_pass(kPasses, round) : void()), ...);
  }

  // Moves part of the next K tile's activations to LDS, and reloads their registers.
  WS_DEVICE void stage_pass(int pass, const Round& round) {
    if (round.later >= 1) activations_.commit_pass(next_rows_, pass, *next_);
    keep_order();
    if (round.later < kRowsAhead) return;
    activations_.fetch_pass(round.rows.k_tile, pass, next_rows_, round.rows.exists);
    keep_order();
  }

  // Those that the workgroup's rows need.
  template <int... kPasses, class Body>
  WS_DEVICE void for_passes(Indices<int, kPasses...>, Body body) const {
    [[clang::always_inline]] (
        (S::has_row_tile(kTurnOf<kPasses>, rows_) ? body(kPasses) : void(), sync_wave()), ...);
  }

  Activations activations_;
  Weights weights_;
  Order k_tile_at_;
  u32 rows_;
  Target next_cols_;
  Stage<S>* current_;
  Stage<S>* next_;
  Rows first_rows_, next_rows_;
  // Zeros, for the rolled loop's first held turn.
  typename Weights::Fetched cols_[kStages] = {};
  typename Stage<S>::Fetched held_ = {};
};

}  // namespace ws::matmul
