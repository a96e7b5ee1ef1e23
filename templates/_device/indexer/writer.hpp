// Quantises a key of the indexer into its cache.
#pragma once

#include "../fp8_quantizer.hpp"
#include "cache.hpp"

namespace ws::indexer {

// A key, or a head of a query, is spread over neighbouring lanes, eight bf16 in each.
constexpr u32 kRowLanes = kChannels / 8;

WS_DEVICE u32 first_channel() { return lane_index() % kRowLanes * 8; }

template <class Page, bool kPowerOfTwo>
struct Writer {
  u8* cache;
  i64 page_stride;
  u32 pages;

  // All lanes must be active. A slot outside the cache, such as padding's -1, is skipped.
  WS_DEVICE void write(i64 slot, u32x4 values) const {
    using quant::Fp8Rule;
    using Quantizer = quant::Fp8Quantizer<kPowerOfTwo ? Fp8Rule::cache_pow2 : Fp8Rule::cache>;
    const auto key = Quantizer::template in_neighbours<kRowLanes, u32x4, 1>({values});
    if (u64(slot) >= u64(pages) * Page::kSize) return;
    u8* page = cache + u64(slot) / Page::kSize * page_stride;
    const u32 place = u64(slot) % Page::kSize, channel = first_channel();
    u8* codes = page + Page::chunk(place, channel / 16) + channel % 16;
    if constexpr (Page::kAligned) store(codes, key.codes[0]);
    else store<u32>(codes, key.codes[0].x), store<u32>(codes + 4, key.codes[0].y);
    if (channel == 0) store(page + Page::scale(place), key.scale.value);
  }
};

}  // namespace ws::indexer
