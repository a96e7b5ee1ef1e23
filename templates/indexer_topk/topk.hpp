// The k best of a row, exactly, in one launch.
//
// A long row is split between workgroups. Each guesses a cut that lets about twice its fair part of
// the k pass, and leaves those in scratch. The last to arrive picks the k best of all that pass the
// highest cut. If fewer than k do, some guess was wrong, and it goes over the whole row again by
// itself, without guessing. So only the time depends on the values, and nobody waits for anybody.
#pragma once

#include "output.hpp"
#include "share.hpp"

namespace ws::topk {

constexpr u32 kMostSplits = 32, kExchangeEntries = 16384;

// A row's scratch. Each split has `Quota::most` entries, of which the last may be empty.
struct Exchange {
  Entry cuts[kMostSplits];
  Entry entries[kExchangeEntries];
};

struct Shared {
  Pool pool;
  Sorter sorter;
  u32 ticket;
};

// An exchange takes as long as a few tiles do.
WS_DEVICE u32 splits_for(u32 length, u32 workgroups) {
  if (length <= 3 * kTileEntries) return 1;
  return larger(smaller(smaller(workgroups, kMostSplits), ceil_div(length, kTileEntries)), 1u);
}

// There is room for all that a guessed cut usually lets pass.
WS_DEVICE Quota quota_for(u32 k, u32 splits, const Share& share) {
  if (splits == 1) return {k, k};
  const u32 usual = share.sample_rank(k) * share.tiles();
  const u32 most = smaller(smaller(usual + usual / 2, kExchangeEntries / splits), kTileEntries);
  return {smaller(smaller(generously(k / splits), k), most), most};
}

// Tells whether this workgroup came last, and so sees what all the others left.
WS_DEVICE bool publish(Shared& shared, u32 splits, u32 room, Entry cut, Buffer exchange,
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

// Leaves in the pool the k best of the splits' entries, or fewer if a cut was too high.
WS_DEVICE void merge(Pool& pool, u32 k, u32 splits, u32 entries, Buffer exchange) {
  const auto read = [&](u32 index) {
    return exchange.load<Entry, Cache::kCoherent>(sizeof(Entry) * index);
  };
  const Entry theirs = read(smaller(lane_index(), splits - 1));
  pool.empty();
  Entry cut = 0;
  for (u32 first = 0; first < entries; first += kTileEntries) {
    Tile tile;
    tile.each(
        [&](u32 n) { tile.items[n] = read(kMostSplits + first + n * kThreads + thread_index()); });
    tile.used = ceil_div(entries - first, kThreads);
    const u32 key = wave_max(key_of(theirs));
    cut = larger(cut, Entry(key) << 32 | wave_max(key_of(theirs) == key ? u32(theirs) : 0));
    pool.offer(tile, first + kTileEntries >= entries, {k, k}, cut);
  }
}

// `workgroups` are those that this row has, along y.
template <u32 kK>
WS_DEVICE void select_row(Row row, Output output, u32 workgroups, Exchange* scratch, u32* counter) {
  u32 split = workgroup_y(), splits = splits_for(row.length, workgroups);
  if (split >= splits) return;
  if (row.length <= kK) return output.write_all<kK>(row.length);
  Shared& shared = shared_memory<Shared>();
  shared.pool.cutter.clear(), shared.sorter.clear();
  for (bool guesses = row.length > kTileEntries;; guesses = false, split = 0, splits = 1) {
    const Share share(row, split, splits);
    const Quota quota = quota_for(kK, splits, share);
    shared.pool.empty();
    const Entry cut = share.gather(shared.pool, kK, quota, guesses);
    if (splits > 1) {
      const Buffer exchange(scratch, sizeof(Entry) * (kMostSplits + splits * quota.most));
      if (!publish(shared, splits, quota.most, cut, exchange, counter)) return;
      merge(shared.pool, kK, splits, splits * quota.most, exchange);
      if (thread_index() == 0) add_to_counter(counter, -splits);
    }
    if (WS_LIKELY(shared.pool.count() == kK)) break;
    sync_workgroup();
  }
  shared.sorter.write<kK>(shared.pool, row.length, output);
}

}  // namespace ws::topk
