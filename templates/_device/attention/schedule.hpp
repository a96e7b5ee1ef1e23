// Divides a ragged batch evenly among the workgroups, on the device.
//
// The tiles of all sweeps are laid end to end, and each workgroup takes an equal *share* of that
// line, the one of its *rank*; every workgroup works this out for itself. The part of one sweep
// that lies in one share is a segment.
//
// Beyond what batch.hpp needs, the shape S gives kLeastTiles (the smallest share) and what
// ScheduleDefaults has. A workgroup needs at least four waves.
#pragma once

#include "../grid.hpp"
#include "batch.hpp"

namespace ws::attention {

struct ScheduleDefaults {
  // The line has a gap of this many tiles after each sweep. It stands for the epilogue and the
  // prologue that a share pays for if it goes on to the next sweep.
  static constexpr int kSweepCost = 0;

  // Whether to try for shares that never go on to another sweep.
  static constexpr bool kAlignsShares = false;

  static constexpr bool kHalfPartials = false;  // See gfx950/merge.hpp.
  static constexpr float kLargestValue = 0;  // Of the cache's format, if that bounds them closely.
};

// A *gang* is several workgroups of one rank, whose members take each request's sweeps in turn.
// Each lays out only its own sweeps. Where requests have equally many rows, the members read the
// same KV tiles at the same time, and all but one find them in L2.
struct Place {
  u32 rank, ranks;
  u32 member = 0, gang_size = 1;

  // Numbers all workgroups, so that those which split a sweep are consecutive.
  WS_DEVICE u32 seat() const { return member * ranks + rank; }
};

// Neighbours share an XCD. So they find each other's partials in their own L2, and a gang's members
// each other's KV tiles. Workgroups that are left over get a rank past the last, and no work.
WS_DEVICE Place find_place(u32 workgroups, u32 gang_size = 1) {
  const u32 index = xcd_swizzled_in_runs<8>(workgroups);
  return {index / gang_size, workgroups / gang_size, index % gang_size, gang_size};
}

// A sweep that is split between workgroups of consecutive ranks, each of which stores a partial.
struct alignas(16) SplitSweep {
  u32 first_seat, partials;
  u32 first_out_row, rows;

  WS_DEVICE SplitSweep uniform() const {
    const auto one = [](u32 value) -> u32 { return ws::uniform(value); };
    return {one(first_seat), one(partials), one(first_out_row), one(rows)};
  }
};

// In LDS, for a batch with more requests than a wave has lanes: the tiles in each run of requests,
// and for aligning, those of the longest request that each of four waves has seen.
template <class S>
using ScheduleStorage = int[kWaveLanes + 4 * S::kAlignsShares];

template <class S>
class Schedule {
 public:
  // No KV load can start before this returns, so the usual batch, with a lane for each request,
  // takes one trip to memory and a prefix sum. `meanwhile` runs during that trip.
  WS_DEVICE Schedule(const Batch& batch, const Place& place, ScheduleStorage<S>& run_tiles,
                     auto meanwhile)
      : batch_(batch), place_(place) {
    // Of a larger batch, this brings the first few hundred requests to the cache.
    const bool ahead = kAligns && batch.requests > kWaveLanes;
    const Bounds<S> bounds = bounds_of(ahead ? thread_index() : lane_index());
    // 2^31 / ranks, worked out while the loads are in flight. It is rounded up, so that the
    // shares never fall short of the total.
    u32 reciprocal = ceil_div(1u << 31, place.ranks);
    load_argument(reciprocal);
    meanwhile();
    keep_order();
    const auto share_of = [&](int total) {
      const u32 last = larger(total, 1) - 1;
      return larger(u32(u64(2 * last) * reciprocal >> 32) + 1, least_share(total));
    };
    const auto take_share = [&](int total) {
      total -= S::kSweepCost;  // Nothing follows the last sweep.
      share_ = share_of(total);
      position_ = place.rank * share_;
      end_ = smaller(position_ + int(share_), total);
    };
    Scan scan;
    // An unsplit batch counts as a large one, by its sign bit.
    if (u32(batch.requests | batch.signed_q_len >> 31) <= kWaveLanes) [[likely]] {
      if constexpr (kAligns) {
        scan = align(Request<S>(batch, pinned(bounds)), share_of);
      } else {
        scan = Scan(*this, Request<S>(batch, bounds), 0);
        take_share(scan.end());
      }
    } else {
      if constexpr (kAligns) pinned(bounds);
      scan = find_scan(run_tiles, take_share);
    }

    const int lane = count_lanes(scan.ends <= position_) % kWaveLanes;
    index_ += lane;
    const Request<S> request = scan.request.in_lane(lane);
    const u32 offset = position_ - read_lane(scan.starts, lane);
    u32 sweep = 0;
    const u32 stretch = read_lane(scan.stretch, lane);
    if (offset >= stretch) [[unlikely]]
      sweep = offset / stretch;
    enter(request, first_row() + sweep * row_stride(), offset - sweep * stretch, 0);
    if (alignment_ > 0) end_ = smaller(end_, position_ + segment_.tiles);
    if (S::kSweepCost > 0 && !done() && segment_.tiles <= 0) [[unlikely]]
      advance();  // It starts in a gap.
    pin(share_);  // Into a vector register, since the main loop is short of scalar ones.
  }

