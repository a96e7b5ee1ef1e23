// How wgmma's operands lie in LDS: 64 tokens or rows of 16-bit values, in *slabs* of 64 channels.
#pragma once

#include "../../problem.hpp"

namespace ws::mla::wide {

constexpr int kSlabChannels = 64, kSlabChunks = 8;
constexpr int kSlabTiles = 8;  // The SwizzledTiles of a slab.
constexpr int kWgmmaK = 16, kSlabSteps = kSlabChannels / kWgmmaK;
constexpr int kPvSteps = kTileTokens / kWgmmaK;

// Of a chunk in its slab, in chunks.
constexpr u32 chunk_offset(u32 row, u32 chunk) { return row * kSlabChunks + (chunk ^ row % 8); }

template <int kChannels>
struct Tile {
  static constexpr int kSlabs = kChannels / kSlabChannels;

  SwizzledTile slabs[kSlabs][kSlabTiles];

  WS_DEVICE u32x4* at(u32 slab, u32 offset) {
    return reinterpret_cast<u32x4*>(slabs[slab]) + offset;
  }

  WS_DEVICE TileDescriptor descriptor() const { return TileDescriptor(slabs[0]); }
};

}  // namespace ws::mla::wide
