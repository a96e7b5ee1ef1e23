// Waits and barriers.
#pragma once

#include "base.hpp"

namespace ws {

WS_DEVICE void sync_wave() { __syncwarp(); }
WS_DEVICE void sync_workgroup() { __syncthreads(); }

// Barriers 1 to 15 are for some of a workgroup's waves. One opens when `threads` have reached it,
// whether they wait there or only pass it.
WS_DEVICE void wait_at_barrier(u32 barrier, u32 threads) {
  asm volatile("bar.sync %0, %1;" : : "r"(barrier), "r"(threads) : "memory");
}

WS_DEVICE void pass_barrier(u32 barrier, u32 threads) {
  asm volatile("bar.arrive %0, %1;" : : "r"(barrier), "r"(threads) : "memory");
}

// The four waves of a group give registers back, or wait for more, until each lane has kCount.
template <int kCount>
WS_DEVICE void lower_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" : : "n"(kCount));
}

template <int kCount>
WS_DEVICE void raise_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" : : "n"(kCount));
}

// Barriers no longer wait for it.
WS_DEVICE void end_wave() {
  asm volatile("exit;");
  __builtin_unreachable();
}

// A launch that `starts_early` may begin once every workgroup of the one before has allowed it or
// ended. It has to wait for that one before it touches what that one does.
WS_DEVICE void allow_next_launch() {
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
}

WS_DEVICE void wait_for_previous_launch() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// Closes a group, possibly empty, of this lane's copies to LDS.
WS_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most kPending of this lane's latest groups are unfinished. Other lanes see the
// data after a barrier.
template <int kPending>
WS_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" : : "n"(kPending) : "memory");
}

// Whether or not they are in a group.
WS_DEVICE void wait_for_all_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

WS_DEVICE void keep_order() {}

// Has the loads above it issued before anything below waits for one of them. ptxas moves arithmetic
// across barriers, but not across a loop, and cannot tell that this one never repeats.
WS_DEVICE void issue_loads() {
  u32 lds_bytes;
  do {
    sync_wave();
    asm volatile("mov.u32 %0, %%dynamic_smem_size;" : "=r"(lds_bytes));
  } while (lds_bytes == ~0u);
}

template <class T>
WS_DEVICE void load_argument(T) {}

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

template <int>
WS_DEVICE void let_others_load() {}

// How many came before. It releases and acquires, and the last of those `expected` leaves the
// counter at zero.
WS_DEVICE u32 take_ticket(u32* counter, u32 expected) {
  u32 earlier;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
               : "=r"(earlier)
               : "l"(counter), "r"(expected - 1)
               : "memory");
  return earlier;
}

}  // namespace ws
