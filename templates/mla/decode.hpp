// MLA decode, as one workgroup runs it:
//
//   1. Find its share of the batch's KV tiles, as a list of segments (attention/schedule.hpp).
//   2. Run the main loop over each segment: QK, online softmax and PV (<target>/main_loop.hpp).
//   3. Write a segment's rows to the output if it is a whole sweep, or else store a partial.
//   4. Merge the partials, together with the workgroups that have the rest
//   (attention/partials.hpp).
#pragma once

#include "problem.hpp"

namespace ws::mla {

// A target defines the main loop's LDS, its Accumulators, and these steps:
//   init             sets up LDS
//   fork_producers   sends off any waves that load the whole share by themselves; they never return
//   prologue         starts a segment's loads, and returns those that go to registers
//   run              takes the segment through QK, softmax and PV, to a lane's RowResults
template <class S>
struct MainLoopStorage;
template <class S, KvLayout>
struct MainLoop;

// A target that specialises waves also defines this, which calls `body` with the S of a role.
template <class S>
WS_DEVICE u32 in_role(u32 role, auto body);

template <class S>
struct SharedStorage {
  MainLoopStorage<S> main_loop;
  MergeStorage merge;
  ScheduleStorage<S> schedule;
};

// Allocated as plain words, so that the S of every role gets the same memory.
template <class S>
WS_DEVICE SharedStorage<S>& shared() {
  static_assert(sizeof(SharedStorage<S>) == S::kLdsBytes, "the planner's figure is wrong");
  return reinterpret_cast<SharedStorage<S>&>(shared_memory<u32x4[S::kLdsBytes / 16]>());
}

// Steps 1 to 3. Returns how many of the workgroup's sweeps are split.
template <class S, KvLayout kLayout>
WS_DEVICE u32 attend(Queries queries, const KvCache& cache, const Batch& batch,
                     const Outputs& outputs, const Workspace& workspace, const Place& place) {
  using Loop = MainLoop<S, kLayout>;
  using Accumulators = typename Loop::Accumulators;
  MainLoopStorage<S>& storage = shared<S>().main_loop;
  Schedule<S> schedule(batch, place, shared<S>().schedule, [&] {
    // While the batch's lengths load, fetch the arguments that the prologue needs next.
    load_argument(queries.data), load_argument(queries.token_pitch);
    load_argument(queries.head_pitch), load_argument(cache.data);
    Loop::init(storage);
  });
  const Segment<S>& segment = schedule.segment();
  u32 splits = 0;
  if (schedule.done()) [[unlikely]]
    return splits;
  Loop::fork_producers(storage, schedule, cache);

  // Issue the first segment's loads before the loop. Inside it they would queue behind the
  // loop-invariant address arithmetic that clang hoists to the loop's head.
  auto loads = Loop::prologue(storage, queries, cache, segment);
  const float* sinks = queries.sinks;
  if constexpr (S::kSinks) pin(sinks);  // Into vector registers: the loop is short of scalar ones.
  if constexpr (S::kRowGroups > 1 && !S::kSpecialised) pin(queries.data);  // Likewise.
  while (true) {
    RowResult<S> rows[S::kLaneRows];
    Loop::run(storage, loads, queries, cache, segment, rows);
#pragma unroll
    for (int row = 0; row < S::kLaneRows; ++row) {
      if (S::kSinks && segment.first_tile == 0) {
        const u32 head = segment.request_row(S::sweep_row(row)) % S::kHeads;
        add_sink(rows[row], sinks[head]);
      }
      if (segment.is_whole_sweep()) write_row<Accumulators>(outputs, segment, row, rows[row]);
      else store_partial<Accumulators>(workspace, segment, row, rows[row]);
    }
    if (!segment.is_whole_sweep()) shared<S>().merge.note(splits++, schedule);
    if (!schedule.advance()) [[likely]]
      return splits;
    loads = Loop::prologue(storage, queries, cache, segment);
  }
}

template <Problem kProblem, Tiling kTiling, KvLayout kLayout>
WS_DEVICE void decode(const Queries& queries, const KvCache& cache, const Batch& batch,
                      const Outputs& outputs, const Grid& grid) {
  using S = Shape<kProblem, kTiling>;
  const Place place = grid.place<S>();
  const Workspace workspace = grid.workspace(place);
  const auto attend_as = [&]<class InRole>(InRole) __attribute__((always_inline)) {
    return attend<InRole, kLayout>(queries, cache, batch, outputs, workspace, place);
  };
  const u32 role = wave_index() / 4;  // Specialised waves come in fours.
  u32 splits;
  if (batch.requests == 0) [[unlikely]]
    splits = 0;
  else if constexpr (S::kSpecialised) splits = in_role<S>(role, attend_as);
  else splits = attend_as(S{});
  clear_padding<S>(outputs, batch, workgroup_x(), grid.workgroups<S>());
  if (splits > 0) merge<S>(workspace, outputs, shared<S>().merge, splits);
}

}  // namespace ws::mla
