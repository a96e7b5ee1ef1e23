// The activations in global memory: x, which gate_up reads, and h, which it writes for down.
#pragma once

#include "../problem.hpp"
#include "tiling.hpp"

namespace ws::moe {

constexpr u32 kLineBytes = 128;

// The chunks, of 16 bytes, that a block of activations takes.
template <Problem kProblem, Dtype kDtype = kProblem.a_dtype>
constexpr u32 kBlockChunks =
    kDtype == Dtype::bf16 || kDtype == Dtype::fp16 ? kBlockElems<kProblem> / 8
    : kDtype == Dtype::mxfp8                       ? 2
                                                   : 1;

// Of a row tile in a K tile, a lane holds blocks lane_quarter() and lane_quarter() + 4 of row
// lane_row(). Each of their chunks is the operand of one MFMA.
template <Problem kProblem>
constexpr int kLaneChunks = 2 * kBlockChunks<kProblem>;

// An MFMA wants MXFP8 in another order: a lane has chunks lane_quarter() and lane_quarter() + 4 of
// each K step, whatever blocks they belong to. This finds what stands for a block's chunk there.
WS_DEVICE u32 mxfp8_chunk(u32 block, u32 chunk) { return block / 4 * 8 + chunk * 4 + block % 4; }

// One of a lane's chunks. `scales` has a byte for each of its blocks, or the K tile's one float.
struct Operand {
  u32x4 chunk;
  u32 scales;
};

// An accumulator covers half a panel. This is the first of a lane's four columns in it.
WS_DEVICE u32 lane_column(u32 half) { return 16 * half + 4 * lane_quarter(); }

// Rounds both halves, and trades them so that a lane has the octet at `octet_column()`.
template <Problem kProblem>
WS_DEVICE u32x4 octet_of(f32x4 first, f32x4 second) {
  using H = Floats<kProblem.h_dtype()>;
  return as_bf16<kProblem, kProblem.h_dtype()>(pair_results(H::pack(first), H::pack(second)));
}

WS_DEVICE u32 octet_column() { return paired_first_row(); }

// A row's scales in a K tile: eight bytes, with each lane's two side by side.
template <Dtype kDtype>
struct RowScales {
  using All = u32x2;
  using Lane = u16;
  using One = u8;
  static constexpr u32 kElems = quant::kBlockElems;  // Under one scale.

  // In bytes. A lane's begin at position(lane_quarter()).
  static WS_DEVICE u32 position(u32 block) { return block % 4 * 2 + block / 4 % 2; }
};

// Scales lie as [K tile][row], so that neighbouring rows share a cache line.
template <Problem kProblem, u32 kBlocks>
class TileScales {
  using Row = RowScales<kProblem.a_dtype>;

 public:
  static constexpr u32 kRowBytes = sizeof(typename Row::All);

  WS_DEVICE TileScales(const u8* data, u32 rows)
      : rows_(rows), buffer_(data, ceil_div(kBlocks, kKTileBlocks) * rows * kRowBytes) {}

  template <class T>
  WS_DEVICE T load(u32 offset, u32 k_tile) const {
    return buffer_.load<T>(offset, k_tile * rows_ * kRowBytes);
  }

  WS_DEVICE Buffer part(u32 k_tile, u32 first_row, u32 rows) const {
    return buffer_.part((k_tile * rows_ + first_row) * kRowBytes, rows * kRowBytes);
  }

  // Stores the scale of the octet at `column` of the row at `offset`, if it is that scale's first.
  // The row's last block also zeroes the rest of its K tile.
  WS_DEVICE void store(u32 offset, u32 column, u32 scale) const {
    if (column % Row::kElems > 0) return;
    put(offset, column / kBlockElems<kProblem>, scale);
    if (column < (kBlocks - 1) * kBlockElems<kProblem>) return;
#pragma unroll
    for (u32 padding = kBlocks; padding % kKTileBlocks; ++padding) put(offset, padding, 0);
  }

