// The down projection by windows: out = the weighted sum of h w2^T over each token's experts.
//
// A workgroup owns, for one window, two panels of the output for each warpgroup of a team. Its
// teams take the window's M tiles round-robin, and add them to accumulators in LDS in the list's
// order. producer.hpp and consumer.hpp have the two halves of the main loop.
//
// Where that would leave most multiprocessors idle, several *splits* own the same columns. They
// take the M tiles round-robin too, and in the end each adds up a part of all their accumulators.
#pragma once

#include "activations.hpp"
#include "stages.hpp"
#include "producer.hpp"
#include "consumer.hpp"

namespace ws::moe {

// A lane's two columns, one of each panel, lie together. Tokens are swizzled over the banks.
template <Tiling kTiling, u32 kMostTokens, u32 kSplits>
class WindowAccumulators {
 public:
  WS_DEVICE f32x2& at(u32 token, u32 warpgroup, u32 column) {
    const u32 offset = sizeof(f32x2) * (warpgroup * kPanelColumns + column) ^ (32 * token & 96);
    return *reinterpret_cast<f32x2*>(reinterpret_cast<u8*>(pairs_[token]) + offset);
  }

  WS_DEVICE void clear(u32 tokens) {
    for_quads(tokens, 0, 1, [&](u32 token, u32 warpgroup, u32 column) {
      store(&at(token, warpgroup, column), f32x4(0));
      store(&at(token, warpgroup, column + 2), f32x4(0));
    });
  }

  // `out` is at the workgroup's `first_column`. Panels of padding are zero.
  template <Problem kProblem>
  WS_DEVICE void write(u32 tokens, u16* out, u32 first_column, bool poisoned) {
    constexpr u32 kRowElems = kProblem.hidden, kLive = kProblem.live_hidden();
    using Out = Floats<kProblem.out_dtype>;
    for_quads(tokens, workgroup_x() % kSplits, kSplits, [&](u32 token, u32 warpgroup, u32 column) {
      const auto two = [&](u32 i) {
        return poisoned ? f32x4(kNaN) : total(&at(token, warpgroup, column + i));
      };
      const f32x4 low = two(0), high = two(2);
      u16* quad = out + u64(token) * kRowElems + warpgroup * 2 * kPanelColumns + column;
      const auto put = [&](u32 panel, f32x4 values) {
        const u32 start = first_column + (2 * warpgroup + panel) * kPanelColumns;
        if (kLive < kRowElems && start >= kLive) values = 0;
        store(quad + panel * kPanelColumns, Out::pack(values));
      };
      put(0, f32x4{low.x, low.z, high.x, high.z});
      put(1, f32x4{low.y, low.w, high.y, high.w});
    });
  }

 private:
  static WS_DEVICE f32x4 total(const f32x2* own) {
    if constexpr (kSplits == 1) return load<f32x4>(own);
    f32x4 sum = 0;
#pragma unroll
    for (u32 split = 0; split < kSplits; ++split) sum += load<f32x4>(in_workgroup(split, own));
    return sum;
  }

  // The quads of one of `parts` parts.
  template <class Visit>
  static WS_DEVICE void for_quads(u32 tokens, u32 part, u32 parts, Visit visit) {
    constexpr u32 kQuads = kPanelColumns / 4, kTokenQuads = kTiling.warpgroups() * kQuads;
    constexpr u32 kThreads = kTiling.consumer_threads();
    for (u32 i = part * kThreads + thread_index(); i < tokens * kTokenQuads;
         i += parts * kThreads) {
      visit(i / kTokenQuads, i % kTokenQuads / kQuads, i % kQuads * 4);
    }
  }

  alignas(16) f32x2 pairs_[kMostTokens][kTiling.warpgroups() * kPanelColumns];
};

// A window has up to kMostTokens. The splits form a cluster.
template <Problem kProblem, Tiling kTiling, u32 kMostTokens, u32 kSplits>
struct Down {
  static constexpr u32 kWarpgroupColumns = 2 * kPanelColumns;

  static_assert(kTiling.pairs == 1);
  static constexpr Operands kOperands = down_operands(kProblem);
  using Stage = moe::Stage<kTiling, kOperands>;
  using TeamRing = moe::TeamRing<kTiling, Stage>;
  using Consumer = moe::Consumer<kTiling, kOperands>;
  using Producer = moe::Producer<kTiling, kOperands, Panels<kWarpgroupColumns, kPanelColumns>>;

