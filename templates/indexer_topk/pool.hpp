// A workgroup's pool of candidates, which keeps the best of all that it is offered.
#pragma once

#include "cut.hpp"

namespace ws::topk {

// A *step* is one entry for each thread.
constexpr u32 kTileSteps = 16, kTileEntries = kTileSteps * kThreads;
using Tile = Held<Entry, kTileSteps>;

// Lies in LDS. All threads call each function together.
class Pool {
 public:
  Cutter cutter;

  // After a barrier.
  WS_DEVICE void empty() {
    if (thread_index() == 0) count_ = 0;
  }

  WS_DEVICE u32 count() const { return uniform(count_); }
  WS_DEVICE Entry operator[](u32 index) const { return entries_[index]; }

  // Adds the entries that pass `cut`, in no order. If the pool overflows, or after the last tile
  // holds more than its quota, the cut rises and thins it out. Whatever is dropped fails the cut.
  WS_DEVICE void offer(const Tile& tile, bool is_last, Quota quota, Entry& cut) {
    for (bool added = false;;) {
      sync_workgroup();  // Everyone has read the count.
      if (!added) added = add(tile, cut);
      sync_workgroup();
      const u32 wanted = count();
      const bool overflows = wanted > kTileEntries;
      if (!overflows && (!is_last || wanted <= quota.most)) return;
      const u32 most = overflows ? larger(quota.most, quota.least + quota.least / 4) : quota.most;
      cut = larger(cut, thin_out(overflows ? uniform(stored_) : wanted, {quota.least, most}));
      if (!overflows) return;
    }
  }

 private:
  WS_DEVICE Entry thin_out(u32 count, Quota quota) {
    Tile all = {.used = ceil_div(count, kThreads)};
    all.each([&](u32 n) {
      const u32 index = n * kThreads + thread_index();
      const Entry entry = entries_[index];
      all.items[n] = index < count ? entry : 0;
    });
    const Entry cut = cutter.find(all, quota);
    empty();
    sync_workgroup();
    add(all, cut);
    sync_workgroup();
    return cut;
  }

  // A wave adds all that it has above the cut, or nothing if that does not fit.
  WS_DEVICE bool add(const Tile& tile, Entry cut) {
    u32 passing = 0, next = 0;
    tile.each([&](u32 n) { passing += count_lanes(tile.items[n] > cut); });
    if (lane_index() == 0) next = add_to_shared(count_, passing);
    next = read_lane(next, 0);
    if (next + passing > kTileEntries) {
      if (next <= kTileEntries) stored_ = next;
      return false;
    }
    tile.each([&](u32 n) {
      const bool passes = tile.items[n] > cut;
      const u64 lanes = ws::ballot(passes);
      if (passes) entries_[next + count_earlier_lanes(lanes)] = tile.items[n];
      next += count_bits(lanes);
    });
    return true;
  }

  u32 count_;   // With those that did not fit.
  u32 stored_;  // Without them, after an overflow.
  Entry entries_[kTileEntries];
};

}  // namespace ws::topk
