// The sort for up to kTokens tokens. It is so cheap that every workgroup does it for itself.
//
// Each expert has a bitset in LDS, with a bit for each token that chose it. Its run is those tokens
// in order, so a token that names it twice has one row.
#pragma once

#include "choice.hpp"
#include "problem.hpp"
#include "sorter.hpp"

namespace ws::moe {

struct WholeWorkgroup {
  static WS_DEVICE u32 thread() { return thread_index(); }
  static WS_DEVICE u32 wave() { return wave_index(); }
  static WS_DEVICE void sync() { sync_workgroup(); }
};

// It is the work of kThreads `Sorters`.
template <Problem kProblem, u32 kTokens, u32 kThreads, class Sorters = WholeWorkgroup>
class BitsetSort {
  static constexpr u32 kWords = ceil_div(kTokens, 32);
  static constexpr u32 kLaneExperts = ceil_div(kProblem.experts, kWaveLanes);
  static_assert(kTokens * kProblem.top_k < 1 << 16);

 public:
  using Set = u32[kWords | 1];  // An odd size spreads the experts over the banks.

  struct alignas(16) Shared {
    Set sets[kLaneExperts * kWaveLanes];
    u16 ranks[kMostExperts];  // Of ids, among those that the mask keeps.
    bool bad_mask;
  };

  // Where the runs start, in rows and in M tiles. A wave works this out by a prefix sum, and each
  // lane holds it for kLaneExperts neighbouring experts.
  class Runs {
   public:
    WS_DEVICE explicit Runs(u32 most_rows) {
      starts_[0] = 0;
#pragma unroll
      for (u32 i = 0; i < kLaneExperts; ++i) {
        const u32 rows = count(set_at(lane_index(), i));
        starts_[i + 1] = starts_[i] + (rows | ceil_div(rows, most_rows) << 16);
      }
      const u32 earlier = prefix_sum(starts_[kLaneExperts]) - starts_[kLaneExperts];
#pragma unroll
      for (u32& start : starts_) start += earlier;
    }

    WS_DEVICE u32 m_tiles() const { return read_lane(starts_[kLaneExperts] >> 16, kWaveLanes - 1); }

    // For this lane's expert i.
    WS_DEVICE ListEntry own(u32 i) const {
      return entry(lane_index() * kLaneExperts + i, starts_[i], starts_[i + 1]);
    }

    // The run that contains an M tile. All lanes must ask for the same one.
    WS_DEVICE ListEntry find(u32 m_tile) const {
      u32 expert = lane_index() * kLaneExperts, start = starts_[0], end = starts_[1];
#pragma unroll
      for (u32 i = 1; i < kLaneExperts; ++i) {
        if (starts_[i] >> 16 <= m_tile) ++expert, start = starts_[i], end = starts_[i + 1];
      }
      const int lane = count_lanes(starts_[kLaneExperts] >> 16 <= m_tile);
      return entry(read_lane(expert, lane), read_lane(start, lane), read_lane(end, lane));
    }

   private:
    static WS_DEVICE ListEntry entry(u32 expert, u32 start, u32 end) {
      return {expert, start & 0xFFFF, (end - start) & 0xFFFF, start >> 16};
    }

    u32 starts_[kLaneExperts + 1];  // Rows in the low half, M tiles in the high.
  };

  // The sorters construct it together. `meanwhile` runs while the ids are on their way.
  template <class Meanwhile>
  WS_DEVICE BitsetSort(const Choices& choices, Meanwhile meanwhile) : choices_(choices) {
    constexpr u32 kPasses = ceil_div(kTokens * kProblem.top_k, kThreads);
    const Buffer all(choices.ids, choices.count() * sizeof(int));
    u32 ids[kPasses];
#pragma unroll
    for (u32 i = 0; i < kPasses; ++i)
      ids[i] = all.load<u32>((i * kThreads + Sorters::thread()) * 4);
    keep_order();
    meanwhile();
    load_argument(choices.local_tokens);
    constexpr u32 kChunks = sizeof(shared().sets) / sizeof(u32x4);
#pragma unroll
    for (u32 first = 0; first < kChunks; first += kThreads) {
      const u32 chunk = first + Sorters::thread();
      if (chunk < kChunks) store(*shared().sets + 4 * chunk, u32x4{});
    }
    if (WS_UNLIKELY(choices.mask != nullptr) && Sorters::wave() == 0) rank_ids();
    choices.amend<kPasses>(ids, Sorters::thread(), kThreads);
    Sorters::sync();
#pragma unroll
    for (u32 i = 0; i < kPasses; ++i) {
      const u32 choice = i * kThreads + Sorters::thread(), token = choice / kProblem.top_k;
      const u32 expert = expert_of(ids[i]);
      if (choice < choices.count() && expert < kProblem.experts) {
        set_in_shared(set_of(expert)[token / 32], 1u << token % 32);
      }
    }
    Sorters::sync();
  }