  WS_DEVICE bool done() const { return position_ >= end_; }
  WS_DEVICE const Segment<S>& segment() const { return segment_; }

  WS_DEVICE SplitSweep split_sweep() const {
    const u32 start = position_ - segment_.first_tile, last = start + segment_.request.tiles() - 1;
    const u32 first_rank = start / share_;
    return {place_.seat() - (position_ / share_ - first_rank), last / share_ - first_rank + 1,
            u32(segment_.first_out_row()), u32(segment_.rows())};
  }

  // Moves to the next segment, if there is one.
  WS_DEVICE bool advance() {
    position_ += segment_.tiles + S::kSweepCost;
    if (done()) return false;
    Request<S> request = segment_.request;
    int row = segment_.first_row + row_stride();
    for (; row >= request.rows(); row %= row_stride()) {
      request = Request<S>(batch_, Bounds<S>(batch_, ++index_));
    }
    enter(
        request, row, 0,
        segment_.earlier_tiles + (S::kSweepCost > 0 ? larger(segment_.tiles, 0) : segment_.tiles));
    return true;
  }

 private:
  static constexpr bool kAligns = S::kAlignsShares;
  static constexpr u32 kMostAligned = 1 << 20;  // Tiles.

  // A request in each lane, from `index_` on, and its stretch of the line of tiles.
  struct Scan {
    Request<S> request;
    int stretch;  // Of each of its sweeps.
    int starts, ends;

    Scan() = default;

    WS_DEVICE Scan(const Schedule& schedule, const Request<S>& request, int start)
        : Scan(schedule, request, start, schedule.stretch_of(request)) {}

    WS_DEVICE Scan(const Schedule& schedule, const Request<S>& request, int start, int stretch)
        : request(request), stretch(stretch) {
      const int work = stretch * schedule.sweeps_of(request, schedule.index_ + lane_index());
      ends = start + prefix_sum(work), starts = ends - work;
    }

    WS_DEVICE int end() const { return read_lane(ends, kWaveLanes - 1); }

    // Of the sweep that holds `position`, which must lie in the scan.
    WS_DEVICE int end_of_sweep(int position) const {
      const int lane = count_lanes(ends <= position);
      const u32 work = read_lane(stretch, lane);
      return position + work - u32(position - read_lane(starts, lane)) % work;
    }
  };

  // The merge takes longer with each partial, so shares grow to two or four tiles wherever the
  // mean request still splits 32 ways, or 64 if its partials are small.
  WS_DEVICE u32 least_share(u32 total) const {
    constexpr u32 kLong = kAligns && S::kSweepRows == 16 ? 256 : 128;
    const u32 requests = batch_.requests;
    const u32 quickest = total / kLong >= requests ? 4 : total / 64 >= requests ? 2 : 1;
    return larger<u32>(quickest, S::kLeastTiles);
  }

  // Where there are ranks enough, each sweep rather gets whole shares of its own, of which the last
  // may be short. Then no workgroup has a second segment. That is worth kSweepCost more tiles
  // in each share, unless partials are small.
  WS_DEVICE Scan align(const Request<S>& requests, auto share_of) {
    Scan scan(*this, requests, 0, requests.tiles());
    const u32 tiles = scan.end();
    alignment_ = share_ = share_of(tiles);
    if (ballot(aligned(scan.stretch) != scan.stretch) || tiles > kMostAligned) [[unlikely]] {
      const u32 gaps = S::kSweepCost * (batch_.requests - 1);
      const u32 none = share_of(tiles + gaps) + (S::kSweepRows > 16 ? S::kSweepCost : 0) + 1;
      u32 fits = none;  // A bisection, which tries the least share first.
#pragma unroll 1
      for (u32 least = share_; least < fits; alignment_ = (least + fits) / 2) {
        const bool enough =
            Scan(*this, requests, 0, aligned(scan.stretch)).end() <= alignment_ * place_.ranks;
        enough ? fits = alignment_ : least = alignment_ + 1;
      }
      alignment_ = fits < none && tiles <= kMostAligned ? fits : 0;
      scan = Scan(*this, requests, 0);
      share_ = alignment_ > 0 ? alignment_ : share_of(scan.end() - S::kSweepCost);
    }
    position_ = place_.rank * share_;
    end_ = smaller(position_ + int(share_), scan.end() - (alignment_ > 0 ? 0 : S::kSweepCost));
    return scan;
  }

  // The same, for a large batch. Each request gets equally many shares, which the longest fills.
  // Returns a request's stretch, or zero if that is not worth it.
  WS_DEVICE int align_to_longest(u32 tiles) {
    const u32 shares = uniform(quotient(place_.ranks, batch_.requests));
    const u32 share = larger<u32>(uniform(quotient(tiles - 1, shares)) + 1, S::kLeastTiles);
    if (share > share_ + S::kSweepCost) return 0;
    alignment_ = share_ = share, position_ = place_.rank * share;
    index_ = uniform(quotient(place_.rank, shares));
    end_ = smaller<int>(position_ + share, batch_.requests * shares * share);
    return shares * share;
  }

