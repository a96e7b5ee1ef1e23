// Quantises a key of the indexer into its cache.
#pragma once

#include "../fp8_quantizer.hpp"
#include "cache.hpp"

namespace ws::indexer {

// A key, or a head of a query, is spread over neighbouring lanes. Each holds eight bf16 from either
// half of it.
constexpr u32 kHalf = kChannels / 2, kRowLanes = kHalf / 8;

WS_DEVICE u32 first_channel() { return lane_index() % kRowLanes * 8; }

struct Halves {
  u32x4 chunks[2];
};

WS_DEVICE Halves load_halves(const bf16* row) {
  return {{load<u32x4>(row + first_channel()), load<u32x4>(row + kHalf + first_channel())}};
}

template <class Page, bool kPowerOfTwo>
struct Writer {
  u8* cache;
  i64 page_stride;
  u32 pages;

  // All lanes must be active. A slot outside the cache, such as padding's -1, is skipped.
  WS_DEVICE void write(i64 slot, const Halves& values) const {
    using quant::Fp8Rule;
    using Quantizer = quant::Fp8Quantizer<kPowerOfTwo ? Fp8Rule::cache_pow2 : Fp8Rule::cache>;
    const auto key = Quantizer::template in_neighbours<kRowLanes>(values.chunks);
    if (u64(slot) >= u64(pages) * Page::kSize) return;
    u8* page = cache + u64(slot) / Page::kSize * page_stride;
    const u32 place = u64(slot) % Page::kSize;
#pragma unroll
    for (u32 half = 0; half < 2; ++half) {
      const u32 channel = half * kHalf + first_channel();
      u8* to = page + Page::chunk(place, channel / 16) + channel % 16;
      const u32x2 codes = key.codes[half];
      if constexpr (Page::kAligned) store(to, codes);
      else store<u32>(to, codes.x), store<u32>(to + 4, codes.y);
    }
    if (first_channel() == 0) store(page + Page::scale(place), key.scale.value);
  }
};

}  // namespace ws::indexer
