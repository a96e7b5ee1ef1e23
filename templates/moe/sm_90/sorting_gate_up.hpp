// gate_up with no `prepare` before it, for up to kTokens tokens.
//
// Before the main loop, each workgroup's producers sort the choices for it, while its consumers
// help to prepare x (shared_inputs.hpp). The main loop is then the same as after `prepare`.
#pragma once

#include "../bitset_sort.hpp"
#include "gate_up.hpp"
#include "shared_inputs.hpp"

namespace ws::moe {

template <Problem kProblem, Tiling kTiling, u32 kWorkgroups, u32 kTokens>
struct SortingGateUp : GateUpProjection<kProblem, kTiling> {
  static_assert(kTokens <= kWaveLanes);  // A set of tokens is one word.

  // Unless ptxas can tell that the lanes agree on `wave`, the kernel loses its uniform registers.
  struct Producers {
    static WS_DEVICE u32 thread() { return thread_index() - kTiling.consumer_threads(); }
    static WS_DEVICE u32 wave() { return read_lane(thread() / kWaveLanes, 0); }
    static WS_DEVICE void sync() { wait_at_barrier(kProducersBarrier, kWarpgroupThreads); }
  };

  using Sort = BitsetSort<kProblem, kTokens, kWarpgroupThreads, Producers>;
  using Runs = typename Sort::Runs;
  using X = SharedInputs<kProblem, kTiling.consumer_threads(), kWorkgroups, kTokens>;

  struct Lds {
    typename Sort::Shared sort;
    Runs runs[kWaveLanes];  // The main loop leaves no registers for them.
    Mbarrier sorted;
    typename X::Shared x;
  };

  using Gemm = Grouped<SortingGateUp, kTiling, kWorkgroups>;
  static constexpr u32 lds_bytes() { return sizeof(typename Gemm::Shared); }

  Choices choices;
  X x;
  u32 down_rows;
  TileList* down_list;
  Route* routes;

  WS_DEVICE void run() const { Gemm::run(*this); }

  struct RunPart : MTile {
    u32 earlier_rows;  // Of its run.
  };

  struct Schedule {
    const Runs& runs;

    WS_DEVICE u32 m_tiles() const { return runs.m_tiles(); }

    WS_DEVICE RunPart m_tile(u32 index) const {
      const ListEntry entry = runs.find(index);
      const MTile m_tile = m_tile_of(entry, index, kTiling.rows);
      return {m_tile, m_tile.first_row - entry.first_row};
    }
  };

  template <class OpenRings>
  WS_DEVICE Schedule schedule(const Role<kTiling>& role, OpenRings open_rings) const {
    Lds& lds = shared_memory<Lds>();
    Runs& runs = lds.runs[lane_index()];
    if (thread_index() == 0) lds.sorted.open(kWarpgroupThreads), lds.x.open();
    sync_workgroup();
    if (role.produces) {
      const Sort sort(choices, [&] { open_rings(Producers::thread() - kWaveLanes); });
      if (role.wave == kTiling.waves) runs = Runs(kTiling.rows);
      lds.sorted.arrive();
    } else {
      x.prepare(lds.x, choices.tokens, role.wave, [&] {
        if (role.wave == kTiling.waves - 1) write_for_down(lds.sorted, runs);
      });
    }
    lds.sorted.wait(0);
    sync_wave();
    return {runs};
  }

  template <class Producer, class Panels>
  WS_DEVICE void load(Producer& producer, const RunPart& m_tile, Panels panels,
                      KTiles k_tiles) const {
    const u32 token = member(Sort::set_of(m_tile.expert)[0], m_tile.earlier_rows + lane_index());
    const u32 token_plus_one = lane_index() < m_tile.rows ? token + 1 : 0;
    shared_memory<Lds>().x.wait();
    this->load_tokens(producer, x.prepared, m_tile, panels, k_tiles, [&](u32 row) {
      const u32 its = shuffle(token_plus_one, row);
      return row < kWaveLanes ? its : 0;
    });
  }

 private:
  // One wave of each workgroup calls this. The last workgroup writes the tile list, and those
  // before it the routes, since they have the least else to do.
  WS_DEVICE void write_for_down(const Mbarrier& sorted, const Runs& runs) const {
    static_assert(kTokens * kProblem.top_k <= (kWorkgroups - 1) * kWaveLanes);
    const Sort sort(choices);
    if (workgroup_x() == kWorkgroups - 1) {
      sorted.wait(0);
      sync_wave();
      sort.write_list(down_rows, down_list);
      fence_global();  // down reads the list before it waits for this launch.
      sync_wave();
      return allow_next_launch();
    }
    allow_next_launch();
    const u32 first = (kWorkgroups - 2 - workgroup_x()) * kWaveLanes;
    if (WS_LIKELY(first >= choices.count())) return;
    const Choice<kProblem> choice(choices, first + lane_index());
    sorted.wait(0);
    sync_wave();
    sort.write_route(runs, choice, first + lane_index(), routes);
  }

  // The token of a set that has `earlier` others before it, by bisection.
  static WS_DEVICE u32 member(u32 set, u32 earlier) {
    u32 token = 0;
#pragma unroll
    for (u32 bit = kWaveLanes / 2; bit > 0; bit /= 2) {
      if (count_bits(set << (kWaveLanes - bit - token)) <= earlier) token += bit;
    }
    return token;
  }
};

}  // namespace ws::moe
