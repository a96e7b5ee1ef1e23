// How a wave copies the codes of its own weights to LDS, whatever their format.
#pragma once

#include "../tiling.hpp"

namespace ws::matmul {

constexpr int kHalfRows = kTileRows / 2;

// The 16-byte chunks in a row's K step.
template <Format kFormat>
constexpr int kRowChunks = kStepBlocks * kStepChunks<kFormat>;

// Whether the output leaves by way of LDS.
template <class S>
constexpr bool kStagesOutput = requires { requires S::kStaged; };

// The column of a column tile that is row 8 half + `row` of a wgmma's A. Where lanes store the
// output themselves, the order is that which leaves each with four neighbouring columns.
template <class S>
WS_DEVICE u32 tile_col(u32 half, u32 row = lane_row()) {
  return kStagesOutput<S> ? half * kHalfRows + row : row / 2 * 4 + 2 * half + row % 2;
}

// As `held`, but ptxas cannot see through it either.
WS_DEVICE u32 held_for_good(u32 value) { return shuffle(value, lane_index()); }

// For a block of a K tile that starts within K.
template <class S>
WS_DEVICE bool is_within_k(u32 block) {
  return S::kBlocks % S::kKTileBlocks == 0 || block < S::kBlocks;
}

// One wave's weights for one K tile. Each format defines it, with a member `codes`.
template <class S>
struct WeightStage;

template <class S>
using WeightCodes = u32x4[S::kColTiles][S::kSteps * kRowChunks<S::kB> * kTileRows];

// One wave's columns of a weight matrix of `rows` rows, which must be under 2 GiB. Tiles past its
// end repeat the last one, and blocks past the end of K are zero.
//
// The main loops are bound by their count of instructions, so a lane's addresses are worked out
// once, and held. A format's reader does that in `aim_copies` and `aim_reads`, which are separate
// so that nothing needless delays the first copy.
template <class S, Layout kLayout>
class Columns {
  static constexpr bool kShuffled = kLayout == Layout::shuffled;
  static constexpr bool kFp4 = S::kB == Format::mxfp4;
  static constexpr int kChunks = S::kSteps * kRowChunks<S::kB>;

  // What one copy instruction covers, so that neighbouring lanes take neighbouring bytes.
  static constexpr int kCopyChunks = kShuffled ? 2 : smaller(kChunks, kWaveLanes);
  static constexpr int kCopyRows = kWaveLanes / kCopyChunks;

 public:
  WS_DEVICE Columns(const u8* codes, u32 rows, u32 first_row)
      : codes_(codes), last_tile_(rows - kTileRows), first_row_(first_row) {}

  // The reader must be aimed again.
  WS_DEVICE void move_to(u32 first_row) { first_row_ = first_row; }

  WS_DEVICE void aim_copies() {
    target_ = held_for_good(place(own_row(), own_chunk()));
#pragma unroll
    for (int tile = 0; tile < S::kColTiles; ++tile) {
      const u32 own = offset(own_row(), S::slice() * kChunks + own_chunk());
      sources_[tile] = held(codes_ + (tile_row(tile) * kMatrixChunks * kBlockBytes + own));
    }
  }

 protected:
  WS_DEVICE void copy_codes(u32 k_tile, WeightCodes<S>& codes) const {
#pragma unroll
    for (int tile = 0; tile < S::kColTiles; ++tile) {
      const u8* own = sources_[tile] + u64(k_tile) * offset(0, S::kSlices * kChunks);
#pragma unroll
      for (int n = 0; n < kChunks * kTileRows / kWaveLanes; ++n) {
        const u32 row = n * kCopyRows % kTileRows, chunk = n * kCopyRows / kTileRows * kCopyChunks;
        const u32 block = first_block(k_tile) + (own_chunk() + chunk) / kStepChunks<S::kB>;
        copy_chunk_or_zeros(beyond(codes[tile], target_, row, chunk), own + offset(row, chunk),
                            is_within_k<S>(block));
      }
    }
  }

  // The byte of a column tile's stage at which a row's chunk lies. Lines of 128 bytes stay whole,
  // as scattering one makes its copy over twice as slow. Within them, chunks are swizzled so that
  // the eight lanes that read together have no bank conflict.
  static constexpr WS_DEVICE u32 place(u32 row, u32 chunk) {
    const u32 spread = row ^ (row / kHalfRows * 2);
    if (kShuffled) return 16 * (chunk * kTileRows + (kFp4 ? row ^ (chunk % 4 * 2) : spread));
    return 16 * (row * kChunks + (chunk ^ (kFp4 ? row % 2 * 4 % kChunks : spread % 8)));
  }

  // `own` is place(r, c), and this finds place(r + row, c + chunk). Neither sum may carry.
  template <class Chunk>
  static WS_DEVICE Chunk* beyond(Chunk* tile, u32 own, u32 row, u32 chunk) {
    const u32 step = place(row, chunk);
    return (Chunk*)((const u8*)tile + (own ^ (step % 128)) + step / 128 * 128);
  }

  WS_DEVICE u32 tile_row(u32 tile) const {
    return smaller(first_row_ + tile * kTileRows, last_tile_);
  }

  // Of this wave's slice of a K tile.
  static WS_DEVICE u32 first_block(u32 k_tile) {
    return k_tile * S::kKTileBlocks + S::slice() * S::kSteps * kStepBlocks;
  }

 private:
  static constexpr u32 kMatrixChunks = S::kBlocks * kStepChunks<S::kB>;

  static WS_DEVICE u32 own_row() {
    return kShuffled ? lane_index() % kCopyRows : lane_index() / kCopyChunks;
  }
  static WS_DEVICE u32 own_chunk() {
    return kShuffled ? lane_index() / kCopyRows : lane_index() % kCopyChunks;
  }

  // Every format's chunks lie as MXFP4's blocks do.
  static constexpr WS_DEVICE u32 offset(u32 row, u32 chunk) {
    return quant::code_offset<kLayout, kMatrixChunks>(row, chunk);
  }

  const u8* codes_;
  u32 last_tile_, first_row_;
  const u8* sources_[S::kColTiles];
  u32 target_;
};

}  // namespace ws::matmul
