// The main loop for 32 or 64 rows. fp8.hpp and bf16.hpp have its arithmetic.
//
// Each SIMD has a QK wave and a PV wave, which runs one tile behind and is also a producer. They
// take turns on the matrix core, so that the softmax costs little time:
//
//              A              B                      A              B
//   QK waves   | QK 1         | softmax 1            | QK 2         | softmax 2
//   PV waves   | read P 0     | PV 0, copy tile 3    | read P 1     | PV 1, copy tile 4
//
// Barrier A shows a new tile to QK and its last probabilities to PV, and frees the oldest stage.
// Barrier B frees the probabilities' place. Each comes a little before the end of a wave's MFMAs,
// and those that are left cover the other wave's first reads of LDS.
#pragma once

#include "../../../_device/loops.hpp"
#include "ring.hpp"
#include "values.hpp"

namespace ws::mla {

template <class S>
struct MainLoopStorage {
  PanelHandoff<S> handoffs[kPanels<S>];
  PageTable<S> pages;
  union {
    KvTile<S> stages[S::kStages];
    // The queries pass through the last two stages before their first tiles are copied.
    struct {
      KvTile<S> other_stages[S::kStages - 2];
      QueryStorage<S> queries;
    };
  };
};

template <class S, KvLayout kLayout>
struct MainLoop {
  using Storage = MainLoopStorage<S>;
  using Accumulators = WideAccumulators;
  using Tiles = TileRing<S, kLayout>;
  static_assert(S::kStages == 4 && S::kWaves == 8);

  struct Loads {};  // None stay in registers: clang would spill them on the way round its loop.

  static WS_DEVICE void init(Storage&) {}
  static WS_DEVICE void fork_producers(Storage&, Schedule<S>&, const KvCache&) {}

  static WS_DEVICE Loads prologue(Storage& storage, const Queries& queries, const KvCache& cache,
                                  const Segment<S>& segment) {
    if constexpr (S::kComputesQk) {
      stage_queries(storage, queries, segment);
    } else {
      const Tiles tiles{{cache, segment}, storage.stages, storage.pages};
      tiles.request_pages(storage.pages);
      tiles.wait_for_pages();
      tiles.load(0);
    }
    return {};
  }

  static WS_DEVICE void run(Storage& storage, Loads, const Queries& queries, const KvCache& cache,
                            const Segment<S>& segment, RowResult<S> (&rows)[S::kLaneRows]) {
    const Tiles tiles{{cache, segment}, storage.stages, storage.pages};
    const Scales<S> scales(queries, cache);
    if constexpr (S::kComputesQk) run_qk(storage, tiles, scales.scores);
    else run_pv(storage, tiles, scales.values, rows);
  }

 private:
  static WS_DEVICE void stage_queries(Storage& storage, const Queries& queries,
                                      const Segment<S>& segment) {
    const u32 row = thread_index() / kRowLanes % kGroupRows;
    QueryRuns<S> groups[S::kRowGroups];
#pragma unroll
    for (int n = 0; n < S::kRowGroups; ++n) {
      groups[n].template fetch<kAsCodes<S>>(queries, segment, n * kGroupRows + row);
    }
#pragma unroll
    for (int n = 0; n < S::kRowGroups; ++n) {
      keep_order();
      Query<S>::write(storage.queries[n], row, groups[n]);
    }
  }

