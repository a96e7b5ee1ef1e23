// Copies KV tiles to LDS. The four producer waves take a subtile each, four lanes to a token.
#pragma once

#include "../slots.hpp"
#include "tile.hpp"

namespace ws::mla {

// What goes with one subtile of a stage. Page indices are themselves copied to LDS, kStages tiles
// ahead: to wait for an ordinary load, clang would drain the whole pipeline.
struct alignas(16) SubtilePages {
  u32 next[kSubtileTokens];       // Of the tokens that the stage will hold next.
  int positions[kSubtileTokens];  // In the tile, of those it holds. A hole's is past any end.
};

constexpr int kHolePosition = 1 << 30;

template <class S>
using PageTable = SubtilePages[S::kStages][kSubtiles];

template <class S, KvLayout kLayout>
struct Producer {
  using Tokens = Subtile<S::kTokenBytes>;
  // A wave's loads for each tile, which is what its waits count.
  static constexpr int kLoads =
      Tokens::kPieces * (S::kTokenScales > 0 ? 2 : 1) + (kLayout == kPaged);

  const KvCache& cache;
  const Segment<S>& segment;

  WS_DEVICE void request_pages(PageTable<S>& pages) const {
    if (kLayout == kContiguous || !is_producer<S>()) return;
    const u32 subtile = own_subtile();
#pragma unroll
    for (int stage = 0; stage < S::kStages; ++stage) copy_pages(pages[stage][subtile], stage);
  }

  WS_DEVICE void wait_for_pages() const {
    if (kLayout == kPaged && is_producer<S>()) wait_for_loads<0>();
  }

  // The stage's previous tile must have arrived, and with it this one's page indices.
  WS_DEVICE void copy(int index, int stage, KvTile<S>& tile, PageTable<S>& pages) const {
    if (!is_producer<S>()) return;
    const u32 subtile = own_subtile();  // Once, since clang would repeat the read of a lane.
    if constexpr (kLayout == kPaged) {
      SubtilePages& own = pages[stage][subtile];
      const u32 page = own.next[token() % kSubtileTokens];
      copy_slot(tile, subtile, index, page);
      note_page(own, index, page);
    } else if constexpr (S::kStridedKv) {
      copy_slot(tile, subtile, index, segment.request.first_page + position(index) / S::kPageSize);
    } else {
      // Each tile gets a buffer of its own, which gives zeros past the sequence's end and reaches
      // anywhere in a cache of any size.
      const int first_token = segment.first_token(index);
      const u32 tokens = smaller(segment.request.length - first_token, kTileTokens);
      const u64 slot = u64(u32(segment.request.first_page)) * S::kPageSize + first_token;
      copy_tokens(tile, subtile,
                  Buffer(cache.data + slot * S::kTokenBytes, tokens * S::kTokenBytes),
                  token() * S::kTokenBytes + chunk() * kChunkBytes);
      if constexpr (S::kTokenScales > 0) {
        const u8* scales = static_cast<const u8*>(cache.scale) + slot * cache.scale_pitch;
        copy_scales(tile, subtile, Buffer(scales, tokens * cache.scale_pitch),
                    token() * cache.scale_pitch + place());
      }
    }
  }

 protected:
  static WS_DEVICE u32 own_subtile() { return wave_index() % kSubtiles; }
  static WS_DEVICE u32 token() { return thread_index() / kPieceChunks % S::kTileTokens; }
  static WS_DEVICE u32 place() { return thread_index() % kPieceChunks; }
  // A lane's place in LDS is fixed, so it is the source that is swizzled.
  static WS_DEVICE u32 chunk() { return swizzle(token() % kSubtileTokens, place()); }
  WS_DEVICE u32 position(int index) const { return segment.first_token(index) + token(); }

  WS_DEVICE void copy_slot(KvTile<S>& tile, u32 subtile, int index, u32 page) const {
    const Slot<S> slot(cache, page, position(index), segment.request.length);
    copy_tokens(tile, subtile, slot.data + chunk() * kChunkBytes);
    if constexpr (S::kTokenScales > 0) copy_scales(tile, subtile, slot.scales + place());
  }

  // `from` is the address, or the buffer and offset, of the lane's chunk in its token's first
  // piece. A piece is half a cache line, so these go through L1, where the next piece finds the
  // other half.
  static WS_DEVICE void copy_tokens(KvTile<S>& tile, u32 subtile, const auto&... from) {
    copy_pieces<kChunkBytes>(tile.tokens[subtile].pieces, chunk(), from...);
  }

  // Byte by byte, since rows of scales may have any stride.
  static WS_DEVICE void copy_scales(KvTile<S>& tile, u32 subtile, const auto&... from) {
    copy_pieces<1>(tile.scales[subtile], place(), from...);
  }

  // The lane copies element `own` of each piece. The last piece may be short.
  template <int kBytes>
  static WS_DEVICE void copy_pieces(auto* pieces, u32 own, const auto&... from) {
    constexpr int kWhole = Tokens::kChunks / kPieceChunks, kStride = kPieceChunks * kBytes;
    copy_global_to_shared<kBytes, Cache::kKeep, kWhole, kStride>(pieces, from...);
    if (kWhole < Tokens::kPieces && Tokens::holds(kWhole, own)) {
      copy_global_to_shared<kBytes>(pieces + kWhole, from..., kWhole * kStride);
    }
  }

  // Once `page` has been read from `own`, for the lane's token of this tile.
  WS_DEVICE void note_page(SubtilePages& own, int index, u32 page) const {
    copy_pages(own, index + S::kStages);
    own.positions[token() % kSubtileTokens] = page == kHole ? kHolePosition : token();
  }

  WS_DEVICE void copy_pages(SubtilePages& pages, int index) const {
    const u32 count = ceil_div(segment.request.length, S::kPageSize);
    const Buffer indices(cache.indices + segment.request.first_page, count * sizeof(int));
    const u32 own =
        segment.first_token(index) + token() / kSubtileTokens * kSubtileTokens + lane_index();
    if (lane_index() >= kSubtileTokens) return;
    copy_global_to_shared<sizeof(int)>(pages.next, indices, own / S::kPageSize * u32(sizeof(int)));
  }
};

}  // namespace ws::mla
