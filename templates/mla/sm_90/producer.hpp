// The producer waves. They go through the workgroup's share by themselves, as far ahead as the ring
// lets them, so neither a full queue of copies nor the end of a segment holds up the consumers.
#pragma once

#include "../../_device/sm_90/ring.hpp"
#include "../slots.hpp"
#include "tile.hpp"

namespace ws::mla {

// A wave copies sixteen tokens of each tile. Lanes n and n + 16 find token n.
template <class S, KvLayout kLayout>
struct Producer {
  static constexpr int kWaves = kWarpgroupWaves;
  static constexpr int kWaveTokens = kTileTokens / kWaves;
  static constexpr int kLaneScales = ceil_div(S::kTokenScales, 2);
  // On a full mbarrier: each lane arrives for its copies, and again if it has stored scales.
  static constexpr u32 kArrivals = kWaves * kWaveLanes * (kLaneScales > 0 ? 2 : 1);
  // Further sweeps may find a tile in L2.
  static constexpr Cache kCache = S::kHeads > S::kSweepRows ? Cache::kKeep : Cache::kReadOnce;

  const KvCache& cache;
  const Segment<S>& segment;

  WS_DEVICE void copy(KvTile<S>* stages, Ring<S::kStages>& ring,
                      RingPosition<S::kStages>& at) const {
    u32 page = fetch_page(0);
#pragma unroll 1
    for (int tile = 0; tile < segment.tiles; ++tile, at.advance()) {
      const u32 next = fetch_page(tile + 1);
      const Slot<S> slot(cache, page, position(tile), segment.request.length);
      page = next;
      // Rows of scales may have any stride, so they pass through registers.
      u32 scales[larger(kLaneScales, 1)];
      for_blocks([&](int n, u32 block) { scales[n] = slot.scales[block]; });

      if (at.phase > 0) ring.producer_acquire(at);
      KvTile<S>& stage = stages[at.stage];
#pragma unroll
      for (int token = 0; token < kWaveTokens; token += kWaveLanes / kLineChunks) {
        copy_token(stage, slot, token + lane_index() / kLineChunks);
      }
      if constexpr (S::kTokenScales > 0) {
        u32 top = 0;
        for_blocks([&](int n, u32) { top = larger(top, scales[n]); });
        top = reduce_strided<kWaveTokens>(top, Max{});
        for_blocks([&](int n, u32 block) { stage.set_scale(own_token(), block, scales[n], top); });
        if (lane_index() < kWaveTokens) stage.set_largest(own_token(), top);
      }
      ring.producer_commit_copies(at);
      if constexpr (S::kTokenScales > 0) ring.producer_commit(at);
    }
  }

 private:
  // Eight lanes take a line of LDS at a time, which is then a line of a contiguous cache too.
  static WS_DEVICE void copy_token(KvTile<S>& stage, const Slot<S>& slots, u32 own) {
    constexpr int kGrain = smaller(S::kTokenBytes & -S::kTokenBytes, kLineBytes);
    const u32 token = first_token() + own, start = token % kBundleTokens * S::kTokenBytes;
    const int first = lane_index() % kLineChunks * kChunkBytes - start % kLineBytes;
    const u8* data = shuffle(slots.data, own) + first;
    u8* place = stage.at(token / kBundleTokens, start + first);
#pragma unroll
    for (int line = 0; line < S::kTokenBytes + kLineBytes - kGrain; line += kLineBytes) {
      const bool inner = line > 0 && line + kLineBytes <= S::kTokenBytes;
      if (inner || u32(first + line) < S::kTokenBytes) {
        stream_chunk_to_shared<kCache>(place + line, data + line);
      }
    }
  }

  // The lane's blocks of its token.
  static WS_DEVICE void for_blocks(auto visit) {
#pragma unroll
    for (int n = 0; n < kLaneScales; ++n) {
      const int block = 2 * n + lane_index() / kWaveTokens;
      if (block < S::kTokenScales) visit(n, block);
    }
  }

  static WS_DEVICE u32 first_token() { return wave_index() % kWaves * kWaveTokens; }
  static WS_DEVICE u32 own_token() { return first_token() + lane_index() % kWaveTokens; }
  WS_DEVICE u32 position(u32 tile) const { return segment.first_token(tile) + own_token(); }

  WS_DEVICE u32 fetch_page(u32 tile) const {
    return mla::fetch_page<kLayout>(cache, segment.request, position(tile));
  }
};

}  // namespace ws::mla