 private:
  WS_DEVICE void put(u32 offset, u32 block, typename Row::One scale) const {
    const u32 k_tile = block / kKTileBlocks;
    buffer_.store(offset + k_tile * rows_ * kRowBytes + Row::position(block), scale);
  }

  u32 rows_;
  Buffer buffer_;
};

// Offsets of a row's first value and first scale.
struct RowOffsets {
  u32 values = kOutOfBounds;
  u32 scales = kOutOfBounds;
};

// x is gathered by token, so it lies row by row, and a row's K tile is whole cache lines. Loads
// give zeros for a row that does not exist, and past the end of K.
template <Problem kProblem, Dtype kDtype>
class Inputs {
  static constexpr bool kQuantized = kDtype != Dtype::bf16 && kDtype != Dtype::fp16;
  static constexpr u32 kBlocks = kProblem.live_hidden() / kBlockElems<kProblem>;
  using Scales = TileScales<kProblem, kBlocks>;

 public:
  static constexpr bool kInScratch = kQuantized || kDtype != kProblem.x_dtype;
  static constexpr Dtype kValues = kDtype;
  static constexpr u32 kChunks = kBlockChunks<kProblem, kDtype>;
  static constexpr u32 kRowBytes = kBlocks * kChunks * sizeof(u32x4);
  static constexpr u32 kKTileBytes = kKTileBlocks * kChunks * sizeof(u32x4);
  static constexpr u32 kKTiles = ceil_div(kBlocks, kKTileBlocks);

  // Only unquantised rows can have a stride of their own.
  WS_DEVICE Inputs(const u8* values, const u8* scales, u32 rows, u32 row_bytes = kRowBytes)
      : row_bytes_(kQuantized ? kRowBytes : row_bytes),
        values_(values, (rows - 1) * row_bytes_ + kRowBytes),
        scales_(scales, rows) {}

  WS_DEVICE RowOffsets locate(u32 row, bool exists = true) const {
    return exists ? RowOffsets{row * row_bytes_, row * Scales::kRowBytes} : RowOffsets{};
  }

  // One chunk of a block, which counts from the start of `k_tile`. All lanes pass the same K tile.
  WS_DEVICE u32x4 fetch(RowOffsets row, u32 k_tile, u32 block, u32 chunk) const {
    if constexpr (kDtype == Dtype::mxfp8) {
      const u32 index = mxfp8_chunk(block, chunk);
      block = index / kChunks, chunk = index % kChunks;
    }
    const bool exists = kBlocks % kKTileBlocks == 0 || k_tile * kKTileBlocks + block < kBlocks;
    const u32 start = (exists ? row.values : kOutOfBounds) + block * kChunks * sizeof(u32x4);
    return values_.load<u32x4>(start + chunk * sizeof(u32x4), k_tile * kKTileBytes);
  }

  // A row's scales in one K tile, from byte `first`.
  template <class T>
  WS_DEVICE T fetch_scales(RowOffsets row, u32 k_tile, u32 first = 0) const {
    return kQuantized ? scales_.template load<T>(row.scales + first, k_tile) : T{};
  }

  // Stores the octet at `column`.
  template <class Codes>
  WS_DEVICE void store(RowOffsets row, u32 column, quant::Quantized<Codes> quantized) const {
    // Write-through overlaps the sort. A write-back at the launch's end would not.
    values_.store<Cache::kCoherent>(row.values + column / (8 / sizeof(Codes)), quantized.codes);
    scales_.store(row.scales, column, quantized.scale);
  }

  WS_DEVICE void store(RowOffsets row, u32 column, u32x4 values) const {
    values_.store<Cache::kCoherent>(row.values + 2 * column, values);
  }

