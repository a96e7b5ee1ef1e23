// Stores partials as fp32, and merges them. Each of a sweep's workgroups takes an equal piece.
#pragma once

#include "../partials.hpp"

namespace ws::attention {

// Byte offsets in a partial: its rows' results, chunk by chunk, then their stats.
template <class S>
struct Partial {
  static constexpr u32 kChunkChannels = 4, kChunkStride = S::kSweepRows * sizeof(f32x4);
  static constexpr u32 kResultBytes = S::kValueDim / kChunkChannels * kChunkStride;

  static WS_DEVICE u32 chunk(u32 row, u32 channel) {
    return channel / kChunkChannels * kChunkStride + row * sizeof(f32x4);
  }
  static WS_DEVICE u32 stats(u32 row) { return kResultBytes + row * sizeof(RowStats); }
};

template <class Accumulators, class S>
WS_DEVICE void store_partial(const Workspace& workspace, const Segment<S>& segment, int own_row,
                             const RowResult<S>& result) {
  using P = Partial<S>;
  static_assert(P::kResultBytes + S::kSweepRows * sizeof(RowStats) == S::kPartialBytes);
  const int row = S::sweep_row(own_row);
  const Buffer partials(workspace.partials, kOutOfBounds);
  const u32 slot = row < segment.rows() ? partial_slot<S>(workspace.seat, segment.first_tile == 0)
                                        : kOutOfBounds;
  const u32 first = S::wave_in_row() * S::kWaveChannels;
  const f32x2 stats = {result.stats.max, result.stats.sum};
#pragma unroll
  for (int quad = 0; quad < result.kQuads; ++quad) {
    partials.store<Cache::kCoherent>(
        slot + P::chunk(row, first) + P::chunk(0, Accumulators::channel(quad)),
        result.quads[quad] * result.factor);
  }
  if (first % S::kValueDim == 0 && lane_quarter() == 0) {
    partials.store<Cache::kCoherent>(slot + P::stats(row), stats);
  }
}

// Merges a split sweep in *items* of two chunks of one row. A lane loads an item from four
// partials at a time. With more partials a wave's lanes form *subwaves*, which load the same items
// from different partials. A *task* is what a wave does at once: an item for each lane of a
// subwave.
template <class S>
class Merger {
  using P = Partial<S>;
  static constexpr u32 kLanePartials = 4;
  static constexpr u32 kMostSubwaves = 8;  // Then each still loads whole cache lines.
  static constexpr u32 kItemChannels = 2 * P::kChunkChannels, kItemQuads = kItemChannels / 4;
  static constexpr u32 kItems = S::kSweepRows * S::kValueDim / kItemChannels;

 public:
  WS_DEVICE Merger(const Workspace& workspace, const SplitSweep& sweep)
      : partials_(partials_of<S>(workspace, sweep)),
        sweep_(sweep),
        subwave_bits_(bit_width(smaller((sweep.partials - 1) / kLanePartials, kMostSubwaves - 1))) {
  }

  WS_DEVICE u32 tasks() const { return kItems / kWaveLanes << subwave_bits_; }

  WS_DEVICE void prepare(u32 task) { next_ = locate(task); }

  // From the prepared task on.
  WS_DEVICE void run(u32 task, u32 stride, const Outputs& outputs) {
    while (task < tasks()) {
      run_task(task, next_, outputs);
      if ((task += stride) < tasks()) [[unlikely]]
        prepare(task);
    }
  }

 private:
  // A lane's item, and its offsets in four partials.
  struct Item {
    u32 row, channel;
    u32 stats[kLanePartials], chunks[kLanePartials];
  };

  WS_DEVICE Item locate(u32 task, u32 first_partial = 0) const {
    const u32 index = task * kWaveLanes >> subwave_bits_ | (lane_index() & (subwave_lanes() - 1));
    const u32 partial = first_partial + subwave() * kLanePartials;
    Item item{index % S::kSweepRows, index / S::kSweepRows * kItemChannels};
    const u32 first = item.row < sweep_.rows ? partial_slot<S>(partial, false) : kOutOfBounds;
#pragma unroll
    for (u32 n = 0; n < kLanePartials; ++n) {
      const u32 slot = first + partial_slot<S>(n, n == 0 && partial == 0);
      item.stats[n] = slot + P::stats(item.row);
      item.chunks[n] = slot + P::chunk(item.row, item.channel);
      pin(item.stats[n]), pin(item.chunks[n]);  // Or clang sinks this past the barrier's spin.
    }
    return item;
  }

  WS_DEVICE void run_task(u32 task, const Item& item, const Outputs& outputs) const {
    const u32 row = item.row, channel = item.channel;
    Merged merged = fetch(item).merge(*this, -kLargestFloat);
    if (sweep_.partials > wave_partials()) [[unlikely]] {
      for (u32 first = wave_partials(); first < sweep_.partials; first += wave_partials()) {
        merged.rescale_and_add(fetch(locate(task, first)).merge(*this, merged.stats.max));
      }
    }
    across_subwaves([&](auto other) {
      Merged theirs{{merged.stats.max, other(merged.stats.sum)}};
#pragma unroll
      for (u32 n = 0; n < kItemQuads; ++n) theirs.quads[n] = other(merged.quads[n]);
      merged.add(theirs);
    });

    if (subwave() > 0 || row >= sweep_.rows) return;
    const float factor = merged.stats.guard(fast_reciprocal(merged.stats.sum));
    const u32 out_row = sweep_.first_out_row + row;
    const auto packed = [&](u32 quad) { return pack_output<S>(merged.quads[quad] * factor); };
#pragma unroll
    for (u32 quad = 0; quad < kItemQuads; quad += 2) {
      store(outputs.out + u64(out_row) * S::kValueDim + channel + 4 * quad,
            join(packed(quad), packed(quad + 1)));
    }
    if (outputs.lse && channel == 0) outputs.lse[out_row] = merged.stats.lse();
  }

