// The k best of a row, exactly, in one launch.
//
// A long row is split between workgroups. Each guesses a cut that lets about twice its fair part of
// the k pass, and leaves those in scratch. The last to arrive picks the k best of all that pass the
// highest cut. If fewer than k do, some guess was wrong, and it goes over the whole row again by
// itself, without guessing. So only the time depends on the values, and nobody waits for anybody.
#pragma once

#include "output.hpp"
#include "sorter.hpp"

namespace ws::topk {

constexpr u32 kMostSplits = 32;

// A row's scratch. Each split has `Quota::most` entries, of which the last may be empty.
struct Exchange {
  Entry cuts[kMostSplits];
  Entry entries[kTileEntries];
};

template <u32 kK>
struct Shared {
  Pool pool;
  Sorter<kK> sorter;
  u32 ticket;
};

// An exchange takes about as long as two tiles do.
WS_DEVICE u32 splits_for(u32 length, u32 workgroups) {
  if (length <= 2 * kTileEntries) return 1;
  return larger(smaller(smaller(workgroups, kMostSplits), ceil_div(length, kTileEntries / 2)), 1u);
}

// There is room for all that a guessed cut usually lets pass.
WS_DEVICE Quota quota_for(u32 k, u32 splits, const Share& share) {
  const u32 usual = share.sample_rank(k) * share.tiles();
  const u32 most = smaller(usual + usual / 2, quick_divide(kTileEntries, splits));
  return {smaller(smaller(generously(quick_divide(k, splits)), k), most), most};
}

// Tells whether this workgroup came last, and so sees what all the others left.
template <u32 kK>
WS_DEVICE bool publish(Shared<kK>& shared, u32 splits, u32 room, Entry cut, Buffer exchange,
                       u32* counter) {
  const u32 split = workgroup_y(), first = kMostSplits + split * room, count = shared.pool.count();
  for (u32 n = thread_index(); n < room; n += kThreads) {
    exchange.store<Cache::kCoherent>(sizeof(Entry) * (first + n), n < count ? shared.pool[n] : 0);
  }
  if (thread_index() == 0) exchange.store<Cache::kCoherent>(sizeof(Entry) * split, cut);
  finish_stores();
  sync_workgroup();
  if (thread_index() == 0) shared.ticket = release_and_add(counter, 1);
  sync_workgroup();
  return uniform(shared.ticket) == splits - 1;
}

// The splits' entries that pass the highest of their cuts. Nothing that was dropped beats these.
WS_DEVICE Tile collect(u32 splits, u32 entries, Buffer exchange) {
  const auto read = [&](u32 index) {
    return exchange.load<Entry, Cache::kCoherent>(sizeof(Entry) * index);
  };
  const Entry theirs = read(smaller(lane_index(), splits - 1));
  Tile tile;
  tile.each([&](u32 n) { tile.items[n] = read(kMostSplits + n * kThreads + thread_index()); });
  const u32 key = wave_max(key_of(theirs));
  const Entry cut = Entry(key) << 32 | wave_max(key_of(theirs) == key ? u32(theirs) : 0);
  tile.each([&](u32 n) { tile.items[n] = tile.items[n] > cut ? tile.items[n] : 0; });
  tile.used = ceil_div(entries, kThreads);
  return tile;
}

// Leaves the k best of a long row in the pool, unless this workgroup's part ends sooner.
template <u32 kK>
WS_DEVICE bool select_long(Shared<kK>& shared, Row row, u32 splits, Exchange* scratch,
                           u32* counter) {
  Pool& pool = shared.pool;
  const Share share(row, workgroup_y(), splits);
  const Quota quota = splits == 1 ? Quota{kK, kTileEntries} : quota_for(kK, splits, share);
  const Entry cut = share.gather(pool, kK, quota, true);
  Tile finalists;
  if (splits == 1) {
    finalists = pool.read(pool.count());
  } else {
    const Buffer exchange(scratch, sizeof(Entry) * (kMostSplits + splits * quota.most));
    if (!publish(shared, splits, quota.most, cut, exchange, counter)) return false;
    finalists = collect(splits, splits * quota.most, exchange);
    if (thread_index() == 0) add_to_counter(counter, -splits);
  }
  pool.keep_best(finalists, {kK, kK});
  if (WS_UNLIKELY(pool.count() < kK)) {
    sync_workgroup();
    Share(row, 0, 1).gather(pool, kK, {kK, kK}, false);
  }
  return true;
}

// `workgroups` are those that this row has, along y.
template <u32 kK>
WS_DEVICE void select_row(Row row, Output output, u32 workgroups, Exchange* scratch, u32* counter) {
  const u32 splits = splits_for(row.length, workgroups);
  if (workgroup_y() >= splits) return;
  if (row.length <= kK) return output.write<kK>(row.length, [](u32 n) { return n; });
  Shared<kK>& shared = shared_memory<Shared<kK>>();
  int prefetched = output.prefetch(row.length);
  if (row.length <= kTileEntries) {
    const Tile tile = Share(row).first_tile();
    shared.sorter.compact(tile, shared.pool.cutter.find(tile, {kK, kK}));
  } else {
    if (!select_long(shared, row, splits, scratch, counter)) return;
    shared.sorter.sort(shared.pool, row.length);
  }
  pin(prefetched);
  output.write<kK>(kK, [&](u32 n) { return shared.sorter[n]; });
}

// Call this first, while the row's length is on its way.
template <u32 kK>
WS_DEVICE void prepare() {
  Shared<kK>& shared = shared_memory<Shared<kK>>();
  shared.pool.cutter.clear(), shared.sorter.clear();
}

}  // namespace ws::topk
