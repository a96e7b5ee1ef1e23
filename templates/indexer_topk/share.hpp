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

// Splits take turns at runs of a wave's width, and a split's tiles at its steps. So every split,
// and every tile, is a fair sample of the row.
class Share {
 public:
  WS_DEVICE Share(Row row, u32 split, u32 splits)
      : row_(row),
        first_((wave_index() * splits + split) * kWaveLanes + lane_index()),
        stride_(splits * kThreads),
        tiles_(ceil_div(row.length, stride_ * kTileSteps)),
        steps_(ceil_div(row.length, stride_ * tiles_)) {}

  // How many of one tile are to pass, for the row's k best to be among them.
  WS_DEVICE u32 sample_rank(u32 k) const {
    return generously(float(k * steps_ * kThreads) * fast_reciprocal(row_.length));
  }

  WS_DEVICE u32 tiles() const { return tiles_; }

  // Fills the pool, and returns the cut that the rest failed. If it `guesses`, it takes a first cut
  // from the first tile alone, which may let fewer pass than the quota.
  WS_DEVICE Entry gather(Pool& pool, u32 k, Quota quota, bool guesses) const {
    Entry cut = cut_below(1);
    Logits logits = load_tile(0);
    for (u32 index = 0; index < tiles_; ++index) {
      const Tile tile = entries_of(logits, index);
      if (index + 1 < tiles_) logits = load_tile(index + 1);
      if (index == 0 && guesses) cut = guess_cut(pool.cutter, tile, sample_rank(k));
      pool.offer(tile, index + 1 == tiles_, quota, cut);
    }
    return cut;
  }

 private:
  using Logits = Held<float, kTileSteps>;

  WS_DEVICE u32 position(u32 tile, u32 step) const {
    return first_ + (step * tiles_ + tile) * stride_;
  }

  WS_DEVICE Logits load_tile(u32 tile) const {
    const Buffer row(row_.logits, row_.length * sizeof(float));
    Logits logits;
    logits.each([&](u32 n) { logits.items[n] = row.load<float>(4 * position(tile, n)); });
    return logits;
  }

  WS_DEVICE Tile entries_of(const Logits& logits, u32 index) const {
    Tile tile = {.used = steps_};
    tile.each([&](u32 n) {
      const u32 at = position(index, n), exists = at < row_.length ? ~0u : 0;
      tile.items[n] = make_entry(order_key(logits.items[n]) & exists, at);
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
    return cut_below(cutter.narrow(leaders, {rank, rank + rank / 4}).low);
  }

  Row row_;
  u32 first_, stride_;  // This thread's first position, and from one step to the next.
  u32 tiles_, steps_;   // The steps are those of a tile.
};

}  // namespace ws::topk
