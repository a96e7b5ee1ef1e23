// The wide main loop for an FP8 cache. The sweep's rows are wgmma's N. It has four warpgroups:
//
//   PV, twice   half of the channels each; they release a KV tile, and run the epilogue
//   QK          stages the queries, and computes QK and the softmax
//   producers   copy KV tiles into a ring of stages in LDS, as FP8 (../../producer.hpp)
//
// Each goes through the share by itself, so one tile's PV overlaps the next one's softmax, and the
// epilogue the next segment's prologue. QK hands over through a second ring: an item for each
// tile, and a last one whose factors normalise the rows.
#pragma once

#include "../../producer.hpp"
#include "../queries.hpp"
#include "products.hpp"

namespace ws::mla::wide {

constexpr u32 kHandoffStages = 2;
using Item = RingPosition<kHandoffStages>;

template <class S>
struct MainLoopStorage {
  struct Operands {
    Tile<S::kKeyDim> queries;
    Tile<kSlabChannels> probabilities[kHandoffStages];  // A line for each token.
    KvTile<S> stages[S::kStages];
  };

  struct Exchange {
    typename Softmax<S>::Storage softmax;
    RowValues<S> factors[kHandoffStages];  // For the accumulators, if it `rescales` them.
    u32 rescales[kHandoffStages];
    Ring<kHandoffStages> handoff;
    Ring<S::kStages> ring;

    WS_DEVICE void open() {
      const auto open_stage = [](auto& ring, u32 stage) {
        ring.full[stage].open(kWarpgroupThreads), ring.empty[stage].open(2 * kWarpgroupThreads);
      };
      if (thread_index() < S::kStages) open_stage(ring, thread_index());
      if (thread_index() - kWaveLanes < kHandoffStages)
        open_stage(handoff, thread_index() - kWaveLanes);
    }
  };
};

template <class S, KvLayout kLayout>
struct MainLoop {
  using Position = RingPosition<S::kStages>;
  static constexpr ChunkOrder kChunkOrder = ChunkOrder::kPairsOfSixteen;

  // Handed over at once, a tile's PV would compete with the next QK and then leave the tensor cores
  // idle during the softmax. 32 rows wait for memory instead, and want their stages back early.
  static constexpr bool kHandsOverLate = S::kSweepRows == 64;

  const Share<S> share;

  // All start with 128 registers.
  WS_DEVICE u32 run() const {
    const u32 warpgroup = read_lane(wave_index(), 0) / kWarpgroupWaves;
    Position at;
    Item item;
    if (warpgroup == 3) {
      lower_registers<40>();
      do produce(at);
      while (share.schedule.advance());
      wait_for_all_copies();
      end_wave();
    }
    if (warpgroup == 2) {
      lower_registers<120>();
      do score(at, item);
      while (share.schedule.advance());
      end_wave();
    }
    raise_registers<176>();
    return share.for_segments([&] { accumulate(at, item); });
  }

 private:
  static WS_DEVICE bool is_first_wave() { return wave_index() % kWarpgroupWaves == 0; }

  WS_DEVICE void produce(Position& at) const {
    if (share.segment().earlier_tiles > 0) prefetch_queries(share.queries, share.segment());
    Producer<S, kLayout>{share.cache, share.segment()}.copy(share.shared.operands.stages,
                                                            share.shared.exchange.ring, at);
  }

