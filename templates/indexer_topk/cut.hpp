// Finds where to cut a workgroup's candidates so that the best few remain: a radix select.
#pragma once

#include "../../_device/ordering.hpp"

namespace ws::topk {

constexpr u32 kThreads = 512, kWaves = kThreads / kWaveLanes;

// A logit's order key above its inverted position. The larger entry is the better one, and no two
// are equal. A key of 0 means no entry. A *cut* is an entry too, which those from it up pass.
using Entry = u64;

constexpr Entry kNoCut = Entry(1) << 32;

WS_DEVICE Entry make_entry(float logit, u32 position, bool exists = true) {
  return Entry(order_key(logit) & (exists ? ~0u : 0)) << 32 | ~position;
}
WS_DEVICE u32 key_of(Entry entry) { return entry >> 32; }
WS_DEVICE u32 position_of(Entry entry) { return ~u32(entry); }

// What the workgroup holds in registers at once, and a thread's part of it.
constexpr u32 kTileEntries = 8192, kHeld = kTileEntries / kThreads;
using Tile = Entry[kHeld];

template <u32 kCount = kHeld, class Body>
WS_DEVICE void for_held(Body body) {
#pragma unroll
  for (u32 n = 0; n < kCount; ++n) body(n);
}

// How many are to pass. The wider the range, the sooner a cut is found.
struct Quota {
  u32 least, most;
};

// Lies in LDS. All threads call each function together.
class Cutter {
 public:
  WS_DEVICE void clear() {
    if (4 * kThreads == kBins || 4 * thread_index() < kBins)
      store(bins_ + 4 * thread_index(), u32x4(0));
  }

  // With fewer entries than the quota, gives kNoCut.
  template <u32 kCount>
  WS_DEVICE Entry find(const Entry (&entries)[kCount], Quota quota) {
    Search<kCount> search = {entries, quota};
    for_held<kCount>([&](u32 n) { search.words[n] = key_of(entries[n]); });
    // The first round is nearly always the last. Inside the loop, it would copy registers about.
    if (const Entry cut = round<true>(search); WS_LIKELY(cut)) return cut;
    while (true) {
      if (const Entry cut = round<false>(search)) return cut;
    }
  }

 private:
  static constexpr u32 kLaneBins = 32, kBins = kLaneBins * kWaveLanes;
  static constexpr u32 kBinBits = kWaveLanes == 64 ? 11 : 10;
  static constexpr u32 kReach = 8 << 23;     // As keys, eight powers of two.
  static constexpr u32 kFew = kThreads / 8;  // So many are compared with one another.

  // The words from `low` to `low + span`.
  struct Band {
    u32 low, span;

    WS_DEVICE bool has(u32 word) const { return word - low <= span; }
  };

  struct Bin {
    Band band;
    u32 above, count;  // A count of 0 is for the words below all bins.
  };

  // Most keys are those of numbers near zero. So that a first round's bins reach past them, the
  // keys within kReach of the highest have a *step* each, and all of smaller magnitude share one.
  struct Steps {
    u32 low, gap;  // The keys from `low` to `low + gap` share a step.

    static WS_DEVICE Steps under(u32 highest) {
      const u32 small = larger(highest, (1u << 31) + kReach) - kReach;
      return {~small, small - ~small};
    }

    WS_DEVICE u32 of(u32 word) const { return word - smaller(larger(word, low), low + gap) + low; }
    WS_DEVICE u32 first_word(u32 step) const { return step > low ? step + gap : step; }
  };

  // The *words* are the keys of the entries that are still in question, and 0 for the others. Once
  // those all have one key, they are their positions instead.
  template <u32 kCount>
  struct Search {
    const Entry (&entries)[kCount];
    Quota quota;
    u32 tied_key, words[kCount];

    WS_DEVICE Entry cut_at(u32 word) const {
      return tied_key ? Entry(tied_key) << 32 | word : Entry(word) << 32;
    }
    WS_DEVICE void break_tie(u32 key) {
      tied_key = key;
      for_held<kCount>([&](u32 n) { words[n] = words[n] == key ? u32(entries[n]) : 0; });
    }
  };

  // Counts the words into bins. Returns the cut, or 0 after narrowing the search to one bin.
  //
  // Additions to one bin take turns. So the bins span the words' own range, which spreads a tight
  // cluster, and the lowest word is never counted: masked logits all have it.
  template <bool kFirst, u32 kCount>
  WS_DEVICE Entry round(Search<kCount>& s) {
    const Band all = range_of(s.words);
    Band rest = all;
    if (WS_LIKELY(all.span > 0)) {
      u32 tickets[kCount];
      const Bin bin = count<kFirst>(s.words, all, s.quota.least, tickets);
      s.quota = {s.quota.least - bin.above, s.quota.most - bin.above};
      if (bin.count - 1 < s.quota.most) return s.cut_at(bin.band.low);
      if (WS_LIKELY(bin.count - 1 < kFew)) {
        for_held<kCount>([&](u32 n) {
          if (bin.band.has(s.words[n])) few_[tickets[n]] = s.entries[n];
        });
        return rank_few(bin.count, s.quota.least);
      }
      rest = bin.band;
    } else {
      sync_workgroup();  // The range has been read.
    }
    if (rest.span > 0) {
      for (u32& word : s.words) word = rest.has(word) ? word : 0;
      return 0;
    }
    if (rest.low == 0 || s.tied_key)
      return rest.low && s.quota.least == 1 ? s.cut_at(rest.low) : kNoCut;
    s.break_tie(rest.low);
    return 0;
  }

