// The main loop: queries stay in registers, and KV tiles pass through a ring of stages in LDS.
//
// The producer waves copy each tile straight to LDS, kAhead tiles ahead of its use. Before a tile
// they wait until only later tiles' loads are in flight, and then all waves pass a barrier. That
// barrier shows everyone the tile, and frees the oldest stage, which is refilled at once.
//
// QK and the softmax hand their probabilities to PV through LDS, which takes a second barrier.
// Specialised waves (roles.hpp) need only the first, because PV runs one tile behind QK:
//
//   QK waves    | QK 0 | QK 1 | QK 2 |      |     each | is a barrier
//   PV waves    |      | PV 0 | PV 1 | PV 2 |
#pragma once

#include "../../_device/attention/gfx950/softmax.hpp"
#include "roles.hpp"
#include "producer.hpp"
#include "queries.hpp"
#include "formats.hpp"

namespace ws::mla {

template <class S>
struct MainLoopStorage {
  Handoff<S> handoffs[S::kSpecialised ? 2 : S::kRowGroups];
  PageTable<S> pages;
  union {
    KvTile<S> stages[S::kStages];
    // The queries pass through the last stage before its first tile is copied.
    struct {
      KvTile<S> other_stages[S::kStages - 1];
      typename Query<S>::Storage queries;
    };
  };
};

// A segment's tiles on their way through the stages.
template <class S, KvLayout kLayout>
struct Pipeline {
  static constexpr int kAhead = S::kStages - (S::kSpecialised ? 2 : 1);  // The rest are being read.
  // The tiles that the prologue loads: enough for the 32 KiB that a compute unit can have in
  // flight. Issuing more would stall the producers on their way to the queries' barrier.
  static constexpr int kEarly = smaller<int>(ceil_div(32 << 10, sizeof(KvTile<S>)), kAhead);

  MainLoopStorage<S>& storage;
  const Producer<S, kLayout> producer;

  WS_DEVICE KvTile<S>& operator[](u32 tile) const { return storage.stages[tile % S::kStages]; }

  // Only a paged cache has these.
  WS_DEVICE const int* positions(u32 tile, u32 subtile) const {
    return storage.pages[tile % S::kStages][subtile].positions;
  }

  WS_DEVICE void load(u32 tile) const {
    if (tile > 0 && int(tile) >= producer.segment.tiles) return;
    producer.copy(tile, tile % S::kStages, (*this)[tile], storage.pages);
  }

  template <int kFirst, int kEnd>
  WS_DEVICE void fill() const {
#pragma unroll
    for (int tile = kFirst; tile < kEnd; ++tile) load(tile);
  }

  // After this, `tile` has arrived, and every wave is done with the stage that `refill` takes.
  WS_DEVICE void wait(int tile) const {
    const int later = producer.segment.tiles - 1 - tile;
    if (is_producer<S>()) wait_for_stage<Producer<S, kLayout>::kLoads, kAhead - 1>(later);
    sync_workgroup();
  }

  WS_DEVICE void refill(int tile) const { load(tile + kAhead); }
};

// One wave's arithmetic on a segment. With so few waves on a SIMD, nothing hides the latency of LDS
// unless reads are issued together, and `keep_order` stops clang from spreading them out.
template <class S, KvLayout kLayout>
class Consumer {
  using P = Probabilities<S::kKvDtype>;

 public:
  WS_DEVICE Consumer(const Query<S>& query, float score_scale)
      : query_(query), score_scale_(score_scale * query.scale) {}

  // From keys to probabilities. The lane's row sees the tile's first `visible` tokens.
  WS_DEVICE void qk(const Pipeline<S, kLayout>& tiles, int tile, int visible, Handoff<S>& handoff) {
#pragma unroll
    for (int own = 0; own < softmax_.kWaveSubtiles; ++own) {
      const u32 subtile = softmax_.subtile(own);
      const auto positions =
          load<Vector<int, 4>>(tiles.positions(tile, subtile) + 4 * lane_quarter());
      const Keys<S> keys(tiles[tile], subtile);
      keep_order();
      const f32x4 products = keys.times(query_);
      if constexpr (Keys<S>::kScaled) keys.hand_scales(handoff, subtile);
      const int seen = visible - subtile * kSubtileTokens - 4 * lane_quarter();
      const auto is_visible = [&](int n) {
        return kLayout == kPaged ? positions[n] < visible : n < seen;
      };
      handoff.probabilities[subtile][lane_index()] =
          P::pack(softmax_.exponentiate(handoff.softmax, own, products, score_scale_, is_visible));
    }
  }