  WS_DEVICE void score(Position& at, Item& item) const {
    auto& operands = share.shared.operands;
    auto& exchange = share.shared.exchange;
    const Segment<S>& segment = share.segment();
    QueryStager<S, kWarpgroupThreads>::run(
        share.queries, segment, operands.queries,
        reinterpret_cast<float*>(&exchange.softmax.query_scales));
    wait_at_barrier(kQkBarrier, kWarpgroupThreads);

    const auto write_factors = [&](bool rescales, f32x2 factors) {
      if (is_first_wave() && rescales) Softmax<S>::share(exchange.factors[item.stage], factors);
      if (thread_index() % kWarpgroupThreads == 0) exchange.rescales[item.stage] = rescales;
    };
    const auto hand_over = [&] {
      exchange.handoff.producer_commit(item);
      item.advance();
    };
    Softmax<S> softmax(exchange.softmax, segment, share.scales.scores);
#pragma unroll 1
    for (int tile = 0; tile < segment.tiles; ++tile, at.advance()) {
      const u32 column = wave_index() % kWarpgroupWaves * 16 + lane_index() % 16;
      const u32 page = fetch_page<kLayout>(share.cache, segment.request,
                                           segment.first_token(tile) + column_token(column));
      exchange.ring.consumer_wait(at);
      typename Softmax<S>::Scores scores = {};
      qk(operands.stages[at.stage], operands.queries.descriptor().uniform(), scores, [&] {
        if (kHandsOverLate && tile > 0) hand_over();
      });
      const u32 holes = kLayout == kPaged ? ballot(page == kHole) : 0;
      f32x2 factors = 1;
      const bool rescales = softmax.update(tile, holes, scores, factors);

      exchange.handoff.producer_acquire(item);
#pragma unroll
      for (int n = 0; n < S::kSweepRows / 8; n += 2) {
        stmatrix_x4(
            operands.probabilities[item.stage].at(0, chunk_offset(column, n + lane_index() / 16)),
            join(pack_half(scores[n]), pack_half(scores[n + 1])));
      }
      write_factors(rescales && tile > 0, factors);
      fence_async_proxy();
      if (!kHandsOverLate) hand_over();
    }
    if (kHandsOverLate) hand_over();

    const f32x2 factors = finish(softmax);
    exchange.handoff.producer_acquire(item);
    write_factors(true, factors);
    hand_over();
  }

  // Writes the rows' LSE or their partial's Stats. Returns the factors that normalise them.
  WS_DEVICE f32x2 finish(Softmax<S>& softmax) const {
    // Results are at most 448 before the cache's scale, so a partial's own scale can be fixed.
    constexpr float kPartialBoost = 64;
    const Segment<S>& segment = share.segment();
    RowStats stats[2];
    softmax.finish(stats);
    f32x2 factors;
#pragma unroll
    for (int n = 0; n < 2; ++n) {
      const float scale = segment.is_whole_sweep() ? share.scales.values : kPartialBoost;
      factors[n] = stats[n].guard(scale * fast_reciprocal(Softmax<S>::divisor(stats[n])));
      const int row = Softmax<S>::own_row() + n;
      if (!is_first_wave() || row >= segment.rows()) continue;
      const float unit = share.scales.values * (1 / kPartialBoost);
      if (!segment.is_whole_sweep()) share.partial().stats[row] = {stats[n], {unit, unit}};
      else if (share.outputs.lse) share.outputs.lse[segment.first_out_row() + row] = stats[n].lse();
    }
    return factors;
  }

  WS_DEVICE void accumulate(Position& at, Item& item) const {
    auto& operands = share.shared.operands;
    auto& exchange = share.shared.exchange;
    Accumulators<S> acc;
#pragma unroll 1
    for (int left = share.segment().tiles;; --left, at.advance(), item.advance()) {
      if (left > 0) exchange.ring.consumer_wait(at);
      exchange.handoff.consumer_wait(item);
      if (exchange.rescales[item.stage]) acc.rescale(exchange.factors[item.stage]);
      if (left == 0) break;
      acc.pv(operands.stages[at.stage], operands.probabilities[item.stage].descriptor());
      exchange.handoff.consumer_release(item.stage);
      exchange.ring.consumer_release(at.stage);
    }
    exchange.handoff.consumer_release(item.stage);
    item.advance();
    acc.store_rows(share);
  }
};

}  // namespace ws::mla::wide