  // Of the words that are not 0.
  template <u32 kCount>
  WS_DEVICE Band range_of(const u32 (&words)[kCount]) {
    u32 highest = 0, negated = 0;  // Negated, the lowest word is the highest, and 0 stays 0.
    for (const u32 word : words) highest = larger(highest, word), negated = larger(negated, -word);
    extremes_[wave_index()] = u32x2{wave_max(highest), wave_max(negated)};
    if (thread_index() < kFew) few_[thread_index()] = 0;
    sync_workgroup();
    const u32x2 theirs = extremes_[lane_index() % kWaves];
    const u32 low = -uniform(reduce_neighbours<kWaves>(theirs.y, Max()));
    return {low, uniform(reduce_neighbours<kWaves>(theirs.x, Max())) - low};
  }

  // The bin of the word that has this rank. A word's ticket is its place in its bin.
  template <bool kFirst, u32 kCount>
  WS_DEVICE Bin count(const u32 (&words)[kCount], Band all, u32 rank, u32 (&tickets)[kCount]) {
    const Steps steps = kFirst ? Steps::under(all.low + all.span) : Steps{};
    const u32 top = steps.of(all.low + all.span);
    const u32 span = smaller(top - steps.of(all.low), kFirst ? 2 * kReach : ~0u) - 1;
    const Band band = {top - span, span};
    const u32 shift = larger(bit_width(band.span), kBinBits) - kBinBits;
    for_held<kCount>([&](u32 n) {
      const u32 step = steps.of(words[n]);
      const u32 bin = band.has(step) ? (step - band.low) >> shift : kBins + lane_index();
      tickets[n] = add_to_shared(bins_[bin], 1);
    });
    sync_workgroup();
    if (wave_index() == 0) search_bins(rank);
    sync_workgroup();
    const u32x4 found = found_;
    clear();
    const u32 count = uniform(found.z), skipped = uniform(found.x) << shift;
    const u32 low = count ? steps.first_word(band.low + skipped) : all.low;
    const u32 end = band.low + (count ? smaller(skipped + (1u << shift), span + 1) : 0);
    return {{low, steps.first_word(end) - 1 - low}, u32(uniform(found.y)), count};
  }

  // A lane adds up a run of bins, from the top. The wave then looks into the run that has the rank.
  WS_DEVICE void search_bins(u32 rank) {
    const u32 lane = lane_index();
    const u32* mine = bins_ + (kWaveLanes - 1 - lane) * kLaneBins;
    u32 sum = 0;
    for_held<kLaneBins / 4>([&](u32 n) {  // Lanes start at different banks.
      const u32x4 four = load<u32x4>(mine + (n ^ lane * 32 / kWaveLanes % 8) * 4);
      sum += four.x + four.y + four.z + four.w;
    });
    const u32 through = prefix_sum(sum);
    const u32 owner = first_lane(through >= rank || lane == kWaveLanes - 1);
    const u32 bin = (kWaveLanes - owner) * kLaneBins - 1 - lane % kLaneBins, within = bins_[bin];
    const u32 reached = read_lane(through - sum, owner) + prefix_sum(within);
    if (lane == first_lane(reached >= rank || lane == kLaneBins - 1)) {
      found_ =
          reached >= rank ? u32x4{bin, reached - within, within, 0u} : u32x4{0u, reached, 0u, 0u};
    }
  }

  // The entry of this rank in `few_`. Eight threads share out the comparisons of each.
  WS_DEVICE Entry rank_few(u32 count, u32 rank) {
    sync_workgroup();
    if (wave_index() * kWaveLanes < 8 * count) {
      const Entry mine = few_[thread_index() / 8];
      u32 passing = 0;
      for_held<kFew / 8>([&](u32 n) { passing += few_[8 * n + thread_index() % 8] >= mine; });
      if (reduce_neighbours<8>(passing, Sum()) == rank && mine) ranked_ = mine;
    }
    sync_workgroup();
    const Entry cut = ranked_;
    return Entry(uniform(key_of(cut))) << 32 | u32(uniform(cut));
  }

  alignas(16) u32 bins_[kBins + kWaveLanes];  // Each lane has one more, for words outside a band.
  u32x4 found_;                               // The bin, the count above it, and its own.
  u32x2 extremes_[kWaves];
  Entry few_[kFew], ranked_;
};

}  // namespace ws::topk
