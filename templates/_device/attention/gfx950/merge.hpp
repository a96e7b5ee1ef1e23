// Stores partials, and merges them.
//
// A partial is fp32, or with kHalfPartials scaled float16, which halves the traffic and rounds
// eight times more finely than a bf16 output. The accumulators must then be able to `pair`.
#pragma once

#include "../../loops.hpp"
#include "../partials.hpp"

namespace ws::attention {

// Byte offsets in a partial: its rows' results, then their stats. Of a half partial, each wave's
// part of a row has stats of its own.
template <class S>
struct Partial {
  static constexpr bool kHalf = S::kHalfPartials;
  static constexpr auto kDtype = kHalf ? dtypes::Dtype::fp16 : dtypes::Dtype::fp32;
  using Stats = Vector<float, kHalf ? 4 : 2>;  // RowStats, and then the scale.
  static constexpr u32 kStatsChannels = kHalf ? S::kWaveChannels : S::kValueDim;

  static constexpr u32 result(u32 row, u32 channel) {
    return (row * S::kValueDim + channel) * dtypes::kBytesOf<kDtype>;
  }
  static constexpr u32 stats(u32 row, u32 channel) {
    return result(S::kSweepRows, 0) +
           (channel / kStatsChannels * S::kSweepRows + row) * sizeof(Stats);
  }
};

// The E8M0 scale that keeps a wave's part of the row under 2^15.
template <class S>
WS_DEVICE u32 half_scale(const RowResult<S>& result) {
  float largest = 0x1p-112f;
  if constexpr (S::kLargestValue > 0) {
    return (bit_cast<u32>(larger(largest, S::kLargestValue * result.divisor)) >> 23) - 14;
  }
#pragma unroll
  for (int n = 0; n < 4 * result.kQuads; ++n) {
    const float value = result.quads[n / 4][n % 4];
    largest = larger(largest, larger(value, -value));
  }
  return (reduce_quarters(bit_cast<u32>(largest), Max{}) >> 23) - 14;
}

template <class Accumulators, class S>
WS_DEVICE void store_partial(const Workspace& workspace, const Segment<S>& segment, int own_row,
                             const RowResult<S>& result) {
  using P = Partial<S>;
  static_assert(P::stats(0, S::kValueDim) == S::kPartialBytes);
  if (!S::kComputesPv) return;
  const int row = S::sweep_row(own_row);
  const Buffer partials(workspace.partials, kOutOfBounds);
  const u32 slot = row < segment.rows() ? partial_slot<S>(workspace.seat, segment.first_tile == 0)
                                        : kOutOfBounds;
  const u32 first = S::wave_in_row() * S::kWaveChannels;
  const auto write = [&](u32 channel, auto chunk) {
    partials.store<Cache::kCoherent>(slot + P::result(row, first) + P::result(0, channel), chunk);
  };
  typename P::Stats stats = 0;
  stats.x = result.stats.max, stats.y = result.stats.sum;
  if constexpr (P::kHalf) {
    const u32 scale = half_scale(result);
    const float inverse = e8m0_to_float(2 * kUnitScale - scale);
    const auto packed = [&](int quad) { return pack_half(result.quads[quad] * inverse); };
#pragma unroll
    for (int quad = 0; quad < result.kQuads; quad += 2) {
      write(Accumulators::pair_channel(quad), Accumulators::pair(packed(quad), packed(quad + 1)));
    }
    stats.z = result.factor * e8m0_to_float(scale);
  } else {
#pragma unroll
    for (int quad = 0; quad < result.kQuads; ++quad) {
      write(Accumulators::channel(quad), result.quads[quad] * result.factor);
    }
  }
  if (first % P::kStatsChannels == 0 && lane_quarter() == 0) {
    partials.store<Cache::kCoherent>(slot + P::stats(row, first), stats);
  }
}

// A *task* is what a wave merges at once. A quarter of the wave takes a *column* of up to 128
// channels, eight to a lane, in kRows rows of kSteps partials. The quarters have neighbouring
// columns, or else they *spread* over the partials of one. Each of a quarter's loads belongs to one
// of its lanes, which works out the address and the weight for all sixteen.
template <class S, u32 kAtOnce, bool kSpread>
class MergeTask {
  static constexpr int kSteps = kAtOnce / (kSpread ? 4 : 1);
  using P = Partial<S>;
  using Octet = dtypes::Octet<P::kDtype>;
  static constexpr u32 kColumn = [] {
    u32 channels = 128;
    while (P::kStatsChannels % channels) channels -= 8;
    return channels;
  }();
  static constexpr u32 kRowTasks = ceil_div(S::kValueDim / kColumn, kSpread ? 1 : 4);
  static constexpr int kMostLoads = 16 / Octet::kChunks;
  // So that tasks are about as many as waves, and leave out those that lead a barrier.
  static constexpr int kRows =
      smaller(S::kSweepRows / (kSpread && S::kWaves > 4 ? 16 : 8), kMostLoads / kSteps);

