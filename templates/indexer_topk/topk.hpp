// The k best of a row, exactly, in one launch.
//
// A long row is split between workgroups. Each guesses a cut that lets about twice its fair part of
// the k pass, and leaves those in scratch. The last to arrive picks the k best of them all. If one
// of those fails some split's cut, that guess was wrong, and it goes over the whole row again by
// itself. So only the time depends on the values, and nobody waits for anybody.
#pragma once

#include "output.hpp"
#include "share.hpp"
#include "sorter.hpp"

namespace ws::topk {

constexpr u32 kMostSplits = 32;

// A row's scratch. Each split has `Quota::most` entries, of which the last may be empty.
struct Exchange {
  Entry cuts[kMostSplits];
  u32 keys[kTileEntries], places[kTileEntries];  // The halves of entries. Keys are needed first.
};

template <u32 kK>
struct Shared {
  Cutter cutter;
  Sorter<kK> sorter;
  Pool pool;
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
  const u32 most = smaller(2 * usual, quick_divide(kTileEntries, splits)) & ~3u;
  return {smaller(smaller(generously(quick_divide(k, splits)), k), most), most};
}

// Tells whether this workgroup came last, and so sees what all the others left.
template <u32 kK>
WS_DEVICE bool publish(Shared<kK>& shared, Row row, u32 splits, u32 room, Entry cut,
                       Exchange* scratch, u32* counter) {
  const Buffer keys(scratch->keys + workgroup_y() * room, 4 * room);
  const Buffer places(scratch->places + workgroup_y() * room, 4 * room);
  const u32 count = shared.pool.count();
  for (u32 first = 0; first < room; first += 2 * kThreads) {
    Entry entries[2];
    shared.pool.read(row, first, count, entries);
    for_held<2>([&](u32 n) {
      const u32 offset = 4 * (first + n * kThreads + thread_index());
      keys.store<Cache::kCoherent>(offset, key_of(entries[n]));
      places.store<Cache::kCoherent>(offset, u32(entries[n]));
    });
  }
  Buffer(scratch->cuts + workgroup_y(), sizeof(Entry))
      .store<Cache::kCoherent>(sizeof(Entry) * thread_index(), cut);
  finish_stores();
  sync_workgroup();
  if (thread_index() == 0) shared.ticket = release_and_add(counter, 1);
  sync_workgroup();
  return uniform(shared.ticket) == splits - 1;
}

// Reads the splits' entries, and returns the cut of one split: the lanes have them all.
WS_DEVICE Entry collect(u32 splits, u32 room, const Exchange* scratch, Tile& tile) {
  const auto read = [&](const u32* halves, u32x4(&quads)[kQuads]) {
    for_held<kQuads>([&](u32 n) {
      const u32 offset = 16 * (n * kThreads + thread_index());
      quads[n] = Buffer(halves, 4 * splits * room).load<u32x4, Cache::kCoherent>(offset);
    });
  };
  u32x4 keys[kQuads], places[kQuads];
  read(scratch->keys, keys);
  sync_workgroup();  // No wave's places queue before another's keys.
  read(scratch->places, places);
  for_held([&](u32 n) { tile[n] = Entry(keys[n / 4][n % 4]) << 32 | places[n / 4][n % 4]; });
  const Buffer cuts(scratch->cuts, sizeof(Entry) * splits);
  return cuts.load<Entry, Cache::kCoherent>(sizeof(Entry) * lane_index());
}

// Lists the k best of a long row, unless this workgroup's part ends sooner.
template <u32 kK>
WS_DEVICE bool select_long(Shared<kK>& shared, Row row, u32 splits, Exchange* scratch,
                           u32* counter) {
  const Share share(row, workgroup_y(), splits);
  const Quota quota = splits == 1 ? Quota{kK, kTileEntries} : quota_for(kK, splits, share);
  Entry guess = share.gather_by_guess(shared.pool, shared.cutter, quota, kK);
  Tile finalists;
  if (WS_LIKELY(splits > 1)) {
    if (!publish(shared, row, splits, quota.most, guess, scratch, counter)) return false;
    guess = collect(splits, quota.most, scratch, finalists);
    Buffer(counter, 4).store<Cache::kCoherent>(4 * thread_index(), 0u);  // For the next launch.
    sync_wave();  // Or the loads would sink to their uses.
  } else {
    shared.pool.read(row, 0, shared.pool.count(), finalists);
  }
  const Entry cut = shared.cutter.find(finalists, {kK, kK});
  if (WS_LIKELY(!ws::ballot(cut < guess))) {
    shared.sorter.compact(finalists, cut);
  } else {  // At least k of the row pass this cut, so it is safe to start from.
    shared.pool.empty();
    sync_workgroup();
    Share(row, 0, 1).gather(shared.pool, shared.cutter, {kK, kK}, cut, 0);
    shared.pool.read(row, 0, kK, finalists);
    shared.sorter.compact(finalists, kNoCut);
  }
  shared.sorter.sort(row.length);
  return true;
}

// `workgroups` are those that this row has, along y.
template <u32 kK>
WS_DEVICE void select_row(Row row, Output output, u32 workgroups, Exchange* scratch, u32* counter) {
  const u32 splits = splits_for(row.length, workgroups);
  if (workgroup_y() >= splits) return;
  if (WS_UNLIKELY(row.length <= kK)) return output.write<kK>(row.length, [](u32 n) { return n; });
  Shared<kK>& shared = shared_memory<Shared<kK>>();
  int prefetched = output.prefetch(row.length);
  if (row.length <= kTileEntries) {
    Tile tile;
    read_whole(row, tile);
    shared.sorter.compact(tile, shared.cutter.find(tile, {kK, kK}));
  } else if (!select_long(shared, row, splits, scratch, counter)) {
    return;
  }
  pin(prefetched);
  output.write<kK>(kK, [&](u32 n) { return shared.sorter[n]; });
}

// Call this first, while the row's length is on its way.
template <u32 kK>
WS_DEVICE void prepare() {
  Shared<kK>& shared = shared_memory<Shared<kK>>();
  shared.cutter.clear(), shared.sorter.clear(), shared.pool.empty();
}

}  // namespace ws::topk