  // For other threads, which must wait for the sorters before they use it.
  WS_DEVICE explicit BitsetSort(const Choices& choices) : choices_(choices) {}

  static WS_DEVICE Set& set_of(u32 expert) {
    return set_at(expert / kLaneExperts, expert % kLaneExperts);
  }

  // One whole wave calls this.
  WS_DEVICE void write_list(u32 most_rows, TileList* list) const {
    const Runs runs(most_rows);
#pragma unroll
    for (u32 i = 0; i < kLaneExperts; ++i) {
      const ListEntry entry = runs.own(i);
      for (u32 m_tile = 0; m_tile * most_rows < entry.rows; ++m_tile) {
        list->entries()[entry.first_m_tile + m_tile] = entry;
      }
    }
    const TileList header{runs.m_tiles(), choices_.mask && shared().bad_mask};
    if (lane_index() == 0) *list = header;
  }

  // The whole wave calls this, each lane with the choice at its `index`.
  WS_DEVICE void write_route(const Runs& runs, const Choice<kProblem>& choice, u32 index,
                             Route* routes) const {
    const u32 expert = expert_of(choice.id), lane = expert / kLaneExperts;
    u32 first_row = 0;
#pragma unroll
    for (u32 i = 0; i < kLaneExperts; ++i) {
      const u32 held = shuffle(runs.own(i).first_row, lane);
      if (expert % kLaneExperts == i) first_row = held;
    }
    const Route route = choice.route();
    int row = -1;
    if (index < choices_.count() && expert < kProblem.experts && route.token_plus_one > 0) {
      row = first_row + count(set_of(expert), route.token_plus_one - 1);
      routes[u32(row)] = route;
    }
    map_choice<kProblem>(routes, choices_.count(), index, row, route);
  }

 private:
  static WS_DEVICE Shared& shared() { return shared_memory<Shared>(); }

  // Of a lane's expert i. Lanes read long sets a word at a time, so their stride must be odd.
  static WS_DEVICE Set& set_at(u32 lane, u32 i) {
    constexpr bool kByLane = kLaneExperts % 2 || kWords == 1;
    return shared().sets[kByLane ? lane * kLaneExperts + i : i * kWaveLanes + lane];
  }

  // How many of the first `tokens` are in a set.
  static WS_DEVICE u32 count(const Set& set, u32 tokens = 32 * kWords) {
    u32 total = 0;
#pragma unroll
    for (u32 word = 0; word < kWords; ++word) {
      const int bits = smaller(larger(int(tokens - 32 * word), 0), 32);
      total += count_bits(u32(u64(set[word]) << (32 - bits)));
    }
    return total;
  }

  // At least kProblem.experts, if the id is to be dropped.
  WS_DEVICE u32 expert_of(u32 id) const {
    if (WS_LIKELY(choices_.mask == nullptr)) return id;
    return id < choices_.experts ? shared().ranks[id] : kMostExperts;
  }

  // Numbers the experts that the mask keeps, which is how their weights are stored.
  WS_DEVICE void rank_ids() const {
    constexpr u32 kAtOnce = 8;
    const Buffer mask(choices_.mask, choices_.experts * sizeof(int));
    u32 kept = 0, bad_flags = 0;
    for (u32 first = 0; first < choices_.experts; first += kAtOnce * kWaveLanes) {
      u32 flags[kAtOnce];
#pragma unroll
      for (u32 i = 0; i < kAtOnce; ++i) {
        flags[i] = mask.load<u32>((first + i * kWaveLanes + lane_index()) * sizeof(int));
      }
#pragma unroll
      for (u32 i = 0; i < kAtOnce; ++i) {
        const u64 ones = ballot(flags[i] != 0);
        shared().ranks[first + i * kWaveLanes + lane_index()] =
            flags[i] ? kept + count_earlier_lanes(ones) : kMostExperts;
        kept += count_bits(ones), bad_flags += count_lanes(flags[i] > 1);
      }
    }
    shared().bad_mask = bad_flags > 0 || kept > kProblem.experts;
  }

  const Choices& choices_;
};

}  // namespace ws::moe
