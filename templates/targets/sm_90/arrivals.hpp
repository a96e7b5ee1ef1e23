// mbarriers, through which producer waves hand tiles in LDS to consumer waves.
#pragma once

#include "base.hpp"
#include "memory.hpp"

namespace ws {

// An mbarrier. A phase completes when a fixed number of threads have arrived. Every thread that
// read or wrote the tile should arrive itself, since compute-sanitizer cannot follow one that
// arrives for its wave.
class alignas(8) Mbarrier {
 public:
  // Sets how many arrivals complete a phase. One thread calls it, and a barrier must follow before
  // any use.
  WS_DEVICE void open(u32 lanes) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;"
                 :
                 : "r"(shared_address(this)), "r"(lanes)
                 : "memory");
  }

  WS_DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // Arrives for this thread once its earlier cp.async copies have completed. It does not block.
  WS_DEVICE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];"
                 :
                 : "r"(shared_address(this))
                 : "memory");
  }

  // Arrives, and makes the phase wait for that many bytes of bulk copies too.
  WS_DEVICE void arrive_expecting(u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                 :
                 : "r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }

  // Starts a bulk copy, whose bytes are counted here. The addresses and the size are multiples of
  // 16. wgmma may read what it brings with no fence.
  WS_DEVICE void copy_bulk(void* shared, const void* global, u32 bytes) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes "
                 "[%0], [%1], %2, [%3];"
                 :
                 : "r"(shared_address(shared)), "l"(global), "r"(bytes), "r"(shared_address(this))
                 : "memory");
  }

  // Waits until phase number `phase` has completed. Only its parity is tested, so it must be the
  // current phase or the one before.
  WS_DEVICE void wait(u32 phase) const {
    u32 ended;
    do {
      asm volatile("{ .reg .pred ended;\n"
                   "  mbarrier.try_wait.parity.shared::cta.b64 ended, [%1], %2;\n"
                   "  selp.u32 %0, 1, 0, ended; }"
                   : "=r"(ended)
                   : "r"(shared_address(this)), "r"(phase % 2)
                   : "memory");
    } while (!ended);
  }

 private:
  u64 state_;
};

using Arrivals = Mbarrier;  // Its released name.

}  // namespace ws
