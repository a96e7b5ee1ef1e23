// Puts the chosen positions in ascending order, without comparing them.
#pragma once

#include "cut.hpp"

namespace ws::topk {

// Lies in LDS. All threads call each function together.
template <u32 kK>
class Sorter {
 public:
  WS_DEVICE u32 operator[](u32 rank) const { return ~list_[rank]; }

  // Before `sort`, with a barrier between.
  WS_DEVICE void clear() {
    for_held<kMine / 4>(
        [&](u32 n) { store(bits_ + 4 * (n * kThreads + thread_index()), u32x4(0)); });
  }

  // Lists the positions of the kK entries that pass the cut, in the order of the threads.
  WS_DEVICE void compact(const Tile& tile, Entry cut) {
    u32 mine = 0;
    for (const Entry entry : tile) mine += entry >= cut;
    u32* next = list_ + scan(mine);
    for_held([&](u32 n) {
      if (tile[n] >= cut) *next = u32(tile[n]);
      next += tile[n] >= cut;
    });
    sync_workgroup();
  }

  // Sorts the list, whose positions are under `length`. Each sets a bit, and its rank is the count
  // of bits before it. A row with more positions than there are bits is ranked by their top digits
  // first. Those ranks are small enough to take the next five digits after them.
  WS_DEVICE void sort(u32 length) {
    constexpr u32 kCount = ceil_div(kK, kThreads);
    u32 shift = ceil_div(larger(bit_width(length - 1), kDigits) - kDigits, 5) * 5;
    u32 positions[kCount], ranks[kCount];
    for_held<kCount>([&](u32 n) {  // Spare threads repeat the last entry.
      positions[n] = (*this)[smaller(n * kThreads + thread_index(), kK - 1)];
      ranks[n] = positions[n] >> shift;
    });
    while (true) {
      for (const u32 bit : ranks) set_in_shared(bits_[bit / 32], 1u << bit % 32);
      count_before();
      for (u32& bit : ranks) {
        bit = before_[bit / 32] + count_bits(bits_[bit / 32] & ((1u << bit % 32) - 1));
      }
      if (WS_LIKELY(shift == 0)) break;
      shift -= 5;
      for_held<kCount>([&](u32 n) { ranks[n] = ranks[n] * 32 + (positions[n] >> shift) % 32; });
      sync_workgroup(), clear(), sync_workgroup();
    }
    for_held<kCount>([&](u32 n) { list_[ranks[n]] = ~positions[n]; });
    sync_workgroup();
  }

 private:
  static constexpr u32 kDigits = 17, kWords = (1 << kDigits) / 32, kMine = kWords / kThreads;
  static_assert(kK * 32 <= 1 << kDigits);

  // The sum of `value` over the threads before this one. A barrier must come before the next.
  WS_DEVICE u32 scan(u32 value) {
    const u32 through = prefix_sum(value), wave = lane_index() % kWaves;
    by_wave_[wave_index()] = read_lane(through, kWaveLanes - 1);
    sync_workgroup();
    const u32 theirs = by_wave_[wave] & (wave < wave_index() ? ~0u : 0);
    return reduce_neighbours<kWaves>(theirs, Sum()) + through - value;
  }

  WS_DEVICE void count_before() {
    sync_workgroup();
    const u32 first = kMine * thread_index();
    u32 earlier[kMine], mine = 0;
    for_held<kMine>([&](u32 n) { earlier[n] = mine, mine += count_bits(bits_[first + n]); });
    const u32 start = scan(mine);
    for_held<kMine>([&](u32 n) { before_[first + n] = start + earlier[n]; });
    sync_workgroup();
  }

  alignas(16) u32 bits_[kWords], before_[kWords];
  u32 by_wave_[kWaves];
  u32 list_[kK];  // Inverted, as in entries.
};

}  // namespace ws::topk
