// Clusters: up to eight neighbouring workgroups along x that run at once and share their LDS.
#pragma once

#include "base.hpp"
#include "memory.hpp"

#define WS_CLUSTER(workgroups) __cluster_dims__(workgroups)

namespace ws {

// A barrier of all the cluster's threads, which orders their accesses to each other's LDS.
WS_DEVICE void sync_cluster() {
  asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
}

// The same place in the LDS of the cluster's workgroup `rank`, which must not exit while it is
// read.
template <class T>
WS_DEVICE const T* in_workgroup(u32 rank, const T* shared) {
  asm("mapa.u64 %0, %0, %1;" : "+l"(shared) : "r"(rank));
  return shared;
}

// An mbarrier that counts the bytes which the cluster stores into this workgroup's LDS. It lies in
// LDS and is used once.
//
// Every thread of the cluster calls `open`, which arrives at the cluster barrier, and later `meet`,
// which waits there. After that it may `send`.
class Mailbox {
 public:
  WS_DEVICE void open(u32 expected_bytes) {
    const u32 address = shared_address(this);
    if (thread_index() == 0) {
      asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" : : "r"(address) : "memory");
    }
    __syncwarp();  // compute-sanitizer takes the initialisation for a write by the whole wave.
    if (thread_index() == 0) {
      asm volatile("mbarrier.arrive.expect_tx.relaxed.cta.shared::cta.b64 _, [%0], %1;\n"
                   "fence.mbarrier_init.release.cluster;"
                   :
                   : "r"(address), "r"(expected_bytes)
                   : "memory");
    }
    __syncwarp();
    asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
  }

  static WS_DEVICE void meet() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

  // Stores `value` in the LDS of the cluster's workgroup `rank`, at the offset that `shared` has
  // here, and counts its bytes at that workgroup's mailbox. It is predicated on `wanted`.
  WS_DEVICE void send(u32 rank, void* shared, f32x4 value, bool wanted = true) const {
    asm volatile("{ .reg .pred wanted;\n"
                 "  setp.ne.u32 wanted, %6, 0;\n"
                 "  @wanted st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 "
                 "[%0], {%1, %2, %3, %4}, [%5]; }"
                 :
                 : "r"(remote(rank, shared)), "f"(value.x), "f"(value.y), "f"(value.z),
                   "f"(value.w), "r"(remote(rank, this)), "r"(u32(wanted))
                 : "memory");
  }

  // Waits until all the expected bytes can be read. A workgroup that expects any must not exit
  // before that.
  WS_DEVICE void wait() const {
    u32 complete;
    do {
      asm volatile("{ .reg .pred p;\n"
                   "  mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [%1], 0;\n"
                   "  selp.u32 %0, 1, 0, p; }"
                   : "=r"(complete)
                   : "r"(shared_address(this))
                   : "memory");
    } while (!complete);
  }

 private:
  static WS_DEVICE u32 remote(u32 rank, const void* shared) {
    u32 address;
    asm("mapa.shared::cluster.u32 %0, %1, %2;"
        : "=r"(address)
        : "r"(shared_address(shared)), "r"(rank));
    return address;
  }

  u64 barrier_;
};

}  // namespace ws
