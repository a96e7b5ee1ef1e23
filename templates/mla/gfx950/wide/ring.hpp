// The wide main loop's ring of four stages: one for PV, one for QK, and two on their way.
//
// The PV waves fill it. Each takes a subtile, or half of its pieces where a tile has only two. A
// copy comes in steps, so that the wave can issue MFMAs between them.
#pragma once

#include "../producer.hpp"

namespace ws::mla {

template <class S, KvLayout kLayout>
struct TileRing : Producer<S, kLayout> {
  using Base = Producer<S, kLayout>;
  static constexpr int kTileSubtiles = S::kTileTokens / kSubtileTokens;
  static constexpr int kPieces = Base::Tokens::kPieces * kTileSubtiles / kSubtiles;  // A wave's.
  static constexpr int kLoads = kPieces + (kLayout == kPaged);

  KvTile<S>* const stages;
  PageTable<S>& pages;

  // A wave's part of one tile.
  struct Copy {
    u8* place;
    const u8* source;  // Each lane's own.

    template <int kFirst, int kEnd>
    WS_DEVICE void issue() const {
      constexpr int kPlace = kFirst * kSubtileTokens * kPieceBytes;
      if constexpr (kFirst < kEnd) {
        copy_global_to_shared<kChunkBytes, Cache::kKeep, kEnd - kFirst, kPieceBytes>(
            place + kPlace, source, kFirst * kPieceBytes);
      }
    }
  };

  WS_DEVICE KvTile<S>& operator[](u32 tile) const { return stages[tile % S::kStages]; }

  // Of the lane's token. The stage's previous tile must have arrived, and with it the page indices.
  WS_DEVICE u32 page(u32 tile) const {
    if constexpr (kLayout == kPaged) return own_pages(tile).next[Base::token() % kSubtileTokens];
    return this->segment.request.first_page + this->position(tile) / S::kPageSize;
  }

  WS_DEVICE SubtilePages& own_pages(u32 tile) const {
    return pages[tile % S::kStages][Base::own_subtile()];
  }

  WS_DEVICE Copy begin_copy(u32 tile, u32 page) const {
    if constexpr (kLayout == kPaged) {
      pin(page);  // It must have been read before the next ones are copied over it.
      this->note_page(own_pages(tile), tile, page);
    }
    const u32 wave = Base::own_subtile(), length = this->segment.request.length;
    const u32 piece = wave / kTileSubtiles * kPieces;
    const u8* token = Slot<S>(this->cache, page, this->position(tile), length).data;
    return {(*this)[tile].tokens[wave % kTileSubtiles].pieces[piece][0][0],
            token + (piece * kPieceBytes + Base::chunk() * kChunkBytes)};
  }

  // All steps at once, if the segment has this tile.
  WS_DEVICE void load(int tile) const {
    if (tile > 0 && tile >= this->segment.tiles) return;
    begin_copy(tile, page(tile)).template issue<0, kPieces>();
  }

  // The next tile must be the last that has been loaded.
  WS_DEVICE void wait(int tile) const { wait_for_stage<kLoads, 1>(this->segment.tiles - 1 - tile); }

  // For a QK wave: the position of token `first` + lane % 32, which tells whether it is a hole.
  WS_DEVICE int position_in(u32 tile, u32 first) const {
    if constexpr (kLayout == kContiguous) return 0;
    const u32 subtile = first / kSubtileTokens + lane_quarter() % 2;
    return pages[tile % S::kStages][subtile].positions[lane_row()];
  }
};

}  // namespace ws::mla
