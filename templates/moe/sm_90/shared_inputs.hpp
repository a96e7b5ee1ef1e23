// Preparing x in the launch that reads it. The first workgroups are *writers*: each prepares a part
// and counts itself at a counter in global memory, which every workgroup polls.
//
// A writer may have no multiprocessor until others end. So a workgroup that reaches its spin limit
// prepares all of x itself. Whoever writes a byte gives it the same value.
//
// Each workgroup also counts itself when it stops polling, and the last leaves the counter at zero.
// Those counts mislead nobody, because x is complete by the first of them.
#pragma once

#include "../prepare.hpp"
#include "activations.hpp"
#include "tiling.hpp"

namespace ws::moe {

// The work is that of a workgroup's first kThreads threads, for up to kTokens tokens.
template <Problem kProblem, u32 kThreads, u32 kWorkgroups, u32 kTokens>
struct SharedInputs {
  struct Shared {
    Mbarrier polled, complete;
    bool timed_out;

    // One thread calls this, and a barrier must follow.
    WS_DEVICE void open() { polled.open(1), complete.open(1); }

    // After this, any of the workgroup's threads may read x.
    WS_DEVICE void wait() const { complete.wait(0); }
  };

  const u8* given;
  u32 row_bytes;
  const u8* given_scales;
  Inputs<kProblem> prepared;
  u32* counter;

  // All kThreads call this. While the first wave polls, the others run `meanwhile`.
  template <class Meanwhile>
  WS_DEVICE void prepare(Shared& shared, u32 tokens, u32 wave, Meanwhile meanwhile) const {
    const u32 parts = ceil_div(tokens * (kProblem.live_hidden() / 8), kThreads);
    const u32 writers = smaller(parts, kWorkgroups);
    const auto count = [&] { increment_or_reset(counter, writers + kWorkgroups - 1); };
    const auto write = [&](u32 first, u32 stride) {
#pragma unroll 1
      for (u32 part = first; part < parts; part += stride) {
        quantize_x<kProblem, 1, kThreads, kTokens>(given, row_bytes, given_scales, prepared, tokens,
                                                   part);
      }
      wait_at_barrier(kConsumersBarrier, kThreads);
      if (thread_index() == 0) fence_global(), count();
    };

    if (workgroup_x() < writers) write(workgroup_x(), kWorkgroups);
    if (wave > 0) {
      meanwhile();
    } else if (const bool is_complete = reaches(writers); lane_index() == 0) {
      if (is_complete) shared.complete.arrive(), count();
      shared.timed_out = !is_complete;
      shared.polled.arrive();
    }
    shared.polled.wait(0);
    sync_wave();
    if (WS_UNLIKELY(read_lane(shared.timed_out, 0))) {
      write(0, 1);
      if (thread_index() == 0) shared.complete.arrive();
    }
  }

 private:
  static constexpr u32 kSpinLimit = 64;  // Polls, each a trip to L2.

  WS_DEVICE bool reaches(u32 count) const {
#pragma unroll 1
    for (u32 poll = 0; poll < kSpinLimit; ++poll) {
      if (read_lane(acquire(counter), 0) >= count) return true;
    }
    return false;
  }
};

}  // namespace ws::moe