  // For a larger or unsplit batch. A lane first stands for a run of requests, which four threads
  // add up; then the run in which the share starts is searched, a scan at a time.
  WS_DEVICE Scan find_scan(ScheduleStorage<S>& run_tiles, auto take_share) {
    constexpr int kThreads = 4;  // For each run.
    const int each = ceil_div(batch_.requests, kThreads * kWaveLanes), run = kThreads * each;
    if (wave_index() < kThreads) {
      int work = 0;
      u32 longest = 0;
#pragma unroll 1
      for (int n = 0, index = thread_index() * each; n < each; ++n, ++index) {
        const Request<S> request(batch_, bounds_of(index));
        work += stretch_of(request) * sweeps_of(request, index);
        longest = larger<u32>(longest, sweeps_of(request, 0) == 1 ? request.tiles() : kMostAligned);
      }
      work = reduce_neighbours<kThreads>(work, [](int a, int b) { return a + b; });
      if (thread_index() % kThreads == 0) run_tiles[thread_index() / kThreads] = work;
      if constexpr (kAligns) run_tiles[kWaveLanes + wave_index()] = wave_max(longest);
    }
    sync_workgroup();
    const int work = run_tiles[lane_index()], ends = prefix_sum(work);
    take_share(read_lane(ends, kWaveLanes - 1));
    const auto requests = [&] { return Request<S>(batch_, bounds_of(index_ + lane_index())); };
    if constexpr (kAligns) {
      const int* by_wave = run_tiles + kWaveLanes;
      const int longest =
          uniform(larger(larger(by_wave[0], by_wave[1]), larger(by_wave[2], by_wave[3])));
      if (longest < kMostAligned && !batch_.unsplit() && batch_.requests <= place_.ranks) {
        const int stretch = align_to_longest(longest);
        if (stretch > 0) return Scan(*this, requests(), index_ * stretch, stretch);
      }
    }

    const auto scan_at = [&](int position) {
      const int lane = count_lanes(ends <= position) % kWaveLanes;
      int start = read_lane(ends - work, lane);
      for (index_ = lane * run;; index_ += kWaveLanes) {
        const Scan scan(*this, requests(), start);
        start = scan.end();
        if (done() || position < start) return scan;
      }
    };
    // Unsplit, a workgroup takes the whole of each sweep that starts in its share.
    if (batch_.unsplit() && !done()) {
      const int end = scan_at(end_ - 1).end_of_sweep(end_ - 1);
      if (position_ > 0) position_ = scan_at(position_ - 1).end_of_sweep(position_ - 1);
      end_ = end;
    }
    return scan_at(position_);
  }

  WS_DEVICE void enter(const Request<S>& request, int first_row, int first_tile, int earlier) {
    segment_ = {request, first_row, first_tile,
                smaller(request.tiles() - first_tile, end_ - position_), earlier};
  }

  // Or clang hoists the wait for them above `meanwhile`, and drops loads that only fill the cache.
  static WS_DEVICE Bounds<S> pinned(Bounds<S> bounds) {
    pin(bounds.q_begin), pin(bounds.q_end), pin(bounds.kv_begin), pin(bounds.kv_end);
    return bounds;
  }

  // Past its end the batch repeats its last request, without work.
  WS_DEVICE Bounds<S> bounds_of(int index) const {
    return {batch_, u32(smaller(index, batch_.requests - 1))};
  }
  // Quicker than a division of integers, and exact up to kMostAligned.
  static WS_DEVICE u32 quotient(u32 a, u32 b) { return (float(a) + 0.5f) * fast_reciprocal(b); }
  WS_DEVICE int aligned(u32 tiles) const {
    return (quotient(tiles - 1, alignment_) + 1) * alignment_;
  }
  WS_DEVICE int stretch_of(const Request<S>& request) const {
    return alignment_ > 0 ? aligned(request.tiles()) : request.tiles() + S::kSweepCost;
  }
  WS_DEVICE int sweeps_of(const Request<S>& request, int index) const {
    // Where the member has no sweep, the numerator is negative, but by less than the stride.
    const int sweeps = ceil_div(request.rows() - first_row(), row_stride());
    return sweeps * (index < batch_.requests);
  }

  // Of the sweeps that fall to this member of its gang.
  WS_DEVICE int first_row() const { return place_.member * S::kSweepRows; }
  WS_DEVICE int row_stride() const { return place_.gang_size * S::kSweepRows; }

  const Batch batch_;
  const Place place_;
  u32 share_;
  u32 alignment_ = 0;   // The share, if each sweep starts a new one.
  int position_, end_;  // On the line of tiles: the segment's start, and the share's end.
  int index_ = 0;       // Of the segment's request.
  Segment<S> segment_;
};

}  // namespace ws::attention