 private:
  u32 row_bytes_;
  Buffer values_;
  Scales scales_;
};

// h is read a row tile at a time, so it lies as [K step][chunk of a block][row][block of the step],
// which makes a wave's load contiguous. The last two axes are a *plane*. Where K ends part way
// through a K step, that step's planes have fewer than four blocks to a row.
template <Problem kProblem>
class Intermediates {
 public:
  static constexpr u32 kBlocks = kProblem.live_intermediate() / kBlockElems<kProblem>;
  static constexpr u32 kChunks = kBlockChunks<kProblem>;
  static constexpr u32 kKTiles = ceil_div(kBlocks, kKTileBlocks);
  using Scales = TileScales<kProblem, kBlocks>;

  WS_DEVICE Intermediates(const u8* values, const u8* scales, u32 rows)
      : values_(values, rows * kBlocks * kChunks * sizeof(u32x4)),
        rows_(rows),
        scales_(scales, rows) {}

  // An M tile's part of a plane, or of a K tile's scales. Past its rows or K's end, loads give 0.
  struct Strip {
    Buffer rows;
    u32 own, tile_bytes;  // The lane's offset in the first row tile, and the stride of row tiles.

    template <class T>
    WS_DEVICE T fetch(int tile) const {
      return rows.load<T>(own + tile * tile_bytes);
    }

    // Prefetches the strip's n-th cache line, if it has so many, by loading a word of it.
    WS_DEVICE u32 touch(u32 n) const {
      const u32 offset = n * kLineBytes, last = rows.bytes() - sizeof(u32);
      return rows.load<u32>(offset < last + kLineBytes ? smaller(offset, last) : kOutOfBounds);
    }
  };

  WS_DEVICE Strip chunks(const MTile& m_tile, u32 k_tile, u32 lane_chunk) const {
    const u32 k_step = 2 * k_tile + lane_chunk / kChunks;
    const u32 start = lane_quarter() * sizeof(u32x4),
              pitch = pitch_of(k_step, lane_chunk % kChunks);
    return {values_.part(offset_of(k_step, lane_chunk % kChunks, m_tile.first_row),
                         m_tile.rows * pitch),
            opaque(start < pitch ? lane_row() * pitch + start : kOutOfBounds), kTileRows * pitch};
  }

  WS_DEVICE Strip scales(const MTile& m_tile, u32 k_tile) const {
    const u32 own = RowScales<kProblem.a_dtype>::position(lane_quarter());
    return {scales_.part(k_tile, m_tile.first_row, m_tile.rows),
            opaque(lane_row() * Scales::kRowBytes + own), kTileRows * Scales::kRowBytes};
  }

  // Stores `data` from `byte` of one of a block's chunks.
  WS_DEVICE void store(u32 row, bool exists, u32 block, u32 chunk, u32 byte, auto data) const {
    const u32 start = offset_of(block / 4, chunk, row) + block % 4 * sizeof(u32x4);
    values_.store((exists ? start : kOutOfBounds) + byte, data);
  }

  WS_DEVICE void store_scale(u32 row, bool exists, u32 column, u32 scale) const {
    scales_.store(exists ? row * Scales::kRowBytes : kOutOfBounds, column, scale);
  }

 protected:
  static constexpr u32 kStepBytes = 4 * kChunks * sizeof(u32x4);

  // A row's bytes in a plane.
  static WS_DEVICE u32 pitch_of(u32 k_step, u32 chunk) {
    u32 blocks = kBlocks % kKTileBlocks == 0 ? 4 : kBlocks - smaller(4 * k_step, kBlocks);
    if (kProblem.a_dtype == Dtype::mxfp8) blocks = larger(2 * blocks, 4 * chunk) - 4 * chunk;
    return smaller(blocks, 4u) * sizeof(u32x4);
  }

  WS_DEVICE u32 offset_of(u32 k_step, u32 chunk, u32 row) const {
    const u32 plane = k_step * rows_ * kStepBytes + chunk * rows_ * pitch_of(k_step, 0);
    return plane + row * pitch_of(k_step, chunk);
  }

  Buffer values_;
  u32 rows_;
  Scales scales_;
};

}  // namespace ws::moe
