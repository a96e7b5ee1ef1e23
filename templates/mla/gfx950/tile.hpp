// How a KV tile lies in LDS. Keys and values are read from this one copy.
#pragma once

#include "roles.hpp"

namespace ws::mla {

constexpr int kPieceChunks = 4, kPieceBytes = kPieceChunks * kChunkBytes;

// Permutes the chunks inside a row's piece, so that neither the keys' nor the values' reads meet a
// bank conflict, but for a two-way one between the subtiles of MXFP4 values.
// Rows 4n to 4n + 3 are XORed with entry n of {0, 2, 3, 1}. It is its own inverse.
WS_DEVICE u32 swizzle(u32 row, u32 chunk) { return chunk ^ (0b01'11'10'00 >> row / 4 * 2 & 3); }

// Sixteen rows, cut into *pieces* of 64 bytes a row: four lanes copy a row's piece, so all of a
// lane's copies come from the same row.
template <int kRowBytes>
struct alignas(kChunkBytes) Subtile {
  static constexpr int kChunks = kRowBytes / kChunkBytes;
  static constexpr int kPieces = ceil_div(kChunks, kPieceChunks);

  u8 pieces[kPieces][kSubtileTokens][kPieceChunks][kChunkBytes];

  // The last piece may be short.
  static WS_DEVICE bool holds(int piece, u32 chunk) {
    return (piece + 1) * kPieceChunks <= kChunks || piece * kPieceChunks + chunk < kChunks;
  }

  static WS_DEVICE u32 offset(u32 row, u32 byte) {
    const u32 chunk = swizzle(row, byte / kChunkBytes % kPieceChunks);
    return (byte / kPieceBytes * kSubtileTokens + row) * kPieceBytes + chunk * kChunkBytes +
           byte % kChunkBytes;
  }

  WS_DEVICE u8* at(u32 row, u32 byte) {
    const u32 chunk = swizzle(row, byte / kChunkBytes % kPieceChunks);
    return &pieces[byte / kPieceBytes][row][chunk][byte % kChunkBytes];
  }
};

template <class S, bool = (S::kTokenScales > 0)>
struct KvTile {
  Subtile<S::kTokenBytes> tokens[S::kTileTokens / kSubtileTokens];
};

// An MXFP4 chunk is one block. Its scale takes a word, and is not swizzled.
template <class S>
struct KvTile<S, true> : KvTile<S, false> {
  u32 scales[kSubtiles][Subtile<S::kTokenBytes>::kPieces][kSubtileTokens][kPieceChunks];
};

}  // namespace ws::mla
