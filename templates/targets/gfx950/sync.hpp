// Waits and barriers. ISA 4.4.
#pragma once

#include "base.hpp"

namespace ws {

// Stops the compiler from moving memory accesses across this point. That is all that lanes of one
// wave need to pass data through LDS, since a wave's LDS operations run in order.
WS_DEVICE void sync_wave() {
  asm volatile("" ::: "memory");
  __builtin_amdgcn_wave_barrier();
  asm volatile("" ::: "memory");
}

// Waits until at most kPending of this wave's latest global loads, stores and copies to LDS are
// unfinished. They finish in the order of issue.
template <int kPending>
WS_DEVICE void wait_for_loads() {
  static_assert(0 <= kPending && kPending < 64);
  asm volatile("s_waitcnt vmcnt(%0)" : : "n"(kPending) : "memory");
}

// For a pipeline that issues kLoads loads a stage: waits until only the latest `later` stages, and
// at most kMostLater of them, are unfinished.
template <int kLoads, int kMostLater>
WS_DEVICE void wait_for_stage(int later) {
  if constexpr (kMostLater > 0) {
    if (later < kMostLater) return wait_for_stage<kLoads, kMostLater - 1>(later);
  }
  wait_for_loads<kLoads * kMostLater>();
}

// Waits for this wave's LDS reads and writes; copies from global memory are not among them.
WS_DEVICE void wait_for_shared() {
  sync_wave();
  __builtin_amdgcn_s_waitcnt(0xC07F);  // lgkmcnt(0)
  sync_wave();
}

// A barrier that also orders the waves' LDS reads and writes. Copies to LDS stay in flight.
WS_DEVICE void sync_workgroup() {
  wait_for_shared();
  __builtin_amdgcn_s_barrier();
  sync_wave();
}

// A scheduling barrier: clang moves no instruction across it. It keeps a prefetch from sinking to
// its first use.
WS_DEVICE void keep_order() { __builtin_amdgcn_sched_barrier(0); }

// Makes clang load a kernel argument by this point, and not just before its first use. Preloaded
// arguments do not need it.
template <class T>
WS_DEVICE void load_argument(T argument) {
  asm volatile("" : : "s"(argument));
}

// Passing data between workgroups. The writers store it with Cache::kCoherent and call
// `finish_stores`; after a barrier, one thread calls `release_and_add`. A workgroup that reads the
// new count, with `acquire` or `release_and_add`, then sees the data with Cache::kCoherent loads.
WS_DEVICE void finish_stores() {
  sync_wave();
  __builtin_amdgcn_s_waitcnt(0x0F70);  // vmcnt(0), in a form that clears clang's own count.
  sync_wave();
}

// Returns the old count. Despite their names, this and `acquire` are relaxed atomics: they write
// back and invalidate no cache, and so order only the coherent accesses described above.
WS_DEVICE u32 release_and_add(u32* counter, u32 amount) {
  return __hip_atomic_fetch_add(counter, amount, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}

WS_DEVICE u32 acquire(const u32* counter) {
  return __hip_atomic_load(counter, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}

// An atomic addition that orders nothing, on either target.
WS_DEVICE void add_to_counter(u32* counter, u32 amount) { release_and_add(counter, amount); }

// A counter that has reached `last` becomes zero instead. Otherwise it is like `release_and_add`.
WS_DEVICE u32 increment_or_reset(u32* counter, u32 last) {
  return __builtin_amdgcn_atomic_inc32(counter, last, __ATOMIC_RELAXED, "agent");
}

// It orders nothing.
WS_YIELDS WS_DEVICE void compare_and_swap(u32* counter, u32 old, u32 value) {
  __hip_atomic_compare_exchange_strong(counter, &old, value, __ATOMIC_RELAXED, __ATOMIC_RELAXED,
                                       __HIP_MEMORY_SCOPE_AGENT);
}

// Sleeps for about kCycles, so that other waves issue their loads before this wave's next one. That
// matters because a compute unit's loads return in the order of issue.
template <int kCycles>
WS_DEVICE void let_others_load() {
  keep_order();
  __builtin_amdgcn_s_sleep(kCycles / 64);
  keep_order();
}

// Exits the wave. Barriers no longer wait for it.
WS_YIELDS WS_DEVICE void end_wave() { __builtin_amdgcn_endpgm(); }

// These do nothing: gfx950 has no programmatic dependent launch.
WS_DEVICE void allow_next_launch() {}
WS_DEVICE void wait_for_previous_launch() {}

// Counts this wave at `counter`, and tells whether it is the last of `expected`. The last one sees,
// with kCoherent loads, what all of them stored as kCoherent before they came here, and it leaves
// the counter zero.
WS_DEVICE bool wave_arrives_last(u32* counter, u32 expected) {
  finish_stores();
  u32 ticket = 0;  // The increment wraps to zero at its bound.
  if (lane_index() == 0) {
    ticket = __builtin_amdgcn_atomic_inc32(counter, expected - 1, __ATOMIC_RELAXED, "agent");
  }
  sync_wave();
  return uniform(ticket) == expected - 1;
}

}  // namespace ws
