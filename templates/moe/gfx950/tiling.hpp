// The plan of one projection in one tier.
#pragma once

#include "../problem.hpp"

namespace ws::moe {

// A K tile is one cache line of each row of weights. Of MXFP4 that is 256 elements: two K steps,
// and one tile of shuffled scales. With FP8 weights, activations move as MXFP4 of twice the K
// would. A "block" in this folder is then a chunk of 16 elements, and a "K step" half of the 128 in
// a K tile.
constexpr u32 kKTileBlocks = quant::kScaleTileBlocks;

template <Problem kProblem>
constexpr u32 kBlockElems = quant::kBlockElems / (kProblem.w_dtype == Dtype::mxfp4 ? 1 : 2);

struct Tiling {
  u32 rows;  // The most in an M tile.
  u32 waves;
  u32 depth = 2;          // K tiles that each wave keeps in flight. A windowed down has no choice.
  u32 producers = 0;      // Of the waves, those that only bring rows to LDS.
  u32 window_tokens = 0;  // The most, in a windowed down projection.
  u32 lds_bytes;

  constexpr u32 threads() const { return waves * kWaveLanes; }

  // With tall M tiles, the down projection reads several times more of h than of its weights.
  constexpr bool has_tall_tiles() const { return rows > kMostShortRows; }
};

// Calls `body` with each tile of kRows rows that holds some of `rows`, and always with the first.
template <int kTiles, u32 kRows = kTileRows, int kTile = 0, class Body>
WS_DEVICE void for_row_tiles(u32 rows, Body body) {
  if constexpr (kTile == 0) rows = afresh(rows);
  [[clang::always_inline]] body(kTile);
  if constexpr (kTile + 1 < kTiles) {
    if (WS_LIKELY((kTile + 1) * kRows < rows)) for_row_tiles<kTiles, kRows, kTile + 1>(rows, body);
  }
}

// Joins the next `count` barriers of the workgroup, for a wave that has nothing to do between them.
WS_DEVICE void pass_barriers(u32 count) {
#pragma unroll 1
  for (; count > 0; --count) sync_workgroup();
}

// A TileList or a ListEntry that the whole wave reads, by scalar loads.
template <class T>
WS_DEVICE T load_record(const T* record) {
  const auto word = [&](int i) { return load_invariant(reinterpret_cast<const u32*>(record) + i); };
  return bit_cast<T>(u32x4{word(0), word(1), word(2), word(3)});
}

}  // namespace ws::moe
