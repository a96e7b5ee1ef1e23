// A grouped GEMM with rows in LDS. An *item*, one workgroup's work, is a few panels of one M tile.
//
// Main loop: the first waves are producers. They gather the rows into registers, `depth` K
// tiles ahead, quantise them if no launch has, and write them to one of two stages in LDS. Each
// other wave is a consumer: it loads one panel's weights to registers, as far ahead, and
// multiplies. The one barrier of a K tile says both that its stage is full and that the other stage
// is empty.
//
// That barrier also keeps loads of rows and of weights apart in time. A CU's loads return in order,
// so a row that hits L2 would otherwise wait behind weights from HBM.
#pragma once

#include "../../_device/grid.hpp"
#include "pipeline.hpp"

namespace ws::moe {

template <Problem kProblem, Tiling kTiling, u32 kWorkgroups, class Schedule, class Operands>
struct StagedGemm {
  using Rows = decltype(Operands::rows);
  using Mma = typename Operands::Mma;
  static constexpr u32 kPanels = Operands::kPanels, kKTiles = Rows::kKTiles;
  static constexpr int kRowTiles = kTiling.rows / kTileRows;

  static constexpr u32 lds_bytes() { return sizeof(Stage[2]); }

  const Schedule& schedule;
  Operands in;

  WS_DEVICE void run() const {
    delay_start();
    if (wave_index() >= kTiling.producers) {
      for_items([&](const auto& m_tile, u32 index, u32 part, u32 parts) {
        const u32 panel = part + (wave_index() - kTiling.producers) * parts;
        panel < kPanels ? consume(m_tile, index, panel) : idle();
      });
    } else {
      for_items([&](const auto& m_tile, u32, u32, u32) {
        wave_index() * kWaveRows < m_tile.rows ? produce(m_tile) : idle();
      });
    }
  }

 private:
  static constexpr u32 kWidest = kTiling.waves - kTiling.producers;  // An item's most panels.
  static constexpr u32 kFewest = ceil_div(kPanels, kWidest);         // An M tile's fewest items.
  static constexpr u32 kChunks = kBlockChunks<kProblem>;
  static constexpr u32 kPitch = kChunks * kKTileBlocks + 2;  // Spreads rows over the banks.
  // Producers take a K tile in passes of kPassRows rows, with one chunk for each lane.
  static constexpr u32 kRowLanes = Rows::kChunks * kKTileBlocks;
  static constexpr u32 kWaveRows = kWaveLanes / kRowLanes;
  static constexpr u32 kPassRows = kTiling.producers * kWaveRows;
  static constexpr u32 kScaleRows = kTiling.producers * kWaveLanes;
  static_assert(kTileRows % kPassRows == 0);
  static constexpr bool kCopies = Rows::kValues == kProblem.a_dtype;
  using Scales = RowScales<kProblem.a_dtype>;

  // Where a block's chunk lies in a row of a stage. The lanes of a row read neighbours.
  static WS_DEVICE u32 place(u32 block, u32 chunk) {
    if constexpr (kProblem.a_dtype == Dtype::mxfp8) return mxfp8_chunk(block, chunk);
    return chunk * kKTileBlocks + block;
  }

  // A consumer goes through the row tiles with this many of a lane's chunks at a time. No more of
  // them, or of the weights widened for them, would fit in registers.
  static constexpr int kAtOnce = kChunks == 2 && kRowTiles <= 6 ? 4 : 2;

  struct Fragment {
    u32x4 chunks[kAtOnce];
    u32 scales;
  };

  // One K tile of the rows.
  struct Stage {
    u32x4 values[kTiling.rows][kPitch];
    typename Scales::All scales[ceil_div(kTiling.rows, kScaleRows) * kScaleRows];

    // Each address is the lane's own plus a constant. clang would keep any other in a register.
    WS_DEVICE Fragment read(int tile, int first_chunk) const {
      const u32x4* own = &values[lane_row()][lane_quarter()] + tile * kTileRows * kPitch;
      const u8* own_scales =
          reinterpret_cast<const u8*>(scales + lane_row()) + Scales::position(lane_quarter());
      Fragment fragment;
      unrolled<kAtOnce>([&](int n) {
        const int i = first_chunk + n;
        fragment.chunks[n] = own[place(i / kChunks * 4, i % kChunks)];
      });
      fragment.scales =
          load<typename Scales::Lane>(own_scales + tile * kTileRows * sizeof(*scales));
      return fragment;
    }
  };

