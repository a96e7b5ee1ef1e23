// A workgroup's share of a row, and its one pass over that.
#pragma once

#include "pool.hpp"

namespace ws::topk {

// More than `expected` by a margin that chance does not reach, even if the best come in bursts.
WS_DEVICE u32 generously(u32 expected) { return expected + smaller(expected, 256u) + 40; }

// Exact for an `a` under 2^18, and far quicker than dividing whole numbers.
WS_DEVICE u32 quick_divide(u32 a, u32 b) {
  return uniform(float(a) * fast_reciprocal(b) * 1.000001f);
}

// A thread's part of a tile, in *quads* of four neighbours.
constexpr u32 kQuads = kHeld / 4;

struct Logits {
  u32x4 quads[kQuads];

  WS_DEVICE float operator[](u32 n) const { return bit_cast<float>(quads[n / 4][n % 4]); }
};

// All of a row that is one tile, in the order of the threads.
WS_DEVICE void read_whole(Row row, Tile& tile) {
  const u32 first = kHeld * thread_index();
  Logits logits;
  for_held<kQuads>([&](u32 n) { logits.quads[n] = row.buffer().load_words(4 * (first + 4 * n)); });
  for_held([&](u32 n) { tile[n] = make_entry(logits[n], first + n, first + n < row.length); });
}

// All tiles of all splits take turns at the row's lines of 128 bytes, so each is a fair sample of
// it.
class Share {
 public:
  WS_DEVICE Share(Row row, u32 split, u32 splits)
      : row_(row),
        split_(split),
        splits_(splits),
        tiles_(quick_divide(ceil_div(row.length, kTileEntries) + splits - 1, splits)) {}

  WS_DEVICE u32 tiles() const { return tiles_; }

  // How many of one tile are to pass, for the row's k best to be among them.
  WS_DEVICE u32 sample_rank(u32 k) const { return generously(quick_divide(k, splits_ * tiles_)); }

  // Leaves the share's best in an empty pool, within a quota, and returns the cut that the rest
  // failed. It starts from a guess.
  WS_DEVICE Entry gather_by_guess(Pool& pool, Cutter& cutter, Quota quota, u32 k) const {
    Entry leaders[4];
    const Logits first = load_tile(0);
    find_leaders(first, leaders);
    keep_order();  // Sooner, this wave's second tile would delay other waves' first.
    const Logits second = load_tile(1);
    const u32 rank = sample_rank(k);
    const Entry cut = cutter.find(leaders, {rank, rank + rank / 4});
    u32 done = add_two(pool, first, second, 0, cut) ? 2 : 0;
    if (WS_UNLIKELY(tiles_ > 2)) done = add_from(pool, done, cut);
    sync_workgroup();
    return WS_LIKELY(pool.count() <= quota.most) ? cut : gather(pool, cutter, quota, cut, done);
  }

  // The same from a given cut, and for each wave from its own tile. When the pool is full, they
  // stop for it to be thinned out.
  WS_DEVICE Entry gather(Pool& pool, Cutter& cutter, Quota quota, Entry cut, u32 tile) const {
    const u32 most = smaller(quota.most, quota.least + quota.least / 4);
    while (true) {
      if (pool.count() > quota.most) cut = pool.thin_out(cutter, row_, cut, {quota.least, most});
      sync_workgroup();
      tile = add_from(pool, tile, cut);
      sync_workgroup();
      if (pool.count() <= quota.most) return cut;
    }
  }

 private:
  static constexpr u32 kLine = 32, kLineThreads = kLine / 4;

  // The best of every four logits stand for a tile: at least as many pass a cut as of those.
  WS_DEVICE void find_leaders(const Logits& logits, Entry (&leaders)[4]) const {
    for_held<4>([&](u32 column) {
      float best = larger(logits[column], -kInfinity);
      u32 at = position(0, 0);
      for_held<kQuads - 1>([&](u32 earlier) {
        const u32 first = 4 * (earlier + 1), other = position(0, first);
        const bool wins = (logits[first + column] > best) & (other < row_.length);
        best = wins ? logits[first + column] : best, at = wins ? other : at;
      });
      leaders[column] = make_entry(best, at + column);
    });
  }

  // Of this thread's logit n.
  WS_DEVICE u32 position(u32 tile, u32 n) const {
    const u32 pitch = kLine * splits_ * tiles_, first = kLine * (tile * splits_ + split_);
    return first + n / 4 * (kThreads / kLineThreads * pitch) + n % 4 +
           (thread_index() / kLineThreads * pitch + thread_index() % kLineThreads * 4);
  }

  WS_DEVICE Logits load_tile(u32 tile) const {
    const Buffer row = Row{row_.logits, tile < tiles_ ? row_.length : 0}.buffer();
    Logits logits;
    for_held<kQuads>([&](u32 n) { logits.quads[n] = row.load_words(4 * position(tile, 4 * n)); });
    sync_wave();  // Or each load would sink to its use.
    return logits;
  }

  // A wave adds its part of the tiles from `tile` on, and returns the first that did not fit.
  WS_DEVICE u32 add_from(Pool& pool, u32 tile, Entry cut) const {
#pragma unroll 1
    while (tile < tiles_ && add_two(pool, load_tile(tile), load_tile(tile + 1), tile, cut))
      tile += 2;
    return tile;
  }

  WS_DEVICE bool add_two(Pool& pool, const Logits& first, const Logits& second, u32 tile,
                         Entry cut) const {
    u32 mask = passing(first, tile, cut);
    if (WS_LIKELY(tile + 1 < tiles_)) mask |= passing(second, tile + 1, cut) << kHeld;
    return pool.add(mask, [&](u32 n) { return position(tile + n / kHeld, n % kHeld); });
  }

  // Bit n is set if logit n passes the cut. It also lets through the rest of the quads in which the
  // row and the cut's ties end.
  WS_DEVICE u32 passing(const Logits& logits, u32 tile, Entry cut) const {
    const float tied = larger(ordered_value(key_of(cut)), -kInfinity);
    const float above = ordered_value(key_of(cut) + 1);
    u32 mask = 0;
    for_held<kQuads>([&](u32 quad) {
      const u32 first = position(tile, 4 * quad);
      const float least = first >= row_.length ? kNaN : first > position_of(cut) ? above : tied;
      u32 bits = least == -kInfinity ? 15 : 0;  // Then NaNs pass too.
      for_held<4>([&](u32 n) { bits |= u32(logits[4 * quad + n] >= least) << n; });
      mask |= bits << 4 * quad;
    });
    return mask;
  }

  Row row_;
  u32 split_, splits_, tiles_;
};

}  // namespace ws::topk
