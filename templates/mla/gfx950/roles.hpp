// What each wave does. A KV tile is four *subtiles* of 16 tokens. The waves of a row group divide
// the subtiles between them for QK, and the channels for PV; the workgroup's last four also load.
//
// A lone row group may instead have *specialised* waves: four compute QK and the softmax, and four
// compute PV. Of eight waves the PV waves are also the producers; twelve have four that only load.
#pragma once

#include "../../_device/attention/gfx950/merge.hpp"
#include "../decode.hpp"

namespace ws::mla {

constexpr int kSubtileTokens = 16, kSubtiles = kTileTokens / kSubtileTokens;

template <class S, bool kQk, bool kPv>
struct InRole : S {
  static constexpr bool kComputesQk = kQk, kComputesPv = kPv;
};

template <class S>
WS_DEVICE bool is_producer() {
  if constexpr (!S::kSpecialised) return wave_index() >= S::kWaves - kSubtiles;
  else return S::kWaves > 8 ? !S::kComputesQk && !S::kComputesPv : S::kComputesPv;
}

// Each role gets its own copy of `body`, so that none holds another's registers.
template <class S>
WS_DEVICE u32 in_role(u32 role, auto body) {
  if (role == 0) return body(InRole<S, true, false>{});
  if (S::kWaves > 8 && role > 1) return body(InRole<S, false, false>{});
  return body(InRole<S, false, true>{});
}

}  // namespace ws::mla
