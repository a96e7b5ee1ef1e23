// MLA decode for many rows, as one workgroup runs it. The steps are those of ../../decode.hpp, but
// the main loop uses wgmma, the sweeps over a request run side by side, and partials are 16 bits.
#pragma once

#include "../../../_device/attention/sm_90/staged_merge.hpp"
#include "../../problem.hpp"

namespace ws::mla::wide {

// Each format of the cache defines these two.
template <class S>
struct MainLoopStorage;  // Its LDS: the large `operands`, and an `exchange` that it can `open`.
template <class S, KvLayout>
struct MainLoop;  // `run` takes a whole share. Only the S::kWaves waves with accumulators return.

template <Problem kProblem, Tiling kTiling>
struct Shape : mla::Shape<kProblem, kTiling> {
  static constexpr int kSweepCost = 3;
};

template <class S>
struct SharedStorage {
  union {
    typename MainLoopStorage<S>::Operands operands;
    MergeBuffer merge_buffers[S::kWaves];
  };
  typename MainLoopStorage<S>::Exchange exchange;
  MergeStorage merge;
  ScheduleStorage<S> schedule;
};

// What a main loop works on.
template <class S>
struct Share {
  const Queries& queries;
  const KvCache& cache;
  const Scales<S>& scales;
  const Outputs& outputs;
  const Workspace& workspace;
  Schedule<S>& schedule;
  SharedStorage<S>& shared;

  WS_DEVICE const Segment<S>& segment() const { return schedule.segment(); }

  WS_DEVICE HalfPartial<S>& partial() const {
    return HalfPartial<S>::of(workspace, workspace.seat)[segment().first_tile == 0];
  }

  // For the waves with accumulators. Returns how many of the sweeps are split.
  template <class Attend>
  WS_DEVICE u32 for_segments(Attend attend) const {
    u32 splits = 0;
    do {
      attend();
      if (!segment().is_whole_sweep()) shared.merge.note(splits++, schedule);
    } while (schedule.advance());
    return splits;
  }
};

template <Problem kProblem, Tiling kTiling, KvLayout kLayout>
WS_DEVICE void decode(const Queries& queries, const KvCache& cache, const Batch& batch,
                      const Outputs& outputs, const Grid& grid) {
  using S = Shape<kProblem, kTiling>;
  using Loop = MainLoop<S, kLayout>;
  static_assert(sizeof(SharedStorage<S>) == S::kLdsBytes, "the planner's figure is wrong");
  SharedStorage<S>& shared = shared_memory<SharedStorage<S>>();

  const Place place = grid.place<S>();
  const Workspace workspace = grid.workspace(place);
  if (batch.requests > 0) [[likely]] {
    const Scales<S> scales(queries, cache);
    Schedule<S> schedule(batch, place, shared.schedule, [&] { shared.exchange.open(); });
    if (!schedule.done()) [[likely]] {
      sync_workgroup();  // Shows all waves the mbarriers.
      const u32 splits = Loop{{queries, cache, scales, outputs, workspace, schedule, shared}}.run();
      if (splits > 0) {
        merge_with<S, StagedMerger<S, Loop::kChunkOrder>>(workspace, outputs, shared.merge, splits,
                                                          shared.merge_buffers[wave_index()]);
      }
    }
  }
  if (wave_index() < S::kWaves)
    clear_padding<S>(outputs, batch, workgroup_x(), grid.workgroups<S>());
}

}  // namespace ws::mla::wide
