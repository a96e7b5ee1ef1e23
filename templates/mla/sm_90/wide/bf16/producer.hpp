// The producer waves of a bf16 cache.
#pragma once

#include "../../../../_device/sm_90/ring.hpp"
#include "../../../slots.hpp"
#include "../tile.hpp"

namespace ws::mla::wide {

// A KV tile comes and goes in two *halves*, each an item of the ring. The first has the upper half
// of the values, and the rope channels too. The second has the lower half.
template <class S>
struct HalvedTile : Tile<S::kKeyDim> {
  static constexpr int kHalfSlabs = S::kValueDim / 2 / kSlabChannels;

  static constexpr int first_slab(int half) { return half == 0 ? kHalfSlabs : 0; }
  static constexpr int end_slab(int half) { return half == 0 ? HalvedTile::kSlabs : kHalfSlabs; }
};

template <class S>
using HalfRing = Ring<2 * S::kStages>;

// A wave copies sixteen tokens of each tile, and a lane one chunk in every slab of four of those.
// Each lane finds its tokens itself: a shuffle would wait for LDS, which QK keeps wholly busy.
template <class S, KvLayout kLayout>
WS_DEVICE void copy_segment(const KvCache& cache, const Segment<S>& segment, HalvedTile<S>* stages,
                            HalfRing<S>& ring, typename HalfRing<S>::Position& at) {
  using T = HalvedTile<S>;
  constexpr int kWaveTokens = kTileTokens / kWarpgroupWaves;
  constexpr int kStepTokens = kWaveLanes / kSlabChunks, kLaneTokens = kWaveTokens / kStepTokens;
  const u32 chunk = lane_index() % kSlabChunks, length = segment.request.length;
  const auto own_token = [](int n) {
    return wave_index() % kWarpgroupWaves * kWaveTokens + lane_index() / kSlabChunks +
           n * kStepTokens;
  };
  u32 pages[kLaneTokens];
  const auto fetch_pages = [&](int tile) {
#pragma unroll
    for (int n = 0; n < kLaneTokens; ++n) {
      const u32 token = segment.first_token(tile) + own_token(n);
      pages[n] = fetch_page<kLayout>(cache, segment.request, token);
    }
  };
  fetch_pages(0);

#pragma unroll 1
  for (int tile = 0; tile < segment.tiles; ++tile) {
    const u8* sources[kLaneTokens];
#pragma unroll
    for (int n = 0; n < kLaneTokens; ++n) {
      const u32 token = segment.first_token(tile) + own_token(n);
      sources[n] = Slot<S>(cache, pages[n], token, length).data + chunk * kChunkBytes;
    }
    fetch_pages(tile + 1);
#pragma unroll
    for (int half = 0; half < 2; ++half, at.advance()) {
      ring.producer_acquire(at);
#pragma unroll
      for (int n = 0; n < kLaneTokens; ++n) {
#pragma unroll
        for (int slab = T::first_slab(half); slab < T::end_slab(half); ++slab) {
          stream_chunk_to_shared<Cache::kReadOnce>(
              stages[at.stage / 2].at(slab, chunk_offset(own_token(n), chunk)),
              sources[n] + slab * kSlabChunks * kChunkBytes);
        }
      }
      ring.producer_commit_copies(at);
    }
  }
}

}  // namespace ws::mla::wide