 public:
  static constexpr u32 kCount = S::kSweepRows / kRows * kRowTasks;
  static constexpr u32 kPartials = kAtOnce;
  static constexpr bool kRepeats = kSpread && kSteps == kMostLoads;  // So it takes any number.

  WS_DEVICE MergeTask(const SplitSweep& sweep, u32 task)
      : sweep_(sweep),
        first_row_(task / kRowTasks * kRows),
        channel_((kSpread ? task % kRowTasks : task % kRowTasks * 4 + lane_quarter()) * kColumn) {
    locate(0);
  }

  WS_DEVICE void run(const Buffer& partials, const Outputs& outputs) {
    add(partials);
    for (u32 first = kPartials; kRepeats && first < sweep_.partials; first += kPartials) {
      locate(first), add(partials);
    }

    constexpr u32 kRowBytes = S::kValueDim * sizeof(u16);
    const Buffer out(outputs.out + u64(sweep_.first_out_row) * S::kValueDim,
                     sweep_.rows * kRowBytes);
    const u32 own =
        holds_octet() ? first_row_ * kRowBytes + (channel_ + 8 * lane_row()) * 2 : kOutOfBounds;
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const auto [low, high] = sums_[row];
      if constexpr (kSpread) {
        const f32x4 pair = fold<16>(fold<32>(low, high));
        out.store<kOutCache>(own + row * kRowBytes + 4 * lane_quarter(), pack_output<S>(pair).x);
      } else {
        out.store<kOutCache>(own + row * kRowBytes,
                             join(pack_output<S>(low), pack_output<S>(high)));
      }
    }
    if (outputs.lse && channel_ == 0 && has_load() && own_partial() == 0) {
      outputs.lse[sweep_.first_out_row + own_row()] = stats_.lse();
    }
  }

 private:
  // Writing through takes longer, but leaves nothing to flush as the launch ends.
  static constexpr Cache kOutCache = S::kSweepRows > 16 ? Cache::kCoherent : Cache::kKeep;

  // Of the load that belongs to the lane.
  WS_DEVICE u32 own_row() const { return first_row_ + lane_row() / kSteps; }
  static WS_DEVICE u32 own_partial() {
    return kSpread ? lane_row() % kSteps * 4 + lane_quarter() : lane_row() % kSteps;
  }
  WS_DEVICE bool has_load() const {
    return (lane_row() < kRows * kSteps) & (own_row() < sweep_.rows) & has_column();
  }

  WS_DEVICE bool has_column() const {
    return kSpread || S::kValueDim % (4 * kColumn) == 0 || channel_ < S::kValueDim;
  }
  WS_DEVICE bool holds_octet() const { return (8 * lane_row() < kColumn) & has_column(); }

  template <int kLoad, class T>
  static WS_DEVICE T of_load(T value) {
    return dpp::move<dpp::kBroadcast + kLoad>(value);
  }

  static WS_DEVICE float over_partials(float value, auto op) {
    value = reduce_neighbours<kSteps>(value, op);
    return kSpread ? reduce_quarters(value, op) : value;
  }

  // Adds neighbouring runs of kLanes lanes: the even run gets the sums of `a`, the odd one of `b`.
  // Without `b`, it does that to the halves of `a`.
  template <int kLanes>
  static WS_DEVICE f32x4 fold(f32x4 a, f32x4 b) {
#pragma unroll
    for (int n = 0; n < kLanes / 8; ++n) {
      const auto both = bit_cast<f32x2>(
          permlane_swap<kLanes>(bit_cast<u32>(float(a[n])), bit_cast<u32>(float(b[n]))));
      a[n] = both.x + both.y;
    }
    return a;
  }
  template <int kLanes>
  static WS_DEVICE f32x4 fold(f32x4 a) {
    return fold<kLanes>(a, a.zwzw);
  }

  WS_DEVICE void locate(u32 first_partial) {
    const u32 partial = first_partial + own_partial();
    const u32 slot = has_load() ? partial_slot<S>(partial, partial == 0) : kOutOfBounds;
    stats_offset_ = slot + P::stats(own_row(), channel_);
    column_offset_ = slot + P::result(own_row(), channel_);
    pin(stats_offset_), pin(column_offset_);  // Or clang sinks this past the barrier.
  }

