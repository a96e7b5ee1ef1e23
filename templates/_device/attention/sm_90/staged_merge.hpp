// The split-KV merge for wide sweeps of 512 channels, whose time goes into moving the partials.
//
// So a partial holds half precision, under a scale for each half of a row: that rounds eight times
// more finely than the output does. And it is fetched by asynchronous copies through LDS, which
// keep far more in flight than loads to registers. The sums are fp32.
#pragma once

#include "merge.hpp"

namespace ws::attention {

constexpr u32 kHalfChunks = 32;  // Of a row.

// A partial's channels lie as the lanes of wgmma have them: a chunk holds the same pair of channels
// from four runs of eight, or of sixteen. The merge puts them in order, four lanes at a time.
enum class ChunkOrder { kPairsOfEight, kPairsOfSixteen };

using MergeBuffer = u32x4[1280];  // A wave's, in LDS. It holds a task of up to 136 partials.

template <class S>
struct HalfPartial {
  // A stored value times its half's scale is the row's result.
  struct alignas(16) Stats {
    RowStats row;
    float scales[2];
  };

  u32x4 chunks[S::kSweepRows][2 * kHalfChunks];
  Stats stats[S::kSweepRows];

  // A workgroup's even one is for a sweep that it continues, its odd one for a sweep that it
  // starts.
  static WS_DEVICE HalfPartial* of(const Workspace& workspace, u32 seat) {
    return static_cast<HalfPartial*>(workspace.partials) + 2 * seat;
  }
};

// A *task* is what a wave does at once: in one row, a chunk of each half for each lane of a
// *subwave*. With many partials the lanes form several subwaves, which sum the same chunks of
// different partials, one in each *round*.
template <class S, ChunkOrder kOrder>
class StagedMerger {
  using Partial = HalfPartial<S>;
  using Stats = typename Partial::Stats;
  static_assert(S::kValueDim == 2 * 8 * kHalfChunks && sizeof(Partial) <= S::kPartialBytes);

  static constexpr u32 kLanePartials = 8, kMostSubwaves = 8;
  static constexpr u32 kBufferChunks = sizeof(MergeBuffer) / sizeof(u32x4);

 public:
  WS_DEVICE StagedMerger(const Workspace& workspace, const SplitSweep& sweep, MergeBuffer& buffer)
      : partials_(Partial::of(workspace, sweep.first_seat)),
        sweep_(sweep),
        buffer_(buffer),
        subwave_bits_(bit_width(smaller((sweep.partials - 1) / kLanePartials, kMostSubwaves - 1))),
        rounds_((sweep.partials + subwaves() - 1) >> subwave_bits_),
        task_chunks_(sweep.partials + 2 * kWaveLanes * rounds_) {}

  WS_DEVICE u32 tasks() const { return sweep_.rows << subwave_bits_; }
  WS_DEVICE void prepare(u32) {}

  // Copies as many tasks as fit, and then sums them.
  WS_DEVICE void run(u32 task, u32 stride, const Outputs& outputs) const {
    while (task < tasks()) {
      u32 end = task;
#pragma unroll 1
      for (u32 used = 0; end < tasks() && used + task_chunks_ <= kBufferChunks;
           used += task_chunks_) {
        copy(end, buffer_ + used);
        end += stride;
      }
      wait_for_all_copies();
      sync_wave();
#pragma unroll 1
      for (const u32x4* staged = buffer_; task < end; task += stride, staged += task_chunks_) {
        sum(task, staged, outputs);
      }
      sync_wave();
    }
  }

 private:
  WS_DEVICE u32 subwaves() const { return 1 << subwave_bits_; }
  WS_DEVICE u32 subwave_lanes() const { return kWaveLanes >> subwave_bits_; }
  WS_DEVICE u32 subwave() const { return (lane_index() << subwave_bits_) / kWaveLanes; }
  WS_DEVICE u32 lane_in_subwave() const { return lane_index() & (subwave_lanes() - 1); }
  WS_DEVICE u32 row(u32 task) const { return task >> subwave_bits_; }
  WS_DEVICE u32 chunk(u32 task) const {
    return task * subwave_lanes() % kWaveLanes + lane_in_subwave();
  }

  // Of a staged task. It has the Stats of all partials, then their chunks in the order of the
  // lanes.
  WS_DEVICE u32 first_place() const { return sweep_.partials + lane_index(); }

