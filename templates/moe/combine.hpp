// The launch after a grouped down projection: it adds up each token's rows of products.
#pragma once

#include "../_device/loops.hpp"
#include "problem.hpp"

namespace ws::moe {

// A workgroup takes kCombineColumns of one token, and each of its threads four. `choices` is what
// `map_choice` wrote, and `products` is [row][hidden]. With kPaired, each 64 columns of it
// alternate between their two panels.
template <Problem kProblem, bool kPaired = false>
WS_DEVICE void combine(const Route* choices, const float* products, const TileList* list,
                       u16* out) {
  constexpr u32 kParts = ceil_div(kProblem.hidden, kCombineColumns);
  const u32 token = workgroup_x() / kParts;
  const u32 column = workgroup_x() % kParts * kCombineColumns + 4 * thread_index();
  const u32* words = reinterpret_cast<const u32*>(choices + token * kProblem.top_k);
  constexpr u32 kUnit = (1 + kPaired) * kPanelColumns;
  constexpr u32 kLiveBytes = ceil_div(kProblem.live_hidden(), kUnit) * kUnit * sizeof(float);
  wait_for_previous_launch();
  f32x4 terms[kProblem.top_k];
  unrolled<kProblem.top_k>([&](int slot) {
    const u32 row_plus_one = load_invariant(words + kRouteWords * slot);
    const float* row = products + u64(larger(row_plus_one, 1u) - 1) * kProblem.hidden;
    const Buffer live(row, row_plus_one ? kLiveBytes : 0);
    terms[slot] = live.load<f32x4, Cache::kReadOnce>(column * sizeof(float));
  });
  f32x4 total = load_invariant(&list->bad_mask) ? kNaN : 0;
  unrolled<kProblem.top_k>([&](int slot) {
    total += bit_cast<float>(load_invariant(words + kRouteWords * slot + 1)) * terms[slot];
  });
  const Buffer row(out + u64(token) * kProblem.hidden, 2 * kProblem.hidden);
  const auto put = [&](u32 at, auto values) {
    if (kProblem.hidden_pad > 0 && at >= kProblem.live_hidden()) values = 0;
    row.store<Cache::kCoherent>(2 * at, values);
  };
  using Out = Floats<kProblem.out_dtype>;
  if constexpr (kPaired) {
    const u32x2 panels = Out::pack(f32x4{total.x, total.z, total.y, total.w});
    const u32 first = column - column % kUnit / 2;
    put(first, panels.x), put(first + kPanelColumns, panels.y);
  } else {
    put(column, Out::pack(total));
  }
}

}  // namespace ws::moe
