// The plan of one projection in one tier, and a thread's role under it.
//
// A *pair* of panels is the 64 rows of a wgmma, and a consumer warpgroup multiplies one or two
// pairs by an M tile. A *team* is the warpgroups that share an M tile, with the producer waves that
// copy their operands to the team's ring of stages in LDS. A workgroup's teams work on different M
// tiles.
#pragma once

#include "../problem.hpp"

namespace ws::moe {

// A K step has a block for each of the four lanes that share a row of weights.
constexpr u32 kStepBlocks = kStepElems / quant::kBlockElems;

// Named barriers. A crew has the one after its index, and ping-pong (mxfp4.hpp) the last two.
constexpr u32 kProducersBarrier = 12, kConsumersBarrier = 13;

struct Tiling {
  u32 rows;   // The most in an M tile.
  u32 waves;  // The consumers of all teams.
  u32 teams = 1;
  u32 pairs = 1;  // Of a warpgroup.
  u32 steps;      // K steps in a K tile: one or two.
  u32 depth;      // Stages in a ring.
  u32 lds_bytes;

  constexpr u32 warpgroups() const { return waves / kWarpgroupWaves / teams; }  // In a team.
  constexpr u32 team_pairs() const { return warpgroups() * pairs; }
  constexpr u32 row_tiles() const { return rows / kTileRows; }
  constexpr u32 team_consumers() const { return warpgroups() * kWarpgroupThreads; }
  constexpr u32 consumer_threads() const { return teams * team_consumers(); }
  constexpr u32 team_producers() const { return kWarpgroupWaves / teams * kWaveLanes; }
  constexpr u32 threads() const { return consumer_threads() + teams * team_producers(); }

  // The producers of a lone team keep kProducerRegisters, and its consumers share the rest.
  constexpr bool moves_registers() const { return teams == 1 && warpgroups() > 1; }
  constexpr u32 consumer_registers() const {
    const u32 at_launch = 65536 / threads() / 8 * 8;
    return at_launch + (at_launch - kProducerRegisters) / warpgroups() / 8 * 8;
  }
};

struct KTiles {
  u32 begin, end;
};

// A thread's place in its workgroup.
template <Tiling kTiling>
struct Role {
  u32 wave;  // In the workgroup.
  bool produces;
  u32 team;
  u32 warpgroup;  // In the team.
  u32 thread;     // Among the team's producers, or in the warpgroup.

  WS_DEVICE Role() {
    wave = read_lane(wave_index(), 0);  // Tells the compiler that the lanes agree.
    const u32 first = wave * kWaveLanes;
    produces = first >= kTiling.consumer_threads();
    team = produces ? (first - kTiling.consumer_threads()) / kTiling.team_producers()
                    : first / kTiling.team_consumers();
    warpgroup = wave / kWarpgroupWaves % kTiling.warpgroups();
    thread = thread_index() % (produces ? kTiling.team_producers() : kWarpgroupThreads);
  }
};

// The row of weights that a consumer lane widens, in each of its warpgroup's panels.
WS_DEVICE u32 panel_row() { return thread_index() % kWarpgroupThreads / 4; }

}  // namespace ws::moe
