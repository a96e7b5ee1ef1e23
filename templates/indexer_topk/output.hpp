// Writes the chosen positions in ascending order, as themselves or as cache slots.
#pragma once

#include "pool.hpp"

namespace ws::topk {

struct Output {
  int* indices;
  int* count;
  const int* pages;  // The request's row of the page table, or null with a width of 0.
  u32 table_width, page_size;

  // The page of a position, or a negative number.
  WS_DEVICE int page_of(u32 position) const {
    const u32 column = position / page_size;
    const int page = Buffer(pages, 4 * table_width).load<int>(4 * column);
    return page | (column < table_width ? 0 : -1);
  }

  // -1 if there is no page, or its slot does not fit.
  WS_DEVICE int index_of(u32 position, int page) const {
    const u64 slot = u64(u32(page)) * page_size + position % page_size;
    return !pages ? position : slot >> 31 ? -1 : int(slot);
  }

  // For a row of at most kK.
  template <u32 kK>
  WS_DEVICE void write_all(u32 length) const {
    constexpr u32 kMine = ceil_div(kK, kThreads);
    int found[kMine];
#pragma unroll
    for (u32 n = 0; n < kMine; ++n) found[n] = page_of(n * kThreads + thread_index());
#pragma unroll
    for (u32 n = 0; n < kMine; ++n) {
      const u32 position = n * kThreads + thread_index();
      const int index = index_of(position, found[n]);
      Buffer(indices, 4 * kK).store(4 * position, position < length ? index : -1);
    }
    if (thread_index() == 0) *count = length;
  }
};

// Sorts without comparing: each position sets its bit, and its rank is the count of bits before it.
// Lies in LDS. All threads call each function together.
class Sorter {
 public:
  // A barrier must follow.
  WS_DEVICE void clear() {
    store(bits_[thread_index()], u32x4(0)), store(bits_[kThreads + thread_index()], u32x4(0));
  }

  // The pool has kK entries, of positions under `length`.
  template <u32 kK>
  WS_DEVICE void write(const Pool& pool, u32 length, Output output) {
    constexpr u32 kMine = ceil_div(kK, kThreads);
    const auto is_mine = [](u32 n) {
      return kK % kThreads == 0 || n * kThreads + thread_index() < kK;
    };
    u32 positions[kMine], ranks[kMine] = {};
    int pages[kMine];
#pragma unroll
    for (u32 n = 0; n < kMine; ++n) {
      positions[n] = is_mine(n) ? position_of(pool[n * kThreads + thread_index()]) : 1u << 31;
      pages[n] = output.page_of(positions[n]);
    }
    for (u32 first = 0, earlier = 0; first < length; first += kWindow) {
      if (first > 0) sync_workgroup(), clear(), sync_workgroup();
#pragma unroll
      for (u32 position : positions) {
        const u32 bit = position - first;
        if (bit < kWindow) add_to_shared(bits_[bit / kRunBits][bit / 32 % 4], 1u << bit % 32);
      }
      earlier = count_before(earlier);
#pragma unroll
      for (u32 n = 0; n < kMine; ++n) {
        const u32 bit = positions[n] - first, rank = rank_of(bit % kWindow);
        ranks[n] = bit < kWindow ? rank : ranks[n];
      }
    }
#pragma unroll
    for (u32 n = 0; n < kMine; ++n) {
      if (is_mine(n)) output.indices[ranks[n]] = output.index_of(positions[n], pages[n]);
    }
    if (thread_index() == 0) *output.count = kK;
  }

 private:
  static constexpr u32 kRunBits = 128, kRuns = 2 * kThreads, kWindow = kRuns * kRunBits;

  // Fills `before_`, given the count in earlier windows, and returns that with this one's.
  WS_DEVICE u32 count_before(u32 earlier) {
    const auto count = [&](u32 run) {
      return count_bits(load<u64>(bits_[run])) + count_bits(load<u64>(bits_[run] + 2));
    };
    sync_workgroup();
    const u32 run = 2 * thread_index(), first = count(run), both = first + count(run + 1);
    const u32 through = prefix_sum(both);
    if (lane_index() == kWaveLanes - 1) by_wave_[wave_index()] = through;
    sync_workgroup();
    const u32 theirs = by_wave_[lane_index() % kWaves], waves = earlier + prefix_sum(theirs);
    const u32 before = read_lane(waves - theirs, wave_index()) + through - both;
    store(before_ + run, u32x2{before, before + first});
    sync_workgroup();
    return read_lane(waves, kWaves - 1);
  }

  WS_DEVICE u32 rank_of(u32 bit) const {
    const u32* words = bits_[bit / kRunBits];
    const u64 low = load<u64>(words), high = load<u64>(words + 2), below = (1ull << bit % 64) - 1;
    const bool is_high = bit & 64;
    return before_[bit / kRunBits] + count_bits((is_high ? high : low) & below) +
           count_bits(is_high ? low : 0);
  }

  alignas(16) u32 bits_[kRuns][kRunBits / 32];
  u32 before_[kRuns];
  u32 by_wave_[kWaves];
};

}  // namespace ws::topk
