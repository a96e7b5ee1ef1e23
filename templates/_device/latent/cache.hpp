// Writing a token's row of MLA's latent cache, in any of its formats.
#pragma once

#include "../eight.hpp"
#include "../quantizer.hpp"

namespace ws::latent {

template <Dtype kDtype, u32 kWidth>
struct Cache {
  ElementOf<kDtype>* data;
  i64 page_stride, slot_stride;
  u32 pages, page_size;
  u8* block_scales;  // Of MXFP4, with a row for each slot.
  i64 scales_stride;

  // Neighbouring lanes hold a row's channels in order, and all must be active. Nothing is written
  // past the row's end, or for a slot outside the cache. `factor` is for FP8.
  WS_DEVICE void write(i64 slot, u32 channel, const Eight& values, float factor) const {
    const bool exists = u64(slot) < smaller(u64(pages) * page_size, u64(1) << 32);
    const u32 page = page_size > 1 ? u32(slot) / page_size : u32(slot);
    auto* row = data + page * page_stride + (u32(slot) - page * page_size) * slot_stride;
    if constexpr (kDtype == Dtype::mxfp4) {
      using Quantizer = quant::Quantizer<quant::ScaleRule::even, quant::Ties::even>;
      const auto block = Quantizer::in_neighbours(quant::rounded_to_odd(values.bits()));
      if (!exists || channel >= kWidth) return;
      store(row + channel / 2, block.codes);
      if (channel % 32 == 0) block_scales[u32(slot) * scales_stride + channel / 32] = block.scale;
    } else {
      if (exists && channel < kWidth) values.store<kDtype>(row + channel, factor);
    }
  }
};

}  // namespace ws::latent