  struct Shared {
    typename TeamRing::Stages stages;
    WindowAccumulators<kTiling, kMostTokens, kSplits> window;
    Route routes[kTiling.teams][kTiling.depth][kTiling.rows];  // They come with the last K tile.
    typename TeamRing::Mbarriers mbarriers;
    Mbarrier added[kTiling.teams];  // A phase for each M tile that the team has added to `window`.
  };
  static constexpr u32 lds_bytes() { return sizeof(Shared); }

  const TileList* lists;
  u32 list_stride;  // In entries, the header included.
  u32 tokens, window_tokens;
  Weights w2;
  struct {
    const Route* first;
    u32 count;
  } routes;
  Intermediates<kProblem> h;
  u16* out;

  WS_DEVICE void run() const {
    const Role<kTiling> role;
    // No wait is needed: gate_up lets this launch start only once the lists are written.
    const auto [listed, bad_mask] = load<TileList>(list());
    constexpr u32 kLive = kProblem.live_hidden();
    const u32 own = (listed + kSplits - 1 - workgroup_x() % kSplits) / kSplits;
    const u32 m_tiles = kProblem.hidden_pad > 0 && first_column() >= kLive ? 0 : own;
    Shared& shared = held_shared_memory<Shared>();
    if (thread_index() < kTiling.teams) shared.added[thread_index()].open(kTiling.team_consumers());
    TeamRing::open(shared.mbarriers, thread_index());
    sync_workgroup();
    TeamRing ring(shared.stages, shared.mbarriers, role.team);
    if (role.produces) {
      produce(role, ring, m_tiles);
      if (kSplits > 1) sync_cluster(), sync_cluster();
      return;
    }

    const u32 own_tokens = smaller(window_tokens, tokens - first_token());
    shared.window.clear(own_tokens);
    Consumer consumer(ring, role.warpgroup);
    wait_at_barrier(kEveryTeam, kTiling.consumer_threads());
    for (u32 index = role.team; index < m_tiles; index += kTiling.teams) {
      const MTile m_tile = m_tile_of(load<ListEntry>(list()->entries() + in_list(index)),
                                     in_list(index), kTiling.rows);
      with_row_tiles<kTiling.row_tiles()>(m_tile.rows, [&]<u32 kRowTiles>() {
        consume<kRowTiles>(role, shared, ring, consumer, m_tile, index);
      });
    }
    wait_for_previous_launch();  // With no M tiles, no consumer has waited for gate_up yet.
    kSplits > 1 ? sync_cluster() : wait_at_barrier(kEveryTeam, kTiling.consumer_threads());
    shared.window.template write<kProblem>(
        own_tokens, out + u64(first_token()) * kProblem.hidden + first_column(), first_column(),
        bad_mask);
    if (kSplits > 1) sync_cluster();
  }

 private:
  static constexpr u32 kEveryTeam = 1;  // A named barrier.
  static constexpr u32 kColumns = kTiling.warpgroups() * kWarpgroupColumns;
  // If every SM prefetched more than this, L2 would evict the weights before they are read.
  static constexpr bool kPrefetchesAhead =
      kTiling.teams * kColumns * Stage::kLiveChunks * sizeof(u32x4) <= 128 << 10;

  // From an index among this split's M tiles.
  static WS_DEVICE u32 in_list(u32 index) { return index * kSplits + workgroup_x() % kSplits; }

  WS_DEVICE const TileList* list() const { return lists + workgroup_y() * list_stride; }
  WS_DEVICE u32 first_token() const { return workgroup_y() * window_tokens; }
  static WS_DEVICE u32 first_column() { return workgroup_x() / kSplits * kColumns; }

  static WS_DEVICE u32 first_weights(u32 expert) {
    return expert * kProblem.hidden + first_column();
  }

  // Past the list's end this is garbage, but the load stays in bounds.
  WS_DEVICE ListEntry entry(u32 index) const {
    return load<ListEntry>(list()->entries() + smaller(in_list(index), list_stride - 2));
  }

