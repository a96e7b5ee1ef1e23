// One wave's way through its M tiles of the windowed down projection.
//
// Main loop: there are no producers. For each K tile a wave asks for the next weights (two stages
// of registers), waits for the present weights and rows, multiplies, asks for the next rows (one
// stage), and meets the others at a barrier. The loop runs on from one M tile into the next, and
// adds each to the window while it waits for the next one's first K tile.
//
// Unless waves must take turns (down_turns.hpp), that barrier keeps the two kinds of load apart in
// time. A CU's loads return in order, so rows of h, which hit L2 and are often most of the bytes,
// would otherwise wait behind weights from HBM.
#pragma once

#include "../../_device/loops.hpp"
#include "down_accumulators.hpp"
#include "down_output.hpp"
#include "down_tiles.hpp"
#include "down_turns.hpp"
#include "mma.hpp"

namespace ws::moe {

// `Turns` says when it adds a finished M tile to the window.
template <Problem kProblem, Tiling kTiling, class Operands>
class DownWave {
  using Mma =
      PanelMma<kProblem, 1, kProblem.hidden, kProblem.intermediate, kProblem.live_intermediate()>;
  using Window = WindowAccumulators<kProblem, kTiling>;
  static constexpr u32 kKTiles = Intermediates<kProblem>::kKTiles;
  static constexpr int kRowTiles = kTiling.rows / kTileRows;
  using Turns = moe::Turns<kTiling.waves, kKTiles>;
  static constexpr bool kQuantized = kProblem.a_dtype != Dtype::bf16;
  // See `prefetch_h`. With biases too, the scalar registers would run out.
  static constexpr bool kPrefetchesH = kQuantized && kLaneChunks<kProblem> == 2 &&
                                       kTiling.has_tall_tiles() && kKTiles > 2 && !kProblem.bias;

  // A last K tile of one K step has half the chunks. clang drops the loads for the other half.
  static constexpr int kLastChunks =
      kLaneChunks<kProblem> / ((Intermediates<kProblem>::kBlocks - 1) % kKTileBlocks < 4 ? 2 : 1);

  // A lane's part of one row tile in one K tile.
  struct Fragment {
    u32x4 chunks[kLaneChunks<kProblem>];
    u32 scales;
  };

  // What only the epilogue needs. It is packed, as the main loop has no registers to spare.
  struct Held {
    u32 window : 16, split : 3, splits : 3, barriers_left : 9, bad_mask : 1;
  };

  // What is fetched a whole K tile ahead.
  struct Stage {
    typename Mma::Panels panels;
    u32 prefetched[3];
  };

 public:
  WS_DEVICE DownWave(const Operands& in, const DownPart& part)
      : in_(in),
        part_(part),
        m_tiles_(in.lists + part.window * in.list_stride, in.list_stride - 1, part.split,
                 part.splits) {}

  WS_DEVICE void run() {
    keep_order();
    delay_start();
    Stage even{Mma::fetch(in_.w2, m_tiles_.first_expert(), part_.panel, 0, m_tiles_.any())}, odd;
    keep_order();
    const u32 window_tokens = afresh(in_.window_tokens);  // Or dividing by it delays the weights.
    load_argument(in_.out);
    const u32 first_token = part_.window * window_tokens;
    const u32 tokens = smaller(window_tokens, in_.tokens - first_token);
    const Window window(first_token, tokens);
    window.clear();
    const u32 later = m_tiles_.header().m_tiles + part_.splits - 1 - part_.split;
    const Turns turns(window.copies(), part_.splits > 1 ? later / part_.splits : later);
    const u32 held = afresh(bit_cast<u32>(Held{part_.window, part_.split, part_.splits,
                                               turns.barriers_left(), m_tiles_.header().bad_mask}));
    m_tile_ = m_tiles_.start(), next_ = m_tiles_.pop();
    fetch_rows(0);
    turns.start();
    // With one K tile, the two stages alternate between M tiles. The odd M tile is peeled because a
    // second exit from the loop would make clang wait for loads on paths that are never taken.
    while ((kKTiles == 1 ? next_ : m_tile_).rows > 0) {
      take_m_tile(even, odd, turns, window);
      if (kKTiles == 1) take_m_tile(odd, even, turns, window);
    }
    if (kKTiles == 1 && m_tile_.rows > 0) take_m_tile(even, odd, turns, window);
    add_finished(turns, window);
    const Held kept = bit_cast<Held>(afresh(held));
    pass_barriers(kept.barriers_left);
    in_.write({kept.window, part_.panel, kept.split, kept.splits}, first_token, tokens,
              [&](u32 index) { return window.octet(index, kept.bad_mask ? kNaN : 0); });
  }

