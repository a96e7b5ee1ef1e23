// Waits and barriers.
#pragma once

#include "base.hpp"

namespace ws {

WS_DEVICE void sync_wave() { __syncwarp(); }
WS_DEVICE void sync_workgroup() { __syncthreads(); }

// Named barriers 1 to 15 are for some of a workgroup's waves. One completes when `threads` have
// reached it, whether they wait there (bar.sync) or only arrive (bar.arrive).
WS_DEVICE void wait_at_barrier(u32 barrier, u32 threads) {
  asm volatile("bar.sync %0, %1;" : : "r"(barrier), "r"(threads) : "memory");
}

// Waits, and tells whether `condition` holds in any of those threads.
WS_DEVICE bool any_at_barrier(u32 barrier, u32 threads, bool condition) {
  u32 any = condition;
  asm volatile("{ .reg .pred p;\n"
               "  setp.ne.u32 p, %0, 0;\n"
               "  bar.red.or.pred p, %1, %2, p;\n"
               "  selp.u32 %0, 1, 0, p; }"
               : "+r"(any)
               : "r"(barrier), "r"(threads)
               : "memory");
  return any;
}

WS_DEVICE void pass_barrier(u32 barrier, u32 threads) {
  asm volatile("bar.arrive %0, %1;" : : "r"(barrier), "r"(threads) : "memory");
}

// A warpgroup gives registers back, or waits for more, until each lane has kCount. Producers lower
// theirs so that consumers can raise theirs.
template <int kCount>
WS_DEVICE void lower_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" : : "n"(kCount));
}

template <int kCount>
WS_DEVICE void raise_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" : : "n"(kCount));
}

// Exits the wave. Barriers no longer wait for it.
WS_DEVICE void end_wave() {
  asm volatile("exit;");
  __builtin_unreachable();
}

// Programmatic dependent launch. A launch that `starts_early` may begin once every workgroup of the
// one before has called this or exited. It must call `wait_for_previous_launch` before it writes
// global memory, or reads what that launch may write.
WS_DEVICE void allow_next_launch() {
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
}

WS_DEVICE void wait_for_previous_launch() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// Makes this thread's stores to global memory visible to the whole GPU before it goes on. With it,
// a launch that starts early may read what was written before `allow_next_launch`.
WS_YIELDS WS_DEVICE void fence_global() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }

// Commits this lane's cp.async copies so far as one group, which may be empty.
WS_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most kPending of this lane's latest groups are unfinished. Other lanes see the
// data after a barrier.
template <int kPending>
WS_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" : : "n"(kPending) : "memory");
}

// Waits for all of this lane's copies, committed or not.
WS_DEVICE void wait_for_all_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

WS_DEVICE void keep_order() {}

// Makes ptxas issue the loads above this point before anything below waits for one of them. It
// moves arithmetic across barriers but not across a loop, and cannot tell that this loop runs only
// once.
WS_DEVICE void issue_loads() {
  u32 lds_bytes;
  do {
    sync_wave();
    asm volatile("mov.u32 %0, %%dynamic_smem_size;" : "=r"(lds_bytes));
  } while (lds_bytes == ~0u);
}

template <class T>
WS_DEVICE void load_argument(T) {}

// Does nothing: unlike on gfx950, `release_and_add` and `acquire` order all earlier stores and
// later loads themselves.
WS_DEVICE void finish_stores() {}

WS_DEVICE u32 release_and_add(u32* counter, u32 amount) {
  asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], %0;"
               : "+r"(amount)
               : "l"(counter)
               : "memory");
  return amount;
}

WS_DEVICE u32 acquire(const u32* counter) {
  u32 value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
  return value;
}

WS_DEVICE void add_to_counter(u32* counter, u32 amount) { atomicAdd(counter, amount); }
WS_DEVICE u32 increment_or_reset(u32* counter, u32 last) { return atomicInc(counter, last); }
WS_YIELDS WS_DEVICE void compare_and_swap(u32* counter, u32 old, u32 value) {
  atomicCAS(counter, old, value);
}

template <int>
WS_DEVICE void let_others_load() {}

// Counts this thread at `counter`, with release and acquire order, and returns how many came before
// it. The last of `expected` leaves the counter at zero.
WS_DEVICE u32 take_ticket(u32* counter, u32 expected) {
  u32 earlier;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
               : "=r"(earlier)
               : "l"(counter), "r"(expected - 1)
               : "memory");
  return earlier;
}

}  // namespace ws