  static WS_DEVICE void run_qk(Storage& storage, const Tiles& tiles, float score_scale) {
    using Wave = ScoreWave<S>;
    const Segment<S>& segment = tiles.segment;
    sync_workgroup();  // The queries are written.
    if (wave_index() < 2 * panels_of(segment)) {
      Wave wave(storage.queries, score_scale);
      PanelHandoff<S>& handoff = storage.handoffs[own_panel<S>()];
      const u32 first = Wave::first_token();
      const int visible = segment.visible_tokens(Wave::sweep_row()) - first;
      int tile = 0;
      do {
        sync_workgroup();  // A
        const int position = tiles.position_in(tile, first);
        u32 hidden;  // Bit n is for the wave's token n.
        const auto products = wave.multiply(tiles[tile], [&] {
          const int seen = visible - segment.first_token(tile);
          hidden =
              u32(ballot(position == kHolePosition)) | (seen < 32 ? ~0u << larger(seen, 0) : 0);
          pin(hidden);
          sync_workgroup();  // B
        });
        wave.exponentiate(products, hidden, handoff);
      } while (++tile < segment.tiles);
      wave.finish(handoff);
    } else {                           // With one panel, two waves only bring the queries.
      if constexpr (kPanels<S> > 1) {  // PV still reads the other's handoff.
        u32x4* const chunks = reinterpret_cast<u32x4*>(storage.handoffs + 1);
        for (u32 n = thread_index() % 128; n < sizeof(PanelHandoff<S>) / 16; n += 128)
          chunks[n] = 0;
      }
      for (int n = 0; n < 2 * segment.tiles; ++n) sync_workgroup();
    }
    sync_workgroup(), sync_workgroup(), sync_workgroup();  // A, B and A, for PV's last tile.
  }

  static WS_DEVICE void run_pv(Storage& storage, const Tiles& tiles, float value_scale,
                               RowResult<S> (&rows)[S::kLaneRows]) {
    const Segment<S>& segment = tiles.segment;
    float poison = segment.request.poison;
    pin(poison), pin(value_scale);  // Into vector registers: the loop is short of scalar ones.
    ValueWave<S> wave;  // Its zeros are written while the first tile's copies leave the queue.
    tiles.load(1);
    sync_workgroup();  // The queries are written.
    tiles.wait(0);
    sync_workgroup();  // A
    sync_workgroup();  // B
    tiles.load(2);
    u32 page = tiles.page(3);  // Of the next tile to copy.
    tiles.wait(1);
    sync_workgroup();  // A
    int tile = 0;
    if (panels_of(segment) < kPanels<S>) [[unlikely]] {
      for (; tile + 3 < segment.tiles; ++tile) pv<true, 1>(storage, tiles, wave, tile, page);
    }
    for (; tile + 3 < segment.tiles; ++tile) pv<true>(storage, tiles, wave, tile, page);
    for (; tile < segment.tiles; ++tile) pv<false>(storage, tiles, wave, tile, page);
    wave.finish(storage.handoffs, poison, value_scale, rows);
  }

  // From after one barrier A to after the next. Issued together, the copies would fill the compute
  // unit's queue and stall the wave. So a few go while QK has the matrix core, and the rest follow
  // the rounds of MFMAs.
  template <bool kCopies, int kUsed = kPanels<S>>
  static WS_DEVICE void pv(Storage& storage, const Tiles& tiles, ValueWave<S>& wave, int tile,
                           u32& page) {
    constexpr int kStrips = ValueWave<S>::kStrips, kRounds = 2 * kStrips - 1;  // Before A.
    constexpr int kEarly = smaller(4, Tiles::kPieces), kLate = Tiles::kPieces - kEarly;
    typename Tiles::Copy copy;
    ValueOperands<S> p(storage.handoffs);
    typename ValueWave<S>::Values values[kStrips] = {wave.read(tiles[tile], 0)};
    if (kCopies) copy = tiles.begin_copy(tile + 3, page);
    if (kCopies) copy.template issue<0, kEarly>();
    wave.rescale(p, tile == 0);
    sync_workgroup();  // B
    unrolled<2 * kStrips>([&](auto round) {
      constexpr int kStrip = round / 2;
      if (round == kRounds) {
        wait_for_loads<kCopies * Tiles::kLoads>();
        sync_workgroup();  // A
      }
      wave.template accumulate<kUsed>(kStrip, round % 2, values[kStrip], p);
      if constexpr (round % 2 == 0 && kStrip + 1 < kStrips) {
        values[kStrip + 1] = wave.read(tiles[tile], kStrip + 1);
      }
      if constexpr (kCopies && round < kRounds) {
        copy.template issue<kEarly + ceil_div(kLate * round, kRounds),
                            kEarly + ceil_div(kLate * (round + 1), kRounds)>();
      }
      if (kCopies && round == larger(kRounds - 2, 0)) page = tiles.page(tile + 4);
    });
  }
};

}  // namespace ws::mla