 private:
  // Starts neighbouring workgroups at different times. In lockstep they would all queue for weights
  // at once, and then all leave HBM idle while they read h.
  WS_DEVICE void delay_start() const {
    if constexpr (kTiling.has_tall_tiles()) {
      for (u32 i = part_.panel % 4; i > 0; --i) let_others_load<768>();
    }
  }

  // The first and the last K tile are peeled, since they begin and finish an M tile. `left` must
  // be a constant, so the rolled loop passes what is left in its last round.
  WS_DEVICE void take_m_tile(Stage& even, Stage& odd, const Turns& turns, const Window& window) {
    take_k_tile(even, odd, 0, kKTiles - 1, turns, window);
    if constexpr (kKTiles > 1) {
      constexpr u32 kRolled = (kKTiles - 2) / 2 * 2;
      const auto take = [&](u32 i, u32 stage, u32 left) __attribute__((always_inline)) {
        take_k_tile(stage ? even : odd, stage ? odd : even, 1 + i, left, turns, window);
      };
      for_stages<u32, 2, kRolled, kKTiles - 1>(
          [&](u32 i, u32 stage) { take(i, stage, kKTiles - kRolled - stage); },
          [&](u32 i, u32 stage) { take(i, stage, kKTiles - 2 - i); });
      if (kKTiles % 2) even = odd;  // This waits for loads, but unrolling two M tiles would spill.
    }
  }

  // At least `left` K tiles of the M tile follow this one. That must fold to a constant.
  WS_DEVICE void take_k_tile(Stage& own, Stage& next, u32 k_tile, u32 left, const Turns& turns,
                             const Window& window) {
    const bool is_first = left == kKTiles - 1, is_last = left == 0;
    next = is_last ? fetch_stage(next_, 0) : fetch_stage(m_tile_, k_tile + 1);
    if (is_first) {
      add_finished(turns, window);
    } else {
      turns.template pass<Turns::kAfterWeights>(), turns.template pass<Turns::kBeforeAdding>();
    }
    turns.template pass<Turns::kAfterAdding>();
    Mma::clip_scales(own.panels, is_last);
    is_last ? multiply<kLastChunks>(own) : multiply<kLaneChunks<kProblem>>(own);
    if (is_last) finish_m_tile();
    turns.template pass<Turns::kAfterMfmas>();
    fetch_rows(is_last ? 0 : k_tile + 1, left == 1 || kKTiles == 1);
    turns.template pass<Turns::kAfterKTile>();
  }

  WS_DEVICE void finish_m_tile() {
    if constexpr (kProblem.bias) {
#pragma unroll
      for (auto& tile : acc_) tile[0] += bias_[0], tile[1] += bias_[1];
    }
#pragma unroll
    for (u32 i = 0; i < kHeldRoutes; ++i) {
      pin(routes_[i].token_plus_one), pin(routes_[i].weight);
      if (kKTiles > 1) continue;  // With one K tile, the next routes arrive before these are used.
      finished_routes_[i] = routes_[i];
      pin(finished_routes_[i].token_plus_one), pin(finished_routes_[i].weight);
    }
    finished_rows_ = m_tile_.rows;
    m_tile_ = next_, next_ = m_tiles_.pop();
  }

  WS_DEVICE void add_finished(const Turns& turns, const Window& window) {
    const Route* routes = kKTiles == 1 ? finished_routes_ : routes_;
    turns.template pass<Turns::kAfterWeights>();
    window.add(finished_rows_, routes, acc_, [&] { turns.template pass<Turns::kBeforeAdding>(); });
    float zero = 0;
    pin(zero);  // ROCm 7.1 would hoist a zero for each tile out of the loop, and spill them.
#pragma unroll
    for (auto& tile : acc_) pin(tile[0] = zero), pin(tile[1] = zero);
  }

  WS_DEVICE Stage fetch_stage(const MTile& m_tile, u32 k_tile) const {
    Stage stage{Mma::fetch(in_.w2, m_tile.expert, part_.panel, k_tile, m_tile.rows > 0)};
    const MTile& following = k_tile + 1 < kKTiles ? m_tile : next_;
    if (kPrefetchesH) prefetch_h(following, afresh((k_tile + 1) % kKTiles), stage);
    keep_order();
    return stage;
  }

