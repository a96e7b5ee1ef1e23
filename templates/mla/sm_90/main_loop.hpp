// The main loop. Four producer waves copy KV tiles into a ring of stages in LDS. The consumer waves
// wait on a stage's full mbarrier, take the tile through three steps, and arrive on its empty one:
//
//   QK        scores.hpp          sliced along the channels; the slices' scores go to LDS
//   softmax   probabilities.hpp   sixteen lanes to a row; the probabilities go to LDS
//   PV        accumulators.hpp    each wave takes some of the channels
//
// All consumers share every step, with a barrier between steps. That keeps the code short and one
// tile's latency low, which is what decides the time of a short call.
#pragma once

#include "../../_device/attention/sm_90/merge.hpp"
#include "../decode.hpp"
#include "producer.hpp"
#include "scores.hpp"
#include "probabilities.hpp"
#include "accumulators.hpp"

namespace ws::mla {

template <class S>
struct MainLoopStorage {
  KvTile<S> stages[S::kStages];
  Ring<S::kStages> ring;
  ScoreStorage<S> scores;
  Handoff<S> handoff;
};

template <class S, KvLayout kLayout>
struct MainLoop {
  using Storage = MainLoopStorage<S>;
  using Accumulators = mla::Accumulators<S>;
  using Row = SoftmaxRow<S>;

  static WS_DEVICE void sync_consumers() { wait_at_barrier(1, kConsumerThreads<S>); }

  static WS_DEVICE void init(Storage& storage) {
    const u32 stage = thread_index() / 2, odd = thread_index() % 2;
    if (stage >= S::kStages) return;
    Mbarrier& own = (odd ? storage.ring.empty : storage.ring.full)[stage];
    own.open(odd ? kConsumerThreads<S> : Producer<S, kLayout>::kArrivals);
  }

  // Only the consumers return. They take the registers that the producers give up.
  static WS_DEVICE void fork_producers(Storage& storage, Schedule<S>& schedule,
                                       const KvCache& cache) {
    sync_workgroup();  // Shows all waves the mbarriers.
    if (read_lane(wave_index(), 0) < S::kWaves) {
      if constexpr (S::kWaves > 4) raise_registers<224>();
      return;
    }
    if constexpr (S::kWaves > 4) lower_registers<56>();
    RingPosition<S::kStages> at;
    do Producer<S, kLayout>{cache, schedule.segment()}.copy(storage.stages, storage.ring, at);
    while (schedule.advance());
    wait_for_all_copies();
    end_wave();
  }

  struct Loads {
    Scales<S> scales;
    QueryRuns<S> queries[Row::kRows];
  };

  static WS_DEVICE Loads prologue(Storage&, const Queries& queries, const KvCache& cache,
                                  const Segment<S>& segment) {
    Loads loads{.scales{queries, cache}};
#pragma unroll
    for (int n = 0; n < Row::kRows; ++n) loads.queries[n].fetch(queries, segment, Row::row(n));
    return loads;
  }

  static WS_DEVICE void run(Storage& storage, const Loads& loads, const Queries&,
                            const KvCache& cache, const Segment<S>& segment,
                            RowResult<S> (&rows)[S::kLaneRows]) {
    Handoff<S>& handoff = storage.handoff;
    Row softmaxes[Row::kRows];
#pragma unroll
    for (int n = 0; n < Row::kRows; ++n) {
      const float scale = storage.scores.queries.write(Row::row(n), loads.queries[n]);
      softmaxes[n] = {segment, n, loads.scales.scores * scale};
    }
    sync_consumers();
    Scorer<S> scorer(storage.scores);
    if (kQueriesHeld<S>) sync_consumers();  // Before QK overwrites them in LDS.

    Accumulators acc;
    auto at = RingPosition<S::kStages>::of(segment.earlier_tiles);
#pragma unroll 1
    for (int index = 0; index < segment.tiles; ++index, at.advance()) {
      u32x4 pages = 0;  // They show the softmax the holes, and load during QK.
      if constexpr (kLayout == kPaged) pages = Row::fetch_pages(cache, segment, index);
      storage.ring.consumer_wait(at);
      KvTile<S>& tile = storage.stages[at.stage];
      scorer.qk(tile);
      sync_consumers();
#pragma unroll
      for (Row& softmax : softmaxes) softmax.update(tile, pages, storage.scores.slices, handoff);
      sync_consumers();
      acc.pv(tile, handoff);
      storage.ring.consumer_release(at.stage);
    }

#pragma unroll
    for (const Row& softmax : softmaxes) softmax.finish(handoff);
    sync_consumers();
#pragma unroll
    for (int n = 0; n < S::kLaneRows; ++n) {
      const typename Accumulators::Row own{acc, n, handoff.stats[S::sweep_row(n)]};
      rows[n] = normalise<S>(own, own.stats, segment.request.poison, loads.scales.values);
    }
  }
};

}  // namespace ws::mla