  // Adds probabilities times values. `meanwhile` runs while the first reads of LDS are under way.
  WS_DEVICE void pv(KvTile<S>& tile, const Handoff<S>& handoff, auto meanwhile) {
    const f32x4 maxima = softmax_.maxima(handoff.softmax);
    P p(handoff);
    Values<S> values(tile, handoff, first_channel_);
    meanwhile();
    softmax_.update(maxima, [&](float factor) {
#pragma unroll
      for (f32x4& quad : acc_.quads) {
        if constexpr (S::kThreads <= 4 * kWaveLanes) keep_in_agprs(quad);
        quad *= factor;
        if constexpr (S::kThreads <= 4 * kWaveLanes) keep_in_agprs(quad);
      }
    });
    p.rescale(softmax_);
#pragma unroll
    for (int first = 0; first < acc_.kQuads; first += kValueQuads<S>) {
      if (first > 0) values = {tile, handoff, first_channel_ + 16 * first};
      if (first > 0) keep_order();
#pragma unroll
      for (int n = 0; n < kValueQuads<S>; ++n) {
        f32x4& quad = acc_.quads[first + n];
        quad = values.accumulate(n, p, quad);
      }
    }
    acc_.quads[acc_.kQuads] = p.times_ones(acc_.quads[acc_.kQuads]);
  }

  // In place of `pv`, for a QK wave: it keeps the row sum, and so must follow the row maximum.
  WS_DEVICE void update_softmax(const Handoff<S>& handoff) {
    softmax_.update(softmax_.maxima(handoff.softmax), [](float) {});
  }

  // The barrier in the softmax's `finish` also frees the stages for the next segment.
  WS_DEVICE RowResult<S> finish(Handoff<S>& handoff, float poison, float value_scale) {
#pragma unroll
    for (f32x4& quad : acc_.quads) pin(quad);
    return normalise<S>(acc_, softmax_.finish(handoff.softmax), poison, value_scale);
  }

 private:
  const Query<S> query_;
  const float score_scale_;
  const u32 first_channel_ = S::wave_in_row() * S::kWaveChannels;
  OnlineSoftmax<S> softmax_{lane_row()};
  Accumulators<S> acc_;
};

template <class S, KvLayout kLayout>
struct MainLoop {
  using Storage = MainLoopStorage<S>;
  using Accumulators = mla::Accumulators<S>;

  // There are no mbarriers to set up, and the producers keep in step with the other waves.
  static WS_DEVICE void init(Storage&) {}
  static WS_DEVICE void fork_producers(Storage&, Schedule<S>&, const KvCache&) {}

  // Starts a segment's loads: its queries first, as they take longest to prepare.
  static WS_DEVICE QueryLoader<S> prologue(Storage& storage, const Queries& queries,
                                           const KvCache& cache, const Segment<S>& segment) {
    const Pipeline<S, kLayout> tiles{storage, {cache, segment}};
    tiles.producer.request_pages(storage.pages);  // First: FP8 queries are awaited as they load.
    const QueryLoader<S> loader(queries, segment);
    tiles.producer.wait_for_pages();
    // Keeps the queries' loads ahead of the tiles', unless the wait for pages does.
    if (S::kSpecialised && kLayout == kContiguous) sync_workgroup();
    tiles.template fill<0, tiles.kEarly>();
    keep_order();
    return loader;
  }

  static WS_DEVICE void run(Storage& storage, const QueryLoader<S>& loader, const Queries& queries,
                            const KvCache& cache, const Segment<S>& segment,
                            RowResult<S> (&rows)[S::kLaneRows]) {
    const Pipeline<S, kLayout> tiles{storage, {cache, segment}};
    const Scales<S> scales(queries, cache);
    const int visible = segment.visible_tokens(S::sweep_row(0));
    float poison = segment.request.poison;
    pin(poison);  // Into a vector register, since the loop is short of scalar ones.
    auto* const handoffs = storage.handoffs + S::row_group();

    Consumer<S, kLayout> consumer(loader.distribute(storage.queries, queries, segment),
                                  scales.scores);
    tiles.template fill<tiles.kEarly, tiles.kAhead>();
    if constexpr (!S::kSpecialised) {
      for (int tile = 0; tile < segment.tiles; ++tile) {
        tiles.wait(tile), tiles.refill(tile);
        consumer.qk(tiles, tile, visible - segment.first_token(tile), *handoffs);
        S::kWavesPerRow > 1 ? sync_workgroup() : sync_wave();
        consumer.pv(tiles[tile], *handoffs, [] {});
      }
    } else {
      int tile = 0;
      tiles.wait(0), tiles.refill(0);
      do {
        auto& handoff = handoffs[tile % 2];
        if (S::kComputesQk) consumer.qk(tiles, tile, visible - segment.first_token(tile), handoff);
        tiles.wait(tile + 1);  // Its barrier also hands this tile's probabilities to the PV waves.
        const auto refill = [&] { tiles.refill(tile + 1); };
        if constexpr (S::kComputesQk) consumer.update_softmax(handoff);
        else if constexpr (S::kComputesPv) consumer.pv(tiles[tile], handoff, refill);
        else refill();
      } while (++tile < segment.tiles);
    }
    rows[0] = consumer.finish(*handoffs, poison, scales.values);
  }
};

}  // namespace ws::mla
