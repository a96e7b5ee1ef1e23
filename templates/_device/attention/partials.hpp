// What the workgroups that split a sweep share, whichever way a target merges their partials.
//
// A workgroup that has only part of a sweep stores a partial and goes on. At the end of its share
// it meets the sweep's other workgroups, and they merge the partials in fp32, in the same launch.
// The bits do not depend on who merges what.
//
// Beyond what output.hpp needs, the shape S gives kPartialBytes and kCounterStride, by which the
// host has sized the workspace. kComputesQk must hold in waves 0 and 1.
#pragma once

#include "output.hpp"
#include "split_barrier.hpp"

namespace ws::attention {

struct Workspace {
  void* partials;  // Two for each workgroup.
  u32* counters;   // kCounterStride words for each workgroup; zero between launches.
  u32 seat;        // This workgroup's.
};

constexpr u32 kOutOfBounds = 1u << 31;  // Past every slot.

// In bytes. A workgroup's even slot is for a sweep that it continues, its odd one for one that it
// starts.
template <class S>
WS_DEVICE u32 partial_slot(u32 seat, bool starts) {
  return (2 * seat + starts) * S::kPartialBytes;
}

// It ends with the sweep's last partial, so any beyond it read as zeros.
template <class S>
WS_DEVICE Buffer partials_of(const Workspace& workspace, const SplitSweep& sweep) {
  return {static_cast<u8*>(workspace.partials) + partial_slot<S>(sweep.first_seat, false),
          partial_slot<S>(sweep.partials, false)};
}

// In LDS: a workgroup's split sweeps, which are at most its first and its last. The first lane of
// wave n *leads* sweep n: it notes the sweep, and waits at its barrier for the whole workgroup.
struct MergeStorage {
  SplitSweep sweeps[2];
  MergeRole roles[2];

  static WS_DEVICE bool leads(u32 n) { return thread_index() == n * kWaveLanes; }

  template <class S>
  WS_DEVICE void note(u32 n, const Schedule<S>& schedule) {
    if (S::kComputesQk && leads(n)) sweeps[n] = schedule.split_sweep();
  }
};

// <target>/merge.hpp defines these two.
template <class Accumulators, class S>
WS_DEVICE void store_partial(const Workspace&, const Segment<S>&, int own_row, const RowResult<S>&);

// By all waves, once the workgroup has stored its partials of `count` split sweeps.
template <class S>
WS_DEVICE void merge(const Workspace&, const Outputs&, MergeStorage&, u32 count);

}  // namespace ws::attention
