// The wide main loop for a bf16 cache. The sweep's rows are wgmma's M. It has three warpgroups:
//
//   follower    PV of the lower channels; it releases a tile's second half
//   leader      QK, the softmax, and PV of the upper channels; it releases the first half
//   producers   copy KV tiles into a ring of two stages in LDS, half a tile at a time
//
// A sweep's accumulators take half of all registers, which is why two warpgroups share PV. The
// leader hands each tile's probabilities to the follower through a ring of one stage.
#pragma once

#include "../queries.hpp"
#include "accumulators.hpp"

namespace ws::mla::wide {

template <class S>
struct MainLoopStorage {
  struct Operands {
    HalvedTile<S> queries, stages[S::kStages];
  };

  struct Exchange {
    // Each lane of the follower takes what the same lane of the leader has left.
    u32x4 probabilities[kPvSteps][kWarpgroupThreads];
    f32x2 factors[kWarpgroupThreads];  // That rescale the accumulators.
    Ring<1> handoff;
    HalfRing<S> ring;
    RowStats stats[kWarpgroupWaves * kGroupRows];  // After the last tile.

    // One warpgroup arrives on each mbarrier.
    WS_DEVICE void open() {
      const auto open_stage = [](auto& ring, u32 stage) {
        ring.full[stage].open(kWarpgroupThreads), ring.empty[stage].open(kWarpgroupThreads);
      };
      if (thread_index() < 2 * S::kStages) open_stage(ring, thread_index());
      if (thread_index() == kWaveLanes) open_stage(handoff, 0);
    }
  };
};

template <class S, KvLayout kLayout>
struct MainLoop {
  using Position = typename HalfRing<S>::Position;
  using T = HalvedTile<S>;
  static constexpr int kConsumers = 2 * kWarpgroupThreads;
  static constexpr ChunkOrder kChunkOrder = ChunkOrder::kPairsOfEight;

  const Share<S> share;

  // All start with 168 registers.
  WS_DEVICE u32 run() const {
    const u32 warpgroup = read_lane(wave_index(), 0) / kWarpgroupWaves;
    if (warpgroup == 2) produce();
    raise_registers<224>();
    return share.for_segments([&] {
      QueryStager<S, kConsumers>::run(share.queries, share.segment(),
                                      share.shared.operands.queries);
      wait_at_barrier(1, kConsumers);
      Accumulators<S> acc;
      warpgroup == 1 ? lead(acc) : follow(acc);
      wait_at_barrier(1, kConsumers);
      acc.store_rows(share, share.shared.exchange.stats);
    });
  }

 private:
  static WS_DEVICE u32 own_lane() { return thread_index() % kWarpgroupThreads; }

  WS_DEVICE void produce() const {
    lower_registers<56>();
    Position at;
    do {
      if (share.segment().earlier_tiles > 0) prefetch_queries(share.queries, share.segment());
      copy_segment<S, kLayout>(share.cache, share.segment(), share.shared.operands.stages,
                               share.shared.exchange.ring, at);
    } while (share.schedule.advance());
    wait_for_all_copies();
    end_wave();
  }

  // Calls `body` with the index of each tile in the workgroup's share, and its stage.
  template <class Body>
  WS_DEVICE void for_tiles(Body body) const {
    const u32 first = share.segment().earlier_tiles, end = first + share.segment().tiles;
#pragma unroll 1
    for (u32 index = first; index < end; ++index) {
      body(index, share.shared.operands.stages[index % S::kStages].descriptor());
    }
  }

  WS_DEVICE void wait_for_half(u32 index, int half) const {
    share.shared.exchange.ring.consumer_wait(Position::of(2 * index + half));
    fence_async_proxy();
  }

  // Between them, a wave's lanes get the pages of all of a tile's tokens.
  WS_DEVICE u32x2 fetch_pages(int tile) const {
    const u32 token = share.segment().first_token(tile) + lane_index();
    return {fetch_page<kLayout>(share.cache, share.segment().request, token),
            fetch_page<kLayout>(share.cache, share.segment().request, token + kWaveLanes)};
  }

  WS_DEVICE void lead(Accumulators<S>& acc) const {
    auto& exchange = share.shared.exchange;
    const auto visible = [&](int own) {
      return share.segment().visible_tokens(sweep_row(own)) - share.segment().first_token(0);
    };
    Softmax softmax(share.scales.scores, {visible(0), visible(1)});
    u32x2 pages = fetch_pages(0);  // A tile ahead, or ptxas would load them late in QK.
    for_tiles([&](u32 index, TileDescriptor tile) {
      const TileDescriptor queries = share.shared.operands.queries.descriptor();
      Softmax::Scores scores;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        wait_for_half(index, half);
        wgmma_fence();
        const int first = T::first_slab(half) * kSlabSteps;
#pragma unroll
        for (int step = first; step < T::end_slab(half) * kSlabSteps; ++step) {
          const u32 slab = step / kSlabSteps * kSlabTiles, quarter = step % kSlabSteps;
          const TileDescriptor a = queries.at(slab, quarter), b = tile.at(slab, quarter);
          if (half == 0 && step == first) wgmma_bf16_n64<false>(a, b, scores);
          else wgmma_bf16_n64<true>(a, b, scores);
        }
        wgmma_commit_group();
      }
      exchange.handoff.producer_acquire({0, index});
      wgmma_wait_group<0>();
      hold_registers(scores);

      u32x4 p[kPvSteps];
      const u64 holes =
          kLayout == kPaged ? ballot(pages.x == kHole) | ballot(pages.y == kHole) << kWaveLanes : 0;
      pages = fetch_pages(index + 1 - share.segment().earlier_tiles);
      const f32x2 factors = softmax.update(scores, holes, p);
      exchange.factors[own_lane()] = factors;
#pragma unroll
      for (int step = 0; step < kPvSteps; ++step)
        exchange.probabilities[step][own_lane()] = p[step];
      exchange.handoff.producer_commit({});
      acc.rescale(factors);
      acc.pv(p, tile, 0);
      exchange.ring.consumer_release(Position::of(2 * index).stage);
    });
#pragma unroll
    for (int own = 0; own < 2; ++own) {
      const RowStats stats = softmax.finish(own);
      if (lane_quarter() == 0) exchange.stats[sweep_row(own)] = stats;
    }
  }

  WS_DEVICE void follow(Accumulators<S>& acc) const {
    auto& exchange = share.shared.exchange;
    for_tiles([&](u32 index, TileDescriptor tile) {
      wait_for_half(index, 1);
      exchange.handoff.consumer_wait({0, index});
      const f32x2 factors = exchange.factors[own_lane()];
      u32x4 p[kPvSteps];
#pragma unroll
      for (int step = 0; step < kPvSteps; ++step)
        p[step] = exchange.probabilities[step][own_lane()];
      exchange.handoff.consumer_release(0);
      acc.rescale(factors);
      acc.pv(p, tile, 1);
      exchange.ring.consumer_release(Position::of(2 * index + 1).stage);
    });
  }
};

}  // namespace ws::mla::wide
