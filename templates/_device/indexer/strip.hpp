// How a wave holds a *strip* of keys, one for each of its lanes, for the matrix cores.
#pragma once

#include "cache.hpp"

namespace ws::indexer {

// The strip has four *runs*. In each, the four lanes of a lane_row() share a key.
constexpr u32 kRuns = 4;

WS_DEVICE u32 key_in_strip(u32 run) { return run * (kWaveLanes / kRuns) + lane_row(); }

// Of its key in each run, a lane has chunks lane_quarter() and lane_quarter() + 4.
using Strip = u32x4[kRuns][2];

}  // namespace ws::indexer
