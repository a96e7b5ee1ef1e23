// When each wave of the down projection may add an M tile to the accumulators in LDS.
//
// Waves that share a copy of the accumulators must not add between the same two barriers. All run
// the same loop, so they start one barrier apart, and an M tile has at least as many barriers as a
// copy has waves. There is one after each K tile. If those are too few, more cut each K tile into
// *turns*, and while one wave adds, the others load and multiply.
//
// The M tiles that share a copy are thus added in the list's order.
#pragma once

#include "tiling.hpp"

namespace ws::moe {

template <u32 kWaves, u32 kKTiles>
class Turns {
 public:
  // The places in a K tile that get a barrier, in the order that they are needed. The last place
  // takes all that are left over.
  enum Place : u32 { kAfterKTile, kAfterAdding, kBeforeAdding, kAfterMfmas, kAfterWeights };

  // Wave w has M tiles w, w + kWaves, ..., and copy w % copies.
  WS_DEVICE Turns(u32 copies, u32 m_tiles)
      : turns_(ceil_div(quotient(kWaves - 1, copies) + 1, kKTiles)),
        rank_(quotient(wave_index(), copies)) {
    const u32 last = larger(m_tiles, 1u) - 1;  // The wave with this M tile is the last to finish.
    const u32 fewer = last / kWaves + 1 - (m_tiles + kWaves - 1 - wave_index()) / kWaves;
    left_ = fewer * kKTiles * turns_ + quotient(last % kWaves, copies) - rank_ + 1;
  }

  WS_DEVICE void start() const { pass_barriers(1 + rank_); }

  template <Place kPlace>
  WS_DEVICE void pass() const {
    if constexpr (kPlace == kAfterKTile) {
      sync_workgroup();
    } else if constexpr (kPlace < ceil_div(kWaves, kKTiles)) {
      const u32 turns = afresh(turns_);
      // Many turns are the slow case, so it is the one that runs without a taken branch.
      if (WS_UNLIKELY(turns <= kPlace)) return;
      kPlace == kAfterWeights ? pass_barriers(turns - kPlace) : sync_workgroup();
    }
  }

  // From this wave's last addition until every other wave has made its own.
  WS_DEVICE u32 barriers_left() const { return left_; }

 private:
  // dividend / divisor, by a ballot. For a dividend under kWaves that is quicker than dividing.
  static WS_DEVICE u32 quotient(u32 dividend, u32 divisor) {
    return count_lanes((lane_index() + 1) * divisor <= dividend);
  }

  u32 turns_;
  u32 rank_;  // Among the waves that share its copy.
  u32 left_;
};

}  // namespace ws::moe