  // A large h may have left every cache, and one miss among the rows would hold up all of them. So
  // along with its weights, each workgroup of an XCD loads a few of the lines that all will need.
  WS_DEVICE void prefetch_h(const MTile& m_tile, u32 k_tile, Stage& stage) const {
    constexpr u32 kXcdPanels = ceil_div(kProblem.hidden / kPanelColumns, kXcds);
    u32 line = lane_index() * kXcdPanels + (part_.panel + 4 * wave_index()) % kXcdPanels;
    pin(line);  // Otherwise clang hoists what `touch` derives from it into registers.
    stage.prefetched[0] = in_.h.chunks(m_tile, k_tile, 0).touch(line);
    stage.prefetched[1] = in_.h.chunks(m_tile, k_tile, 1).touch(line);
    stage.prefetched[2] = in_.h.scales(m_tile, k_tile).touch(line);
  }

  // Routes and biases come with any K tile that may be an M tile's last.
  WS_DEVICE void fetch_rows(u32 k_tile, bool may_be_last = kKTiles == 1) {
    keep_order();
    for_registers([](auto& value) { discard(value); });
    unrolled<kLaneChunks<kProblem> / 2>([&](int pair) {
      if (kKTiles > 2) k_tile = afresh(k_tile);
      const auto even = in_.h.chunks(m_tile_, k_tile, 2 * pair);
      const auto odd = in_.h.chunks(m_tile_, k_tile, 2 * pair + 1);
      const auto scales = in_.h.scales(m_tile_, k_tile);
      for_own_tiles([&](int tile) {
        rows_[tile].chunks[2 * pair] = even.template fetch<u32x4>(tile);
        rows_[tile].chunks[2 * pair + 1] = odd.template fetch<u32x4>(tile);
        if (kQuantized)
          rows_[tile].scales =
              scales.template fetch<typename RowScales<kProblem.a_dtype>::Lane>(tile);
      });
    });
    if (!may_be_last) return;
#pragma unroll
    for (u32 i = 0; i < kHeldRoutes; ++i) {
      const u32 row = i * kWaveLanes + lane_index();
      const bool is_own = m_tile_.borrowed <= row && row < m_tile_.rows;
      routes_[i] = in_.routes.fetch(m_tile_.first_row + row, is_own);
    }
    Mma::fetch_bias(in_.w2, m_tile_.expert, part_.panel, bias_);
  }

  template <int kChunks>
  WS_DEVICE void multiply(Stage& stage) {
    keep_order();
    // Wait for all rows before the branches, or clang loses its count of loads where they rejoin.
    for_registers<kChunks>([](auto& value) { pin(value); });
#pragma unroll
    for (u32 i = 0; i < 3 * kPrefetchesH; ++i) pin(stage.prefetched[i]);
    for_own_tiles([&](int tile) {
      const auto operand_of = [&](int, int chunk) {
        return Operand{rows_[tile].chunks[chunk], rows_[tile].scales};
      };
      Mma::template multiply<1, 0, kChunks>(stage.panels, operand_of, acc_ + tile);
    });
    Mma::template finish<kRowTiles>(acc_);
  }

  // With the early exit of `for_row_tiles`, clang would copy registers whose loads are in flight.
  template <class Body>
  WS_DEVICE void for_own_tiles(Body body) const {
    const u32 rows = afresh(m_tile_.rows);
    unrolled<kRowTiles>([&](int tile) {
      if (WS_LIKELY(tile * kTileRows < rows)) [[clang::always_inline]]
        body(tile);
    });
  }

  template <int kChunks = kLaneChunks<kProblem>, class Visit>
  WS_DEVICE void for_registers(Visit visit) {
#pragma unroll
    for (auto& tile : rows_) {
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) visit(tile.chunks[chunk]);
      if (kQuantized) visit(tile.scales);
    }
  }

  static constexpr u32 kHeldRoutes = ceil_div(kTiling.rows, kWaveLanes);

  const Operands& in_;
  const DownPart part_;
  WaveMTiles<kTiling> m_tiles_;
  AlignedMTile m_tile_, next_;
  Fragment rows_[kRowTiles];
  Route routes_[kHeldRoutes] = {}, finished_routes_[kHeldRoutes] = {};
  u32 finished_rows_ = 0;
  typename Mma::Accumulators bias_, acc_[kRowTiles] = {};
};

}  // namespace ws::moe