  WS_DEVICE void copy(u32 task, u32x4* staged) const {
    // The first workgroup starts the sweep, so its partial is its odd one.
    const auto copy_chunk = [&](u32x4* place, const void* in_even_slot, u32 partial) {
      const u32 offset = larger(2 * partial, 1u) * u32(sizeof(Partial));
      stream_chunk_to_shared<Cache::kKeep>(place, static_cast<const u8*>(in_even_slot) + offset);
    };
#pragma unroll 1
    for (u32 n = lane_index(); n < sweep_.partials; n += kWaveLanes) {
      copy_chunk(staged + n, &partials_->stats[row(task)], n);
    }
    const u32x4* source = &partials_->chunks[row(task)][chunk(task)];
    u32x4* place = staged + first_place();
#pragma unroll 4
    for (u32 round = 0; round < rounds_; ++round, place += 2 * kWaveLanes) {
      copy_chunk(place, source, partial(round));
      copy_chunk(place + kWaveLanes, source + kHalfChunks, partial(round));
    }
  }

  // The lane's in a round. Past the last it repeats that one, and gives it no weight.
  WS_DEVICE u32 partial(u32 round) const {
    return smaller(round * subwaves() + subwave(), sweep_.partials - 1);
  }

  WS_DEVICE void sum(u32 task, const u32x4* staged, const Outputs& outputs) const {
    // A butterfly: `combine` gets a function that gives another subwave's value for this subwave's.
    const auto across_subwaves = [&](auto combine) {
#pragma unroll 1
      for (u32 distance = subwave_lanes(); distance < kWaveLanes; distance *= 2) {
        combine([&](float own) {
          return bit_cast<float>(shuffle(bit_cast<u32>(own), lane_index() ^ distance));
        });
      }
    };
    RowStats total = {-kLargestFloat, 0};
#pragma unroll 4
    for (u32 round = 0; round < rounds_; ++round) {
      total.max = larger(total.max, load<Stats>(staged + partial(round)).row.max);
    }
    across_subwaves([&](auto other) { total.max = larger(total.max, other(total.max)); });

    f32x2 pairs[2][4] = {};
#pragma unroll 2
    for (u32 round = 0; round < rounds_; ++round) {
      const Stats stats = load<Stats>(staged + partial(round));
      const bool repeats = round * subwaves() + subwave() >= sweep_.partials;
      const float weight = repeats ? 0 : stats.row.sum * fast_exp2(stats.row.max - total.max);
      total.sum += weight;
#pragma unroll
      for (u32 half = 0; half < 2; ++half) {
        const u32x4 words = load<u32x4>(staged + first_place() + (2 * round + half) * kWaveLanes);
#pragma unroll
        for (int i = 0; i < 4; ++i)
          pairs[half][i] += unpack_half(words[i]) * (weight * stats.scales[half]);
      }
    }
    across_subwaves([&](auto other) {
      total.sum += other(total.sum);
#pragma unroll
      for (int i = 0; i < 16; ++i)
        pairs[i / 8][i / 2 % 4][i % 2] += other(pairs[i / 8][i / 2 % 4][i % 2]);
    });

    const float factor = total.guard(fast_reciprocal(total.sum));
    const u32 out_row = sweep_.first_out_row + row(task);
    u32 own = chunk(task);
    if (kOrder == ChunkOrder::kPairsOfSixteen) own = own / 8 * 8 + own % 4 * 2 + own / 4 % 2;
    u32x4* out = reinterpret_cast<u32x4*>(outputs.out) + u64(out_row) * 2 * kHalfChunks + own;
#pragma unroll
    for (u32 half = 0; half < 2; ++half) {
      u32x4 words;
#pragma unroll
      for (int i = 0; i < 4; ++i) words[i] = pack_bf16(pairs[half][i] * factor);
      words = transpose_neighbours(words);
      if (subwave() == 0) store(out + half * kHalfChunks, words);
    }
    if (outputs.lse && subwave() == 0 && chunk(task) == 0) outputs.lse[out_row] = total.lse();
  }

  const Partial* const partials_;
  const SplitSweep sweep_;
  u32x4* const buffer_;
  const u32 subwave_bits_, rounds_, task_chunks_;
};

}  // namespace ws::attention