  // Weights may be prefetched to L2 one M tile ahead, so list entries are loaded two ahead. The
  // first prefetch need not wait for gate_up.
  WS_DEVICE void produce(const Role<kTiling>& role, TeamRing& ring, u32 m_tiles) const {
    Producer producer(ring, role.thread);
    const auto prefetch = [&](u32 index, const ListEntry& its) {
      if (index < m_tiles) producer.prefetch(w2, first_weights(its.expert), kColumns);
    };
    ListEntry present = entry(role.team), next = entry(role.team + kTiling.teams);
    prefetch(role.team, present);
    wait_for_previous_launch();
    for (u32 index = role.team; index < m_tiles; index += kTiling.teams) {
      const MTile m_tile = m_tile_of(present, in_list(index), kTiling.rows);
      present = next, next = entry(index + 2 * kTiling.teams);
      const int rows = held(m_tile.rows - producer.row(0));
      producer.load(
          w2, {first_weights(m_tile.expert), kTiling.team_pairs()}, {0, Stage::kKTiles},
          h.from(m_tile.first_row + producer.row(0), m_tile.rows),
          [&](u32 pass) { return int(pass * Producer::kPassRows) < rows; },
          [&](u32 pass) { return h.locate(pass * Producer::kPassRows); },
          [&](u32 k_tile, u32 stage) {
            if (kPrefetchesAhead && k_tile == 0) prefetch(index + kTiling.teams, present);
            if (k_tile + 1 == Stage::kKTiles) copy_routes(role, m_tile, stage);
          });
    }
    wait_for_all_copies();  // A wave may not end with any in flight.
  }

  WS_DEVICE void copy_routes(const Role<kTiling>& role, const MTile& m_tile, u32 stage) const {
    u32* own = reinterpret_cast<u32*>(shared_memory<Shared>().routes[role.team][stage]);
    const u32* words = reinterpret_cast<const u32*>(routes.first + m_tile.first_row);
#pragma unroll
    for (u32 first = 0; first < 2 * kTiling.rows; first += kTiling.team_producers()) {
      const u32 i = first + role.thread;
      if (i < 2 * m_tile.rows) copy_word_to_shared(own + i, words + i);
    }
  }

  template <u32 kRowTiles>
  WS_DEVICE void consume(const Role<kTiling>& role, Shared& shared, TeamRing& ring,
                         Consumer& consumer, const MTile& m_tile, u32 index) const {
    const u32 first = first_weights(m_tile.expert) + role.warpgroup * kWarpgroupColumns;
    const f32x2 bias = fetch_bias<kProblem, kPanelColumns>(w2, first);
    f32x4 pair[1][kRowTiles];
    consumer.template multiply<kRowTiles>({0, Stage::kKTiles}, pair);
    const auto& acc = pair[0];

    // Routes and addresses are worked out first, to keep the team's turn at the window short.
    const Route* own = shared.routes[role.team][ring.held()] + 2 * lane_quarter();
    f32x2* totals[2 * kRowTiles];
    float weights[2 * kRowTiles];
    bool exists[2 * kRowTiles];
#pragma unroll
    for (u32 i = 0; i < 2 * kRowTiles; ++i) {
      const u32x4 two = load<u32x4>(own + i / 2 * kTileRows);
      const u32 token = two[i % 2 * 2] - 1 - first_token();
      const u32 row = i / 2 * kTileRows + 2 * lane_quarter() + i % 2;
      exists[i] = token < kMostTokens && (i / 2 + 2 < kRowTiles || row < m_tile.rows);
      totals[i] = &shared.window.at(token, role.warpgroup, panel_row());
      weights[i] = bit_cast<float>(two[i % 2 * 2 + 1]);
    }
    ring.release();

    // An M tile's tokens all differ, so several totals can be read before the first is written.
    in_turn(shared, index, [&] {
      constexpr u32 kAtOnce = 6;
#pragma unroll
      for (u32 begin = 0; begin < 2 * kRowTiles; begin += kAtOnce) {
        f32x2 updated[kAtOnce];
#pragma unroll
        for (u32 i = begin; i < smaller(begin + kAtOnce, 2 * kRowTiles); ++i) {
          f32x2 product = {acc[i / 2][i % 2], acc[i / 2][2 + i % 2]};
          if constexpr (kProblem.bias) product += bias;
          updated[i - begin] = exists[i] ? load<f32x2>(totals[i]) : 0;
          updated[i - begin] += weights[i] * product;
        }
#pragma unroll
        for (u32 i = begin; i < smaller(begin + kAtOnce, 2 * kRowTiles); ++i) {
          if (exists[i]) store(totals[i], updated[i - begin]);
        }
      }
    });
  }

  // Runs `action` for M tile `index`, once another team has run it for the M tile before.
  template <class Action>
  static WS_DEVICE void in_turn(Shared& shared, u32 index, Action action) {
    constexpr u32 kTeams = kTiling.teams;
    if (kTeams > 1 && index > 0) shared.added[(index - 1) % kTeams].wait((index - 1) / kTeams);
    sync_wave();
    action();
    if (kTeams > 1) shared.added[index % kTeams].arrive();
  }
};

}  // namespace ws::moe