  static WS_DEVICE Stage& stage_of(u32 k_tile) { return shared_memory<Stage[2]>()[k_tile % 2]; }

  // Calls `body(m_tile, its index, part, parts)` with each of this workgroup's items. An M tile's
  // panels are cut into the fewest parts while those fill whole rounds of the grid, and then into
  // as many as the last round has room for. In both phases each XCD takes a range of the items.
  template <class Body>
  WS_DEVICE void for_items(Body body) const {
    const u32 m_tiles = schedule.m_tiles();
    for (u32 first = 0, count; first < m_tiles; first += count) {
      u32 parts = kFewest;
      count = (m_tiles - first) * kFewest / kWorkgroups * kWorkgroups / kFewest;
      if (count == 0) count = m_tiles - first;
#pragma unroll
      for (u32 width = kWidest - 1; width > 0; --width) {
        if (count <= kWorkgroups / ceil_div(kPanels, width)) parts = ceil_div(kPanels, width);
      }
      const u32 items = count * parts, share = ceil_div(items, kXcds);
      const u32 begin = xcd_begin(share), end = smaller(begin + share, items);
      for (u32 item = begin + index_in_xcd(); item < end; item += kWorkgroups / kXcds) {
        // Backwards, or a shared expert's tall M tiles would make the last round a slow one.
        const u32 index = m_tiles - 1 - first - item / parts;
        [[clang::always_inline]] body(schedule.m_tile(index), index, item % parts, parts);
      }
    }
  }

  // A workgroup loads nothing between two items. In lockstep, all would leave HBM idle together.
  WS_DEVICE void delay_start() const {
    if (WS_LIKELY(schedule.m_tiles() * kFewest <= kWorkgroups)) return;
    for (u32 i = index_in_xcd() % 4; i > 0; --i) let_others_load<1536>();
  }

  // Holds the consumers back until the producers have asked for their tokens, whose loads would
  // otherwise queue behind the first weights.
  static WS_DEVICE void let_tokens_go_first() {
    if constexpr (Schedule::kLoadsTokens) sync_workgroup();
  }

  // A wave with no part in an item still joins its barriers.
  static WS_DEVICE void idle() {
    let_tokens_go_first();
    pass_barriers(kKTiles + kTiling.depth);
  }

  // Where the rows are already quantised, further passes copy their scales, with a row for each
  // lane.
  WS_DEVICE void produce(const auto& m_tile) const {
    constexpr u32 kPasses = kTiling.rows / kPassRows;
    constexpr u32 kScalePasses =
        kCopies && kProblem.a_dtype != Dtype::bf16 ? ceil_div(kPasses * kWaveRows, kWaveLanes) : 0;
    const u32 own_row = thread_index() / kRowLanes, own_chunk = thread_index() % kRowLanes;
    const auto row_of = [&](u32 pass) {
      if (pass < kPasses) return pass * kPassRows + own_row;
      const u32 index = (pass - kPasses) * kWaveLanes + lane_index();
      return index / kWaveRows * kPassRows + wave_index() * kWaveRows + index % kWaveRows;
    };
    const auto token_of = schedule.tokens(m_tile);
    u32 tokens[kPasses + kScalePasses];
    RowOffsets rows[kPasses + kScalePasses];
#pragma unroll
    for (u32 pass = 0; pass < kPasses + kScalePasses; ++pass) tokens[pass] = token_of(row_of(pass));
    let_tokens_go_first();
#pragma unroll
    for (u32 pass = 0; pass < kPasses + kScalePasses; ++pass)
      rows[pass] = locate(in.rows, tokens[pass]);

    struct Loaded {
      u32x4 values[kPasses];
      typename Scales::All scales[larger(kScalePasses, 1u)];
    };
    const u32 own_block = own_chunk / Rows::kChunks, chunk = own_chunk % Rows::kChunks;
    const auto fetch = [&](u32 k_tile) __attribute__((always_inline)) {
      k_tile = smaller(k_tile, kKTiles - 1);
      Loaded loaded;
#pragma unroll
      for (u32 i = 0; i < kPasses; ++i) {
        loaded.values[i] = in.rows.fetch(rows[i], k_tile, own_block, chunk);
      }
#pragma unroll
      for (u32 i = 0; i < kScalePasses; ++i) {
        loaded.scales[i] =
            in.rows.template fetch_scales<typename Scales::All>(rows[kPasses + i], k_tile);
      }
      return loaded;
    };
    const auto use = [&](Loaded& loaded, u32 k_tile) __attribute__((always_inline)) {
      Stage& stage = stage_of(k_tile);
      u32x4* own = stage.values[own_row];
      u8* own_scale = reinterpret_cast<u8*>(stage.scales + own_row) + Scales::position(own_block);
      if constexpr (Rows::kChunks > kChunks) {
        // Wait for all loads before the branches, or clang loses its count where they rejoin.
#pragma unroll
        for (u32x4& values : loaded.values) pin(values);
        for_row_tiles<kPasses, kPassRows>(m_tile.rows - wave_index() * kWaveRows, [&](int i) {
          auto [codes, scale] = as_operand<kProblem>(loaded.values[i]);
          store(reinterpret_cast<decltype(codes)*>(own + i * kPassRows * kPitch) + own_chunk,
                codes);
          store<typename Scales::One>(own_scale + i * kPassRows * sizeof(*stage.scales), scale);
        });
      } else {
#pragma unroll
        for (u32 i = 0; i < kPasses; ++i) {
          if constexpr (Rows::kValues == Dtype::fp16) {
            loaded.values[i] = as_operand<kProblem>(loaded.values[i]);
          }
          own[i * kPassRows * kPitch + place(own_block, chunk)] = loaded.values[i];
        }
      }
#pragma unroll
      for (u32 i = 0; i < kScalePasses; ++i) stage.scales[row_of(kPasses + i)] = loaded.scales[i];
      sync_workgroup();
    };
    pipeline<kKTiles, kTiling.depth, true>(fetch, use);
    sync_workgroup();
  }

