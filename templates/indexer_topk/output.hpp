// Writes a row's chosen positions, as themselves or as cache slots.
#pragma once

#include "cut.hpp"

namespace ws::topk {

struct Output {
  int* indices;
  int* count;
  const int* pages;  // The request's row of the page table, or null with a width of 0.
  u32 table_width, page_size;

  // Brings the pages into the caches. Nothing waits for them until the result is pinned.
  WS_DEVICE int prefetch(u32 length) const {
    const u32 columns = smaller(table_width, (length >> (bit_width(page_size) - 1)) + 1);
    return Buffer(pages, 4 * columns).load<int>(4 * smaller(32 * thread_index(), columns - 1));
  }

  // Writes `position(n)` for each n under `chosen`, and -1 up to kK.
  template <u32 kK, class Position>
  WS_DEVICE void write(u32 chosen, Position position) const {
    constexpr u32 kMine = ceil_div(kK, kThreads);
    int results[kMine];
#pragma unroll
    for (u32 n = 0; n < kMine; ++n)
      results[n] = position(smaller(n * kThreads + thread_index(), kK - 1));
    if (pages) to_slots(results);
#pragma unroll
    for (u32 n = 0; n < kMine; ++n) {
      const u32 column = n * kThreads + thread_index();
      Buffer(indices, 4 * kK).store(4 * column, column < chosen ? results[n] : -1);
    }
    if (thread_index() == 0) *count = chosen;
  }

 private:
  // -1 where there is no page, or its slot does not fit.
  template <u32 kMine>
  WS_DEVICE void to_slots(int (&positions)[kMine]) const {
    u32 columns[kMine], found[kMine];
    if (WS_LIKELY((page_size & (page_size - 1)) == 0)) {
#pragma unroll
      for (u32 n = 0; n < kMine; ++n) columns[n] = positions[n] >> (bit_width(page_size) - 1);
    } else {
#pragma unroll
      for (u32 n = 0; n < kMine; ++n) columns[n] = positions[n] / page_size;
    }
#pragma unroll
    for (u32 n = 0; n < kMine; ++n)
      found[n] = Buffer(pages, 4 * table_width).load<u32>(4 * columns[n]);
#pragma unroll
    for (u32 n = 0; n < kMine; ++n) {
      const u64 slot = u64(found[n]) * page_size + (positions[n] - columns[n] * page_size);
      positions[n] = (columns[n] < table_width) & (slot >> 31 == 0) ? int(slot) : -1;
    }
  }
};

}  // namespace ws::topk