  WS_DEVICE u32 subwave_lanes() const { return kWaveLanes >> subwave_bits_; }
  WS_DEVICE u32 subwave() const { return (lane_index() << subwave_bits_) / kWaveLanes; }
  WS_DEVICE u32 wave_partials() const { return kLanePartials << subwave_bits_; }

  // A butterfly: `combine` gets a function that gives another subwave's value for this subwave's.
  WS_DEVICE void across_subwaves(auto combine) const {
#pragma unroll 1
    for (u32 distance = subwave_lanes(); distance < kWaveLanes; distance *= 2) {
      combine([&]<class T>(T value) {
        auto words = bit_cast<Vector<u32, sizeof(T) / 4>>(value);
#pragma unroll
        for (int n = 0; n < sizeof(T) / 4; ++n) {
          words[n] = shuffle(words[n], lane_index() ^ distance);
        }
        return bit_cast<T>(words);
      });
    }
  }

  // An item summed over some partials, each weighted by its row sum under one row maximum.
  struct Merged {
    RowStats stats;
    f32x4 quads[kItemQuads];

    WS_DEVICE void add(const Merged& other, float own_factor = 1) {
      stats = {other.stats.max, stats.sum * own_factor + other.stats.sum};
#pragma unroll
      for (u32 n = 0; n < kItemQuads; ++n) quads[n] = quads[n] * own_factor + other.quads[n];
    }

    // The other's row maximum must be no lower.
    WS_DEVICE void rescale_and_add(const Merged& other) {
      add(other, fast_exp2(stats.max - other.stats.max));
    }
  };

  struct Fetched {
    f32x2 stats[kLanePartials];
    f32x4 quads[kLanePartials][kItemQuads];

    // First raises `max` to the row maximum of all subwaves. An absent partial has a row sum of
    // zero.
    WS_DEVICE Merged merge(const Merger& merger, float max) {
#pragma unroll
      for (auto& each : stats) {
        if (each.y == 0) each.x = -kLargestFloat;
        max = larger(max, each.x);
      }
      merger.across_subwaves([&](auto other) { max = larger(max, other(max)); });
      Merged merged;
#pragma unroll
      for (u32 n = 0; n < kLanePartials; ++n) {
        const float sum = stats[n].y * fast_exp2(stats[n].x - max);
        Merged term{{max, sum}};
#pragma unroll
        for (u32 each = 0; each < kItemQuads; ++each) term.quads[each] = quads[n][each] * sum;
        if (n == 0) merged = term;
        else merged.add(term);
      }
      return merged;
    }
  };

  WS_DEVICE Fetched fetch(const Item& item) const {
    Fetched fetched;
#pragma unroll
    for (u32 n = 0; n < kLanePartials; ++n) {
      fetched.stats[n] = partials_.load<f32x2, Cache::kCoherent>(item.stats[n]);
    }
    let_others_load<64>();  // So all waves get their RowStats first, and use them as chunks arrive.
#pragma unroll
    for (u32 n = 0; n < 2 * kLanePartials; ++n) {
      fetched.quads[n / 2][n % 2] =
          partials_.load<f32x4, Cache::kCoherent>(item.chunks[n / 2] + n % 2 * P::kChunkStride);
    }
    keep_order();
    return fetched;
  }

  const Buffer partials_;
  const SplitSweep sweep_;
  const u32 subwave_bits_;
  Item next_;
};

template <class S, class SweepMerger>
WS_DEVICE void merge_with(const Workspace& workspace, const Outputs& outputs, MergeStorage& storage,
                          u32 count, auto&... buffers) {
  // With two sweeps, each gets every other wave. The leaders' waves take tasks last.
  const u32 halving = count - 1, own = wave_index() & halving;
  const u32 waves = S::kWaves >> halving, turn = waves - 1 - (wave_index() >> halving);
  const bool leads = MergeStorage::leads(own);
  const SplitSweep led = leads ? storage.sweeps[own] : SplitSweep{};
  SplitBarrier barrier(workspace.counters + led.first_seat * S::kCounterStride, led.partials);
  finish_stores();
  sync_workgroup();
  if (leads) barrier.arrive();

  // The first task's offsets are worked out while the other workgroups arrive.
  const SplitSweep sweep = storage.sweeps[own].uniform();
  SweepMerger merger(workspace, sweep, buffers...);
  u32 task = turn * sweep.partials + workspace.seat - sweep.first_seat;
  u32 stride = waves * sweep.partials;
  merger.prepare(task);
  if (leads) storage.roles[own] = barrier.wait();
  sync_workgroup();

  const auto role = bit_cast<MergeRole>(uniform(bit_cast<int>(storage.roles[own])));
  if (role.mergers != sweep.partials) [[unlikely]] {
    task = role.mergers > 0 ? turn * role.mergers + role.index : merger.tasks();
    stride = waves * role.mergers;
    merger.prepare(task);
  }
  merger.run(task, stride, outputs);
  barrier.leave<512>();
}

template <class S>
WS_DEVICE void merge(const Workspace& workspace, const Outputs& outputs, MergeStorage& storage,
                     u32 count) {
  merge_with<S, Merger<S>>(workspace, outputs, storage, count);
}

}  // namespace ws::attention
