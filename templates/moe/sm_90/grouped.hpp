// A persistent grouped GEMM. gate_up.hpp and grouped_down.hpp say what it reads and writes, and
// producer.hpp and consumer.hpp have the two halves of the main loop.
//
// An *item*, one team's work, is an M tile by all the team's pairs of panels. The last of an M tile
// may lack some pairs. A *crew* is the warpgroups that finish their part of an item together.
#pragma once

#include "activations.hpp"
#include "consumer.hpp"
#include "producer.hpp"
#include "stages.hpp"
#include "stream_k.hpp"

namespace ws::moe {

// A warpgroup's finished part of an item.
template <Tiling kTiling>
struct Product {
  MTile m_tile;
  u32 first_pair;  // The warpgroup's, among the expert's.
  u32 crew;        // In the workgroup.
  f32x2 bias[kTiling.pairs];
  f32x4 acc[kTiling.pairs][kTiling.row_tiles()];  // As `Consumer::multiply` leaves them.
};

// The parts of a projection whose tile list and rows an earlier launch writes.
template <Tiling kTiling>
struct Listed {
  struct Lds {};

  const TileList* list;  // Not invariant: this launch may overlap the one that writes it.

  template <class OpenRings>
  WS_DEVICE Listed schedule(const Role<kTiling>&, OpenRings open_rings) const {
    open_rings(thread_index());
    sync_workgroup();
    wait_for_previous_launch();
    allow_next_launch();
    return *this;
  }

  WS_DEVICE u32 m_tiles() const { return load<TileList>(list).m_tiles; }

  WS_DEVICE MTile m_tile(u32 index) const {
    return m_tile_of(load<ListEntry>(list->entries() + index), index, kTiling.rows);
  }
};

// A Projection has these members:
//   weights, workspace, counters
//   kOperands, kCrewWarpgroups, kWhole    the last forbids splitting K
//   kPairs, Panels, first_row(expert, pair)   an expert's pairs, and where they lie
//   bias(expert, pair)
//   Lds                                       its own part of LDS
//   schedule(role, open_rings)                all threads call it; it gives m_tiles(), m_tile(i)
//   load(producer, m_tile, panels, k_tiles)   which calls `Producer::load` with the M tile's rows
//   write(product, exchange)                  the epilogue, with a crew's Exchange in LDS
template <class Projection, Tiling kTiling, u32 kWorkgroups>
class Grouped {
  using Stage = moe::Stage<kTiling, Projection::kOperands>;
  using TeamRing = moe::TeamRing<kTiling, Stage>;
  using Panels = typename Projection::Panels;
  using Producer = moe::Producer<kTiling, Projection::kOperands, Panels>;
  using Consumer = moe::Consumer<kTiling, Projection::kOperands>;
  using StreamK = moe::StreamK<kTiling.teams * kWorkgroups, Stage::kKTiles, Projection::kWhole>;

  static constexpr u32 kMTileItems = ceil_div(Projection::kPairs, kTiling.team_pairs());
  static constexpr bool kRagged = Projection::kPairs % kTiling.team_pairs() > 0;
  static constexpr u32 kCrewThreads = Projection::kCrewWarpgroups * kWarpgroupThreads;
  static constexpr u32 kCrews = kTiling.consumer_threads() / kCrewThreads;

 public:
  struct Shared : Projection::Lds {  // First, where `shared_memory` looks for it.
    typename TeamRing::Stages stages;
    typename Projection::Exchange exchanges[kCrews];
    typename TeamRing::Mbarriers mbarriers;
    u32 tickets[kCrews];
  };

  static WS_DEVICE void run(const Projection& projection) {
    const Role<kTiling> role;
    Shared& shared = held_shared_memory<Shared>();
    TeamRing ring(shared.stages, shared.mbarriers, role.team);
    const auto schedule =
        projection.schedule(role, [&](u32 thread) { TeamRing::open(shared.mbarriers, thread); });
    StreamK segments(schedule.m_tiles() * kMTileItems, role.team * kWorkgroups + workgroup_x());
    const auto m_tile_of = [&](const Segment& segment) {
      return schedule.m_tile(segment.item / kMTileItems);
    };
    if (role.produces) {
      if constexpr (kTiling.moves_registers()) lower_registers<kProducerRegisters>();
      Producer producer(ring, role.thread);
      for (Segment segment{}; segments.next(segment);) {
        produce(projection, producer, segment, m_tile_of(segment));
      }
      wait_for_all_copies();  // A wave may not end with any in flight.
    } else {
      if constexpr (kTiling.moves_registers()) raise_registers<kTiling.consumer_registers()>();
      Consumer consumer(ring, role.warpgroup);
      for (Segment segment{}; segments.next(segment);) {
        consume(projection, role, ring, consumer, segment, m_tile_of(segment));
        sync_wave();
      }
    }
  }

