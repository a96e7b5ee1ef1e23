// The positions in a row that have passed a workgroup's cut so far.
#pragma once

#include "cut.hpp"

namespace ws::topk {

struct Row {
  const float* logits;
  u32 length;

  WS_DEVICE Buffer buffer() const { return Buffer(logits, length * sizeof(float)); }
};

// Lies in LDS. Barriers must part its writers from its readers.
class Pool {
 public:
  WS_DEVICE void empty() {
    if (thread_index() == 0) count_ = 0;
  }

  WS_DEVICE u32 count() const { return uniform(count_); }  // With any that did not fit.

  // Each lane adds `position(n)` for every bit n of its mask, in no order. If the wave's do not all
  // fit it adds none, and nor will any later wave.
  template <class Position>
  WS_DEVICE bool add(u32 mask, Position position) {
    u32 next;
    if (!reserve(count_bits(mask), next)) return false;
    for (; mask; mask &= mask - 1) positions_[next++] = position(bit_width(mask ^ (mask - 1)) - 1);
    return true;
  }

  // Of the first `count` positions, this thread's from the `first` on. Their logits are read again,
  // from the caches: that is quicker than to pick the few that pass out of registers.
  template <u32 kCount>
  WS_DEVICE void read(Row row, u32 first, u32 count, Entry (&entries)[kCount]) const {
    u32 at[kCount];
    float logits[kCount];
    for_held<kCount>([&](u32 n) { at[n] = positions_[first + n * kThreads + thread_index()]; });
    sync_wave();  // Or each read would sink into a branch.
    for_held<kCount>([&](u32 n) {
      at[n] = first + n * kThreads + thread_index() < count ? at[n] : row.length;
      logits[n] = row.buffer().load<float>(sizeof(float) * at[n]);
    });
    for_held<kCount>([&](u32 n) { entries[n] = make_entry(logits[n], at[n], at[n] < row.length); });
  }

  // All threads call this together. It keeps a quota of the best, and returns the raised cut.
  WS_DEVICE Entry thin_out(Cutter& cutter, Row row, Entry cut, Quota quota) {
    Tile tile;
    read(row, 0, count() > kTileEntries ? stored_ : count(), tile);
    cut = larger(cut, cutter.find(tile, quota));
    empty();
    sync_workgroup();
    u32 mine = 0, next;
    for (const Entry entry : tile) mine += entry >= cut;
    reserve(mine, next);
    for_held([&](u32 n) {
      if (tile[n] >= cut) positions_[next++] = position_of(tile[n]);
    });
    return cut;
  }

 private:
  WS_DEVICE bool reserve(u32 mine, u32& next) {
    const u32 through = prefix_sum(mine), all = read_lane(through, kWaveLanes - 1);
    u32 first = 0;
    if (lane_index() == 0) first = add_to_shared(count_, all);
    first = read_lane(first, 0);
    next = first + through - mine;
    if (WS_LIKELY(first + all <= kTileEntries)) return true;
    if (first <= kTileEntries && lane_index() == 0) stored_ = first;
    return false;
  }

  u32 count_;   // With those that did not fit.
  u32 stored_;  // Without them, after an overflow.
  u32 positions_[kTileEntries];
};

}  // namespace ws::topk
