// Activations lie in LDS in the format that the MFMA reads.
#pragma once

#include "../../quantizer.hpp"
#include "weights.hpp"

namespace ws::matmul {

// One K tile of a workgroup's rows. Reads and writes are free of bank conflicts.
//
// Each address is spelled as the lane's base plus a constant, which folds into the instruction.
// Otherwise the compiler would keep every one in a register.
template <class S>
struct Stage {
  static constexpr bool kMx = kIsMx<S::kA>;
  static constexpr bool kQuads = kMx && S::kRowTiles % 2 == 0 && S::kSteps % 2 == 0;
  static constexpr int kRowChunks = S::kKTileBlocks * kStepChunks<S::kA>;
  static constexpr int kPitch = kRowChunks + 2;  // The padding spreads rows over the banks.
  static constexpr int kScalePitch = S::kA < Format::bf16 ? 4 * (S::kSlices * S::kSteps | 1) : 0;
  using Fetched = Fragments<S::kRowTiles, S::kSteps, kQuads, S::kA>;
  static_assert(!kMx || S::kKTileBlocks % 8 == 0, "a K tile is whole tiles of shuffled scales");

  u8 scales[kMx ? ceil_div(S::kRows, 32) * S::kKTileBlocks / 8 * (256 + 4)
                : S::kRows * kScalePitch];
  u32x4 codes[S::kRows * kPitch];

  // MX scales have the shuffled layout, with rows swapped in half the blocks and a dword between
  // its tiles. Others take a dword each, row by row.
  static WS_DEVICE u32 scale_offset(u32 row, u32 block) {
    if (!kMx) return row * kScalePitch + block / kStepBlocks * 4;
    const u32 tile = row / 32 * (S::kKTileBlocks / 8) + block / 8;
    return quant::shuffled_scale_offset(row ^ (block & 2), block, S::kKTileBlocks) + 4 * tile;
  }

  template <bool kFour = false>
  WS_DEVICE void put_scale(u32 row, u32 block, u32 bits) {
    u8* place = scales + scale_offset(row, block);
    kFour || !kMx ? store(place, bits) : store(place, u8(bits));
  }

  // The part of a block that the ThreadMap `Items` gives this thread, once quantised.
  template <class Items, class Codes>
  WS_DEVICE void put(int pass, quant::Quantized<Codes> part) {
    constexpr int kChunkLanes = sizeof(u32x4) / sizeof(Codes);
    auto* parts = reinterpret_cast<Codes*>(codes);
    store(Items::template in<kPitch * kChunkLanes>(parts, pass), part.codes);
    put_scale(Items::row(pass), Items::column(pass) / (kChunkLanes * Fetched::kChunks), part.scale);
  }

  // Some steps of this wave's slice of one row tile. With fewer than 16 rows, lanes repeat them.
  WS_DEVICE void read(int tile, Fetched& fetched, int first = 0, int end = S::kSteps) const {
    const u32 own_row = lane_row() % S::kRows;
    // Unlike S::slice(), this can be hoisted out of the loop.
    const u32 first_block = thread_index() / kWaveLanes % S::kSlices * S::kSteps * kStepBlocks;
    const u32x4* own_codes =
        codes + (own_row * kPitch + (first_block * Fetched::kChunks + lane_block()));
    const u8* own_scales = scales + scale_offset(own_row, first_block + lane_block());
#pragma unroll
    for (int step = first; step < end; ++step) {
      const int row = tile * kTileRows, block = step * kStepBlocks;
      const u8* scale = own_scales + scale_offset(row, block);
      if (Fetched::scale_byte(tile, step) == 0) {
        fetched.scales[tile][step] = kQuads || !kMx ? load<u32>(scale) : *scale;
      } else {
        fetched.scales[tile][step] = fetched.scales[tile & ~1][step & ~1];
      }
      fetched.fill(tile, step, [&](int chunk) {
        return own_codes[row * kPitch + block * Fetched::kChunks + chunk];
      });
    }
  }
};

}  // namespace ws::matmul