 private:
  static WS_DEVICE u32 first_pair_of(const Segment& segment) {
    return segment.item % kMTileItems * kTiling.team_pairs();
  }

  static WS_DEVICE void produce(const Projection& projection, Producer& producer,
                                const Segment& segment, const auto& m_tile) {
    const u32 first = first_pair_of(segment), most = kTiling.team_pairs();
    const u32 pairs = kRagged ? smaller(most, Projection::kPairs - first) : most;
    const Panels panels{Projection::first_row(m_tile.expert, first), pairs};
    projection.load(producer, m_tile, panels, segment.k_tiles);
  }

  static WS_DEVICE void consume(const Projection& projection, const Role<kTiling>& role,
                                TeamRing& ring, Consumer& consumer, const Segment& segment,
                                const MTile& m_tile) {
    Product<kTiling> product;
    product.m_tile = m_tile;
    product.first_pair = first_pair_of(segment) + role.warpgroup * kTiling.pairs;
    product.crew =
        (role.team * kTiling.warpgroups() + role.warpgroup) / Projection::kCrewWarpgroups;
#pragma unroll
    for (u32 i = 0; i < kTiling.pairs; ++i) {
      const u32 pair = product.first_pair + i;
      product.bias[i] = projection.bias(product.m_tile.expert,
                                        kRagged ? smaller(pair, Projection::kPairs - 1) : pair);
    }
    with_row_tiles<kTiling.row_tiles()>(product.m_tile.rows, [&]<u32 kRowTiles>() {
      consumer.template multiply<kRowTiles>(segment.k_tiles, product.acc);
    });
    ring.release();
    if constexpr (!Projection::kWhole) {
      if (segment.partials > 1 && !merge(projection, role, segment, product)) return;
    }
    projection.write(product, shared_memory<Shared>().exchanges[product.crew]);
  }

  // Writes this segment's partial. If the crew was the item's last to finish, this returns true,
  // and `product` holds the sum of all the partials, taken in a fixed order.
  //   workspace[partial][warpgroup][row tile][pair][thread]
  //   counters[an item's first partial][warpgroup]
  static WS_DEVICE bool merge(const Projection& projection, const Role<kTiling>& role,
                              const Segment& segment, Product<kTiling>& product) {
    constexpr u32 kTiles = kTiling.pairs * kTiling.row_tiles();
    const auto acc = [&](u32 i) -> f32x4& {
      return product.acc[i % kTiling.pairs][i / kTiling.pairs];
    };
    const auto is_used = [&](u32 i) { return i / kTiling.pairs * kTileRows < product.m_tile.rows; };
    const auto partial_at = [&](u32 partial, u32 i) {
      const u32 first = (partial * kTiling.warpgroups() + role.warpgroup) * kTiles;
      return projection.workspace + (first * kWarpgroupThreads + role.thread) +
             i * kWarpgroupThreads;
    };
#pragma unroll
    for (u32 i = 0; i < kTiles; ++i) {
      if (is_used(i)) store(partial_at(segment.partial, i), acc(i));
    }

    u32& ticket = shared_memory<Shared>().tickets[product.crew];
    wait_at_barrier(1 + product.crew, kCrewThreads);
    u32* counter =
        projection.counters + segment.first_partial * kTiling.warpgroups() + role.warpgroup;
    if (thread_index() % kCrewThreads == 0) ticket = take_ticket(counter, segment.partials);
    wait_at_barrier(1 + product.crew, kCrewThreads);
    if (read_lane(ticket, 0) + 1 < segment.partials) return false;

#pragma unroll
    for (u32 i = 0; i < kTiles; ++i) acc(i) = 0;
    constexpr u32 kAtOnce = larger(8 / kTiles, 1u);
#pragma unroll 1
    for (u32 first = 0; first < segment.partials; first += kAtOnce) {
#pragma unroll
      for (u32 n = 0; n < kAtOnce * kTiles; ++n) {
        const u32 partial = first + n / kTiles, i = n % kTiles;
        const f32x4* address = partial_at(segment.first_partial + partial, i);
        acc(i) +=
            partial < segment.partials && is_used(i) ? load<f32x4, Cache::kCoherent>(address) : 0;
      }
    }
    return true;
  }
};

}  // namespace ws::moe
