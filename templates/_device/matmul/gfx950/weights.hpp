// Weights go from memory straight into the registers that the MFMA reads: no two waves share any.
#pragma once

#include "../../loops.hpp"
#include "../scales.hpp"

namespace ws::matmul {

// A lane's operands for some tiles and K steps. Its chunk c of a step is chunk 4c + lane_block() of
// its row's. With kQuads, four operands share a scale register.
template <int kTiles, int kSteps, bool kQuads, Format kFormat = Format::mxfp4>
struct Fragments {
  static constexpr int kChunks = kStepChunks<kFormat>;

  Vector<u32, 4 * kChunks> codes[kTiles][kSteps];
  u32 scales[kTiles][kSteps];

  static constexpr int scale_byte(int tile, int step) {
    return kQuads ? tile % 2 + step % 2 * 2 : 0;
  }

  template <class ChunkAt>
  WS_DEVICE void fill(int tile, int step, ChunkAt chunk_at) {
    u32x4 chunks[kChunks];
#pragma unroll
    for (int n = 0; n < kChunks; ++n) chunks[n] = chunk_at(4 * n);
    codes[tile][step] = bit_cast_array<Vector<u32, 4 * kChunks>>(chunks);
  }
};

WS_DEVICE Buffer emptied_unless(bool wanted, const Buffer& buffer) {
  return buffer.part(0, wanted ? buffer.bytes() : 0);
}

// Reads one wave's columns from a weight matrix of `rows` rows, which must be under 2 GiB. Columns
// past its end, and blocks past the end of K, are zero. `S` is a WaveShape.
//
// The wave's tiles form kRuns equal runs of neighbours, the first from `first_row` and each next
// one `run_stride` rows on. A run must start at a multiple of the largest power of two, up to 128,
// that divides its rows.
template <class S, Layout kLayout, Cache kCache, int kRuns>
class WeightReader {
  static constexpr int kScaleRows = kIsMx<S::kB> ? 1 : 128;
  using MatrixScales = Scales<kLayout, S::kRowBlocks, S::kB, kScaleRows>;
  static constexpr int kRunTiles = S::kColTiles / kRuns;
  static constexpr int kChunks = kStepChunks<S::kB>;
  static constexpr int kCount = S::kColTiles * S::kSteps;  // Of operands in a K tile.
  static constexpr bool kQuads = MatrixScales::kLayout == Layout::shuffled && S::kBlocks % 8 == 0 &&
                                 kRunTiles % 2 == 0 && S::kSteps % 2 == 0;
  // The neighbouring tiles whose scales come in one load.
  static constexpr int kSharing = kIsMx<S::kB> ? 1 + kQuads : smaller(kRunTiles & -kRunTiles, 8);

 public:
  using Fetched = Fragments<S::kColTiles, S::kSteps, kQuads, S::kB>;

  WS_DEVICE WeightReader(const u8* codes, const MatrixScales& scales, u32 rows, u32 first_row,
                         u32 run_stride = 0)
      : codes_(codes, code_offset(rows, 0)),
        scales_(scales),
        first_row_(first_row),
        run_stride_(run_stride) {}

  // Unless `wanted`, a reader that gets zeros and moves nothing. Its loads need no branch.
  WS_DEVICE WeightReader only_if(bool wanted) const {
    WeightReader reader = *this;
    reader.codes_ = emptied_unless(wanted, codes_);
    reader.scales_.buffer = emptied_unless(wanted, scales_.buffer);
    return reader;
  }

  WS_DEVICE Fetched fetch(u32 k_tile) const {
    Fetched fetched;
    fetch_part(k_tile, 0, 1, fetched);
    return fetched;
  }

  // One of `parts` about equal parts of a K tile. The numbers must fold to constants.
  WS_DEVICE void fetch_part(u32 k_tile, int part, int parts, Fetched& fetched) const {
    const u32 first_block = k_tile * S::kKTileBlocks + slice_ * S::kSteps * kStepBlocks;
#pragma unroll
    for (int index = 0; index < kCount; ++index) {
      if (index * parts / kCount != part) continue;
      // In the order of their use, unless the scales of two steps come together.
      const int tile = kIsMx<S::kB> ? index / S::kSteps : index % S::kColTiles;
      const int step = kIsMx<S::kB> ? index % S::kSteps : index / S::kColTiles;
      const u32 row = first_row_ + tile / kRunTiles * run_stride_ + tile % kRunTiles * kTileRows;
      const u32 code = code_offset(row, 0) + code_offset(lane_row(), lane_block());
      const u32 scale = scales_.offset(row, 0) + scales_.offset(lane_row(), lane_block());
      const u32 block = first_block + step * kStepBlocks;
      fetched.fill(tile, step, [&](u32 chunk) {
        const u32 offset = S::clip(block + (chunk + lane_block()) / kChunks, code);
        return codes_.load<u32x4, kCache>(offset + code_offset(0, chunk),
                                          code_offset(0, block * kChunks));
      });
      if constexpr (!MatrixScales::kExist) continue;
      const int first_tile = tile - tile % kSharing, first_step = step & ~int(kQuads);
      fetched.scales[tile][step] =
          tile == first_tile && step == first_step
              ? scales_.template load<kQuads>(S::clip(block + lane_block(), scale), block)
              : fetched.scales[first_tile][first_step];
    }
  }

  // In parts that keep their order, or the compiler would issue all the scales' loads last.
  WS_DEVICE void fetch_in_order(u32 k_tile, Fetched& fetched, int parts = kCount) const {
#pragma unroll
    for (int part = 0; part < parts; ++part) {
      fetch_part(k_tile, part, parts, fetched);
      keep_order();
    }
  }

 private:
  static WS_DEVICE u32 code_offset(u32 row, u32 chunk) {
    return quant::code_offset<kLayout, S::kRowBlocks * kChunks>(row, chunk);
  }

  Buffer codes_;
  MatrixScales scales_;
  u32 first_row_;
  u32 run_stride_;
  u32 slice_ = S::slice();
};

}  // namespace ws::matmul