  // Takes the located partials into the rows' weighted means.
  WS_DEVICE void add(const Buffer& partials) {
    const auto stats = partials.load<typename P::Stats, Cache::kCoherent>(stats_offset_);
    keep_order();
    const u32 in_column = P::result(0, smaller(8 * lane_row(), kColumn - 8));
    Octet octets[kRows * kSteps];
    unrolled<kRows * kSteps * Octet::kChunks>([&](auto n) {
      constexpr int kLoad = n / Octet::kChunks, kChunk = n % Octet::kChunks;
      octets[kLoad].chunks[kChunk] = partials.load<u32x4, Cache::kCoherent>(
          of_load<kLoad>(column_offset_) + in_column + 16 * kChunk);
    });
    keep_order();

    const float own_max = stats.y == 0 ? -kLargestFloat : stats.x;  // An absent partial's is zero.
    const float max = larger(stats_.max, over_partials(own_max, Max{}));
    const float own = stats.y * fast_exp2(own_max - max);
    const float earlier = kRepeats ? stats_.sum * fast_exp2(stats_.max - max) : -0.f;
    stats_ = {max, earlier + over_partials(own, Sum{})};
    const float inverse = stats_.guard(fast_reciprocal(stats_.sum));
    float weight = own * inverse;
    if constexpr (P::kHalf) weight *= stats.z;
    unrolled<kRows * kSteps>([&](auto n) {
      const float factor = of_load<n>(weight);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        f32x4& sum = sums_[n / kSteps][half];
        if (kRepeats && n == 0) sum *= of_load<0>(earlier * inverse);
        sum = octets[n].half(half) * factor + sum;
      }
    });
  }

  SplitSweep sweep_;
  u32 first_row_, channel_;
  u32 stats_offset_, column_offset_;      // Of the lane's load.
  RowStats stats_ = {-kLargestFloat, 0};  // Of `own_row()`.
  f32x4 sums_[kRows][2] = {};
};

// Up to this many partials are merged by whichever workgroup arrives last. That takes less time
// than a signal needs to reach the others. Its tasks do not spread, which would take many more.
template <class S>
constexpr u32 kMergedAlone = smaller(larger((210 << 10) / S::kPartialBytes, 2),
                                     S::kHalfPartials&& S::kSweepRows == 16 ? 8 : 4);

template <class S>
constexpr u32 kMostMergers = 2 * S::kSweepRows;  // More would mostly queue at the counter.

// Waits for the sweep's other workgroups, and takes this wave's `turn` among the workgroup's
// `waves` at the tasks.
template <class S, class Task>
WS_DEVICE void merge_sweep(const Workspace& workspace, const Outputs& outputs,
                           const SplitSweep& sweep, MergeRole& shared_role, bool leads, u32 turn,
                           u32 waves) {
  const Buffer partials = partials_of<S>(workspace, sweep);
  u32* const counter = workspace.counters + sweep.first_seat * S::kCounterStride;
  const u32 members = sweep.partials;
  const bool alone =
      Task::kPartials / 2 < kMergedAlone<S> && smaller(members, Task::kPartials) <= kMergedAlone<S>;
  SplitBarrier barrier(counter, members, members - smaller(members, kMostMergers<S>));
  // A departure holds up the loads behind it. A long merge can hide it under its last stores.
  constexpr bool kLeavesEarly = S::kSweepRows == 16;
  const auto meet = [&]() -> MergeRole {
    if (alone) return {0, increment_or_reset(counter, members - 1) == members - 1};
    barrier.arrive();
    return barrier.wait();
  };

  // The first task is a guess, so that its offsets can be worked out before the barrier.
  u32 mergers = alone ? 1 : members;
  u32 index = turn * mergers + (alone ? 0 : workspace.seat - sweep.first_seat);
  bool met = false;
#pragma unroll 1
  do {
    Task task(sweep, index);
    if (!met) [[likely]] {
      met = true;
      finish_stores();
      sync_workgroup();
      if (leads) shared_role = meet();
      sync_workgroup();
      if (kLeavesEarly && !alone && leads) barrier.leave<256>();
      const auto role = bit_cast<MergeRole>(uniform(bit_cast<int>(shared_role)));
      if (role.mergers == 0) return;
      if (!alone && role.mergers != mergers) [[unlikely]] {
        mergers = role.mergers, index = turn * mergers + role.index;
        continue;
      }
    }
    if (index < Task::kCount) task.run(partials, outputs);
    index += waves * mergers;
  } while (index < Task::kCount);
  if (kLeavesEarly || alone) return;
  sync_workgroup();
  if (leads) barrier.leave<0>();
}

// Calls `body` with the smallest kind of task that takes this many partials at once.
template <class S, u32 kPartials = 2>
WS_DEVICE void with_task_for(u32 partials, auto body) {
  using Task = MergeTask<S, kPartials, (kPartials > larger(kMergedAlone<S>, 4u))>;
  if constexpr (!Task::kRepeats) {
    if (partials > kPartials) return with_task_for<S, 2 * kPartials>(partials, body);
  }
  body.template operator()<Task>();
}

template <class S>
WS_DEVICE void merge(const Workspace& workspace, const Outputs& outputs, MergeStorage& storage,
                     u32 count) {
  // With two sweeps, each gets half of the waves, on all SIMDs. The leaders' waves take tasks last.
  const u32 halving = count - 1, own = (wave_index() ^ wave_index() / 4) & halving;
  const u32 waves = S::kWaves >> halving, turn = waves - 1 - (wave_index() >> halving);
  sync_workgroup();  // The sweeps are noted. Their partials are still on their way.
  const SplitSweep sweep = storage.sweeps[own].uniform();
  with_task_for<S>(sweep.partials, [&]<class Task>() __attribute__((always_inline)) {
    merge_sweep<S, Task>(workspace, outputs, sweep, storage.roles[own], storage.leads(own), turn,
                         waves);
    end_wave();  // The way out past the other kinds of task would wait for their code.
  });
}

}  // namespace ws::attention
