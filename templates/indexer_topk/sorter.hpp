// Puts the chosen positions in ascending order, without comparing them.
#pragma once

#include "share.hpp"

namespace ws::topk {

// Lies in LDS. All threads call each function together, and the list is then ready to be read.
template <u32 kK>
class Sorter {
 public:
  WS_DEVICE u32 operator[](u32 rank) const { return list_[rank]; }

  // A row of one tile is in order already. Exactly kK of its entries pass the cut.
  WS_DEVICE void compact(const Tile& row, Entry cut) {
    constexpr u32 kWords = Share::kQuads / 2;  // Each counts two quads, in its halves.
    u32 counts[kWords] = {}, earlier = 0;
#pragma unroll
    for (u32 n = 0; n < kTileSteps; ++n)
      counts[n / 8] += row.items[n] > cut ? 1 << n / 4 % 2 * 16 : 0;
#pragma unroll
    for (u32 word = 0; word < kWords; ++word) {
      const Scan both = scan(counts[word], by_wave_[word]);
      const u32 between = earlier + both.total % 65536;
      u32 to[2] = {earlier + both.before % 65536, between + both.before / 65536};
#pragma unroll
      for (u32 n = 0; n < 8; ++n) {
        if (row.items[8 * word + n] > cut)
          list_[to[n / 4]++] = position_of(row.items[8 * word + n]);
      }
      earlier = between + both.total / 65536;
    }
    sync_workgroup();
  }

  // Before `sort`, with a barrier between.
  WS_DEVICE void clear() {
#pragma unroll
    for (u32 first = 0; first < kRuns; first += kThreads) bits_[first + thread_index()] = 0;
  }

  // The pool has kK entries, of positions under `length`. Each sets a bit, and its rank is the
  // count of bits before it. A row with more positions than there are bits is ranked by their top
  // digits first. Those ranks are small enough to take the next five digits after them.
  WS_DEVICE void sort(const Pool& pool, u32 length) {
    constexpr u32 kMine = ceil_div(kK, kThreads);
    u32 shift = ceil_div(larger(bit_width(length - 1), kDigits) - kDigits, 5) * 5;
    u32 positions[kMine], ranks[kMine];
#pragma unroll
    for (u32 n = 0; n < kMine; ++n) {  // Spare threads repeat the last entry.
      positions[n] = position_of(pool[smaller(n * kThreads + thread_index(), kK - 1)]);
      ranks[n] = positions[n] >> shift;
    }
    for (u32* words = reinterpret_cast<u32*>(bits_);; clear(), sync_workgroup()) {
#pragma unroll
      for (u32 bit : ranks) set_in_shared(words[bit / 32], 1u << bit % 32);
      count_before();
#pragma unroll
      for (u32& bit : ranks) bit = rank_of(bit);
      if (shift == 0) break;
      shift -= 5;
#pragma unroll
      for (u32 n = 0; n < kMine; ++n) ranks[n] = ranks[n] * 32 + (positions[n] >> shift) % 32;
      sync_workgroup();
    }
#pragma unroll
    for (u32 n = 0; n < kMine; ++n) list_[ranks[n]] = positions[n];
    sync_workgroup();
  }

 private:
  static constexpr u32 kDigits = 17, kRunBits = 128, kRuns = (1 << kDigits) / kRunBits;
  static_assert(kK * 32 <= 1 << kDigits);

  struct Scan {
    u32 before, total;
  };

  // The sum of `value` over the threads before this one, and over all.
  static WS_DEVICE Scan scan(u32 value, u32 (&by_wave)[kWaves]) {
    const u32 through = prefix_sum(value);
    if (lane_index() == kWaveLanes - 1) by_wave[wave_index()] = through;
    sync_workgroup();
    const u32 theirs = by_wave[lane_index() % kWaves], waves = prefix_sum(theirs);
    return {read_lane(waves - theirs, wave_index()) + through - value,
            u32(read_lane(waves, kWaves - 1))};
  }

  static WS_DEVICE u32 count_in(u32x4 run) {
    return count_bits(run.x) + count_bits(run.y) + count_bits(run.z) + count_bits(run.w);
  }

  WS_DEVICE void count_before() {
    constexpr u32 kMine = kRuns / kThreads;
    sync_workgroup();
    u32 counts[kMine], mine = 0;
#pragma unroll
    for (u32 n = 0; n < kMine; ++n) mine += counts[n] = count_in(bits_[kMine * thread_index() + n]);
    u32 earlier = scan(mine, by_wave_[0]).before;
#pragma unroll
    for (u32 n = 0; n < kMine; ++n)
      before_[kMine * thread_index() + n] = earlier, earlier += counts[n];
    sync_workgroup();
  }

  WS_DEVICE u32 rank_of(u32 bit) const {
    const u32x4 run = bits_[bit / kRunBits];
    const u64 low = bit_cast<u64>(low_half(run)), high = bit_cast<u64>(high_half(run));
    const bool is_high = bit & 64;
    return before_[bit / kRunBits] + count_bits((is_high ? high : low) & ((1ull << bit % 64) - 1)) +
           count_bits(is_high ? low : 0);
  }

  u32x4 bits_[kRuns];
  u32 before_[kRuns];
  u32 by_wave_[2][kWaves];
  u32 list_[kK];
};

}  // namespace ws::topk
