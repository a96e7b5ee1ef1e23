// Finds where to cut a workgroup's candidates so that the best few remain: a radix select.
#pragma once

namespace ws::topk {

constexpr u32 kThreads = 512, kWaves = kThreads / kWaveLanes;

// A logit's order key above its inverted position. The larger entry is the better one, and no two
// are equal. A key of 0 means no entry.
using Entry = u64;

WS_DEVICE Entry make_entry(u32 key, u32 position) { return Entry(key) << 32 | ~position; }
WS_DEVICE u32 key_of(Entry entry) { return entry >> 32; }
WS_DEVICE u32 position_of(Entry entry) { return ~u32(entry); }

// A cut is an entry too, which those above it pass. This one lets pass all from `key` up.
WS_DEVICE Entry cut_below(u32 key) { return make_entry(key - 1, 0); }

// Each thread's items. Those past the first `used`, which the wave agrees on, are empty.
template <class T, u32 kMost>
struct Held {
  T items[kMost] = {};
  u32 used = kMost;

  // Calls `body(n)` for each item in use, and perhaps for a few more.
  template <class Body>
  WS_DEVICE void each(Body body) const {
    constexpr u32 kAtOnce = smaller(kMost, 4u);
#pragma unroll
    for (u32 first = 0; first < kMost; first += kAtOnce) {
      if (first > 0 && first >= used) break;
#pragma unroll
      for (u32 n = first; n < first + kAtOnce; ++n) body(n);
    }
  }
};

// How many are to pass. The wider the range, the sooner a cut is found.
struct Quota {
  u32 least, most;
};

// The words from `low` to `low + span`, and how many lie above them and among them.
struct Band {
  u32 low, span, above, within;
};

// Lies in LDS. All threads call each function together.
class Cutter {
 public:
  // A barrier must follow.
  WS_DEVICE void clear() {
    for (u32 bin = 4 * thread_index(); bin < kBins; bin += 4 * kThreads)
      store(bins_ + bin, u32x4(0));
  }

  // With fewer entries than the quota, all pass.
  template <u32 kMost>
  WS_DEVICE Entry find(const Held<Entry, kMost>& entries, Quota quota) {
    Held<u32, kMost> words = {.used = entries.used};
#pragma unroll
    for (u32 n = 0; n < kMost; ++n) words.items[n] = key_of(entries.items[n]);
    return cut_at(narrow(words, quota), entries, quota);
  }

  // The cut for a band of keys from `narrow`.
  template <u32 kMost>
  WS_DEVICE Entry cut_at(Band keys, const Held<Entry, kMost>& entries, Quota quota) {
    if (WS_LIKELY(keys.above + keys.within <= quota.most)) return cut_below(keys.low);
    if (keys.low == 0) return cut_below(1);  // There are none.

    // Too many share one key, so their positions decide.
    Held<u32, kMost> words = {.used = entries.used};
#pragma unroll
    for (u32 n = 0; n < kMost; ++n) {
      words.items[n] = key_of(entries.items[n]) == keys.low ? u32(entries.items[n]) : 0;
    }
    const Band positions = narrow(words, {quota.least - keys.above, quota.most - keys.above});
    return Entry(keys.low) << 32 | (positions.low - 1);
  }

  // Closes in on the word of rank `quota.least`, until the band's bottom meets the quota or the
  // band is one word. Words of 0 do not count.
  //
  // Additions to one bin take turns. So the bins start from the words' own range, which spreads a
  // tight cluster, and the lowest word is never counted: masked logits all have it. They first
  // cover only the top of that range, or most would go to the exponents near zero.
  template <u32 kMost>
  WS_DEVICE Band narrow(const Held<u32, kMost>& words, Quota quota) {
    const Band range = range_of(words);
    if (range.span == 0) return range;
    const u32 reach = smaller(range.span, kFirstReach) - 1;
    Band band = {range.low + range.span - reach, reach, 0, kMany};
    do {
      const u32 shift = larger(bit_width(band.span), kBinBits) - kBinBits;
      words.each([&](u32 n) {
        const u32 offset = words.items[n] - band.low;
        if (offset <= band.span) add_to_shared(bins_[offset >> shift], 1);
      });
      sync_workgroup();
      if (wave_index() == 0) search_bins(quota.least - band.above);
      sync_workgroup();
      const u32x4 found = found_;
      const u32 skipped = uniform(found.x) << shift, above = uniform(found.y);
      const u32 within = uniform(found.z);
      if (WS_LIKELY(within > 0)) {
        band = {band.low + skipped, smaller(band.span - skipped, (1u << shift) - 1),
                band.above + above, within};
      } else if (band.low - range.low > 1) {
        band = {range.low + 1, band.low - range.low - 2, above, kMany};
      } else {
        return {range.low, 0, band.above + above, kMany};
      }
    } while (band.within == kMany || (band.span > 0 && band.above + band.within > quota.most));
    return band;
  }

 private:
  static constexpr u32 kLaneBins = 32, kBins = kLaneBins * kWaveLanes;
  static constexpr u32 kBinBits = kWaveLanes == 64 ? 11 : 10;
  static constexpr u32 kFirstReach = 16 << 23;  // As keys, 16 powers of two.
  static constexpr u32 kMany = 1 << 30;         // For a count that is not known.

  template <u32 kMost>
  WS_DEVICE Band range_of(const Held<u32, kMost>& words) {
    u32 highest = 0, negated = 0;  // Negated, the lowest word is the highest, and 0 stays 0.
    words.each([&](u32 n) {
      highest = larger(highest, words.items[n]);
      negated = larger(negated, -words.items[n]);
    });
    const u32x2 mine = {wave_max(highest), wave_max(negated)};
    sync_workgroup();  // The last range has been read.
    extremes_[wave_index()] = mine;
    sync_workgroup();
    const u32x2 theirs = extremes_[lane_index() % kWaves];
    const u32 low = -uniform(reduce_neighbours<kWaves>(theirs.y, Max()));
    return {low, uniform(reduce_neighbours<kWaves>(theirs.x, Max())) - low, 0, kMany};
  }

  // One wave finds the bin that holds the word of this rank from the top, and empties the bins.
  WS_DEVICE void search_bins(u32 rank) {
    const u32 lane = lane_index();
    u32* mine = bins_ + (kWaveLanes - 1 - lane) * kLaneBins;
    u32x4 sums = 0;
#pragma unroll
    for (u32 n = 0; n < kLaneBins / 4; ++n) {  // Lanes start at different banks.
      sums += load<u32x4>(mine + (n + lane * 32 / kWaveLanes) * 4 % kLaneBins);
    }
    const u32 sum = sums.x + sums.y + sums.z + sums.w, through = prefix_sum(sum);
    const u32 owner = first_lane(through >= rank || lane == kWaveLanes - 1);

    const u32 bin = (kWaveLanes - owner) * kLaneBins - 1 - lane % kLaneBins, within = bins_[bin];
    sync_wave();
#pragma unroll
    for (u32 n = 0; n < kLaneBins / 4; ++n) store(bins_ + 4 * (n * kWaveLanes + lane), u32x4(0));
    const u32 reached = read_lane(through - sum, owner) + prefix_sum(within);
    if (lane == first_lane(reached >= rank || lane == kLaneBins - 1)) {
      found_ =
          reached >= rank ? u32x4{bin, reached - within, within, 0u} : u32x4{0u, reached, 0u, 0u};
    }
  }

  alignas(16) u32 bins_[kBins];
  u32x4 found_;  // The bin, the count above it, and its own: 0 if the words ran out.
  u32x2 extremes_[kWaves];
};

}  // namespace ws::topk