  WS_DEVICE void consume(const MTile& m_tile, u32 index, u32 panel) const {
    typename Mma::Accumulators bias, acc[kRowTiles] = {};
    main_loop(m_tile, panel, acc);
    in.fetch_bias(m_tile.expert, panel, bias);
    // After this barrier the producers may start on the next item.
    if (!Operands::kFinishesWithBarrier) sync_workgroup();
    for_row_tiles<kRowTiles>(
        m_tile.rows, [&](int tile) { in.write_tile(m_tile, panel, tile, acc[tile], bias); });
    in.finish(m_tile, index, panel);
  }

  WS_DEVICE void main_loop(const MTile& m_tile, u32 panel, typename Mma::Accumulators* acc) const {
    // A single row tile, taken at once, needs no wait of its own: no branch follows its MFMAs.
    constexpr bool kFinishesEach = kRowTiles > 1 || kLaneChunks<kProblem> > kAtOnce;
    const auto fetch = [&](u32 k_tile) __attribute__((always_inline)) {
      const bool wanted = kKTiles % kTiling.depth == 0 || k_tile < kKTiles;
      return Mma::fetch(in.weights, m_tile.expert, panel, k_tile, wanted);
    };
    const auto use = [&](typename Mma::Panels& panels, u32 k_tile) __attribute__((always_inline)) {
      sync_workgroup();
      Mma::clip_scales(panels, k_tile == kKTiles - 1);
      // Each row tile is read from LDS while the one before is multiplied.
      unrolled<kLaneChunks<kProblem> / kAtOnce>([&](auto turn) {
        constexpr int kFirst = turn * kAtOnce;
        Fragment rows[kRowTiles + 1] = {stage_of(k_tile).read(0, kFirst)};
        for_row_tiles<kRowTiles>(m_tile.rows, [&](int tile) {
          if (tile + 1 < kRowTiles) rows[tile + 1] = stage_of(k_tile).read(tile + 1, kFirst);
          keep_order();
          const auto operand_of = [&](int, int chunk) {
            return Operand{rows[tile].chunks[chunk % kAtOnce], rows[tile].scales};
          };
          Mma::template multiply<1, kFirst, kFirst + kAtOnce>(panels, operand_of, acc + tile);
        });
        if (kFinishesEach) Mma::template finish<kRowTiles>(acc);
      });
    };
    let_tokens_go_first();
    pipeline<kKTiles, kTiling.depth, true>(fetch, use);
    if (!kFinishesEach) Mma::template finish<kRowTiles>(acc);
  }
};

}  // namespace ws::moe
