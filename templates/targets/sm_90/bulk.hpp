// Bulk copies to LDS, which the multiprocessor's copy engine makes while the waves go on.
#pragma once

#include "memory.hpp"

namespace ws {

// Counts, in LDS, the bytes that have landed. It goes through rounds: one ends when a fixed number
// of lanes have each announced their bytes, and all of those are there.
class alignas(8) Arrivals {
 public:
  // By one lane, a barrier before any use. Copies may then overwrite what waves wrote before it.
  WS_DEVICE void open(u32 lanes) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;\n"
                 "fence.proxy.async.shared::cta;"
                 :
                 : "r"(shared_address(this)), "r"(lanes)
                 : "memory");
  }

  // By one lane, a barrier after the last use.
  WS_DEVICE void close() {
    asm volatile("mbarrier.inval.shared::cta.b64 [%0];" : : "r"(shared_address(this)) : "memory");
  }

  WS_DEVICE void announce(u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                 :
                 : "r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }

  // Announces no bytes.
  WS_DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" : : "r"(shared_address(this)) : "memory");
  }

  // The lane arrives once the chunks that it has started to copy are there, and goes on meanwhile.
  WS_DEVICE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];"
                 :
                 : "r"(shared_address(this))
                 : "memory");
  }

  // Waits for the end of `round`, which must be the present one or the one before.
  WS_DEVICE void wait(u32 round) const {
    u32 ended;
    do {
      asm volatile("{ .reg .pred ended;\n"
                   "  mbarrier.try_wait.parity.shared::cta.b64 ended, [%1], %2;\n"
                   "  selp.u32 %0, 1, 0, ended; }"
                   : "=r"(ended)
                   : "r"(shared_address(this)), "r"(round % 2)
                   : "memory");
    } while (!ended);
  }

 private:
  u64 state_;
};

// Both addresses and the size are multiples of 16. The lanes of a wave issue theirs in turn.
template <Cache kCache = Cache::kKeep>
WS_DEVICE void copy_bulk_to_shared(void* shared, const void* global, u32 bytes, Arrivals& arrivals) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
               "[%0], [%1], %2, [%3], %4;"
               :
               : "r"(shared_address(shared)), "l"(global), "r"(bytes),
                 "r"(shared_address(&arrivals)), "l"(eviction_policy<kCache>())
               : "memory");
}

}  // namespace ws
