// A workgroup's share of a row, and its one pass over that.
#pragma once

#include "../../_device/ordering.hpp"
#include "pool.hpp"

namespace ws::topk {

struct Row {
  const float* logits;
  u32 length;
};

// More than `expected` by a margin that chance does not reach, even if the best come in bursts.
WS_DEVICE u32 generously(u32 expected) { return expected + smaller(expected, 384u) + 40; }

// Exact for an `a` under 2^18, and far quicker than dividing whole numbers.
WS_DEVICE u32 quick_divide(u32 a, u32 b) {
  return uniform(float(a) * fast_reciprocal(b) * 1.000001f);
}

// All tiles of all splits take turns at the row's lines of 128 bytes, so each is a fair sample of
// it. A thread holds *quads* of four neighbouring logits. A row of one tile is in the order of
// quads, then of threads.
class Share {
 public:
  static constexpr u32 kQuads = kTileSteps / 4;

  WS_DEVICE Share(Row row, u32 split, u32 splits)
      : row_(row),
        split_(split),
        splits_(splits),
        tiles_(quick_divide(ceil_div(row.length, kTileEntries) + splits - 1, splits)) {}

  // A row that is one tile.
  WS_DEVICE explicit Share(Row row) : row_(row), split_(0), splits_(1), tiles_(1) {}

  WS_DEVICE u32 tiles() const { return tiles_; }

  // How many of one tile are to pass, for the row's k best to be among them.
  WS_DEVICE u32 sample_rank(u32 k) const { return generously(quick_divide(k, splits_ * tiles_)); }

  WS_DEVICE Tile first_tile() const { return entries_of(load_tile(0), 0); }

  // Leaves a quota of the best in the pool, and returns the cut that the rest failed. If it
  // `guesses`, it takes a first cut from the first tile alone, which may let too few pass.
  WS_DEVICE Entry gather(Pool& pool, u32 k, Quota quota, bool guesses) const {
    Entry cut = cut_below(1);
    Logits logits = load_tile(0);
    pool.empty();
    bool added = false;  // This wave's part of the present tile.
    for (u32 index = 0; index < tiles_;) {
      const Tile tile = entries_of(logits, index);
      const bool is_last = index + 1 == tiles_;
      logits = load_tile(index + 1, !is_last);
      if (guesses) cut = guess_cut(pool.cutter, tile, sample_rank(k)), guesses = false;
      sync_workgroup();
      if (!added) added = pool.add(tile, cut);
      sync_workgroup();
      const u32 count = pool.count(), room = is_last ? quota.most : kTileEntries;
      if (count <= kTileEntries) ++index, added = false;
      if (WS_LIKELY(count <= room)) continue;
      // Thinning needs the registers, so the tile to go on with is loaded again.
      cut = larger(cut, pool.thin_out({quota.least, smaller(room, quota.least + quota.least / 4)}));
      logits = load_tile(index, index < tiles_);
    }
    return cut;
  }

 private:
  struct Logits {
    u32x4 quads[kQuads];
  };

  static constexpr u32 kLine = 32, kLineThreads = kLine / 4;

  WS_DEVICE u32 position(u32 tile, u32 quad, u32 thread = thread_index()) const {
    const u32 pitch = kLine * splits_ * tiles_, first = kLine * (tile * splits_ + split_);
    return first + quad * (kThreads / kLineThreads) * pitch +
           (thread / kLineThreads * pitch + thread % kLineThreads * 4);
  }

  WS_DEVICE Logits load_tile(u32 tile, bool exists = true) const {
    const Buffer row(row_.logits, exists ? row_.length * sizeof(float) : 0);
    Logits logits;
#pragma unroll
    for (u32 n = 0; n < kQuads; ++n) logits.quads[n] = row.load_words(4 * position(tile, n));
    sync_wave();  // Or each load would sink to the branch that uses it.
    return logits;
  }

  WS_DEVICE Tile entries_of(const Logits& logits, u32 index) const {
    Tile tile = {.used = 0};
#pragma unroll
    for (u32 quad = 0; quad < kQuads; ++quad) {
      tile.used += position(index, quad, wave_index() * kWaveLanes) < row_.length ? 4 : 0;
    }
    tile.each([&](u32 n) {
      const u32 at = position(index, n / 4) + n % 4, exists = int(at - row_.length) >> 31;
      tile.items[n] =
          make_entry(order_key(bit_cast<float>(logits.quads[n / 4][n % 4])) & exists, at);
    });
    return tile;
  }

  // The best of every four stand for the tile: at least as many entries pass a cut as those do.
  static WS_DEVICE Entry guess_cut(Cutter& cutter, const Tile& tile, u32 rank) {
    constexpr u32 kLeaders = kTileSteps / 4;
    if (rank > kLeaders * kThreads * 3 / 4) return cut_below(1);
    Held<u32, kLeaders> leaders;
#pragma unroll
    for (u32 n = 0; n < kTileSteps; ++n) {
      leaders.items[n % kLeaders] = larger(leaders.items[n % kLeaders], key_of(tile.items[n]));
    }
    const Quota quota = {rank, rank + rank / 4};
    return cutter.cut_at(cutter.narrow(leaders, quota), tile, quota);
  }

  Row row_;
  u32 split_, splits_, tiles_;
};

}  // namespace ws::topk
