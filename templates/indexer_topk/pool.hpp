// A workgroup's pool of candidates, which keeps the best of all that it is offered.
#pragma once

#include "cut.hpp"

namespace ws::topk {

// What the workgroup holds in registers at once.
constexpr u32 kTileEntries = 8192, kTileSteps = kTileEntries / kThreads;
using Tile = Held<Entry, kTileSteps>;

// Lies in LDS. All threads call each function together.
class Pool {
 public:
  Cutter cutter;

  // Barriers must part this from reads of the count.
  WS_DEVICE void empty() {
    if (thread_index() == 0) count_ = 0;
  }

  WS_DEVICE u32 count() const { return uniform(count_); }  // With any that did not fit.
  WS_DEVICE Entry operator[](u32 index) const { return entries_[index]; }

  WS_DEVICE Tile read(u32 count) const {
    Tile all = {.used = ceil_div(count, kThreads)};
    all.each([&](u32 n) {
      const u32 index = n * kThreads + thread_index();
      const Entry entry = entries_[index];
      all.items[n] = index < count ? entry : 0;
    });
    return all;
  }

  // Replaces the pool's entries by a quota of these, and returns the cut.
  WS_DEVICE Entry keep_best(const Tile& tile, Quota quota) {
    const Entry cut = cutter.find(tile, quota);
    empty();
    sync_workgroup();
    add(tile, cut);
    sync_workgroup();
    return cut;
  }

  // Raises the cut over what the pool holds, and drops whatever then fails it.
  WS_DEVICE Entry thin_out(Quota quota) {
    return keep_best(read(count() > kTileEntries ? uniform(stored_) : count()), quota);
  }

  // A wave adds all that it has above the cut, in no order, or nothing if that does not fit.
  // Barriers must part this from reads of the count.
  WS_DEVICE bool add(const Tile& tile, Entry cut) {
    u32 mine = 0, first = 0;
    tile.each([&](u32 n) { mine += tile.items[n] > cut; });
    const u32 through = prefix_sum(mine), all = read_lane(through, kWaveLanes - 1);
    if (lane_index() == 0) first = add_to_shared(count_, all);
    first = read_lane(first, 0);
    if (first + all > kTileEntries) {
      if (first <= kTileEntries) stored_ = first;
      return false;
    }
    u32 next = first + through - mine;
    tile.each([&](u32 n) {
      if (tile.items[n] > cut) entries_[next++] = tile.items[n];
    });
    return true;
  }

 private:
  u32 count_;   // With those that did not fit.
  u32 stored_;  // Without them, after an overflow.
  Entry entries_[kTileEntries];
};

}  // namespace ws::topk
