// A quicker form of `prepare`, for batches that a BitsetSort can hold. The first two workgroups
// write the tile lists, the next ones the routes, and the rest quantise x.
#pragma once

#include "../bitset_sort.hpp"
#include "../prepare.hpp"
#include "activations.hpp"

namespace ws::moe {

template <Problem kProblem>
struct PrepareFew {
  using Sort = BitsetSort<kProblem, kFewTokens, kSortThreads>;
  static constexpr u32 lds_bytes() { return sizeof(typename Sort::Shared); }

  Choices choices;
  const u8* x;
  u32 x_row_bytes;
  const u8* given_scales;
  Inputs<kProblem> inputs;
  u32 gate_up_rows, down_rows;
  TileList *gate_up_list, *down_list;
  Route* routes;

  WS_DEVICE void run() const {
    const u32 sorters = kFewLists + ceil_div(choices.count(), kFewChoices);
    if (WS_LIKELY(workgroup_x() < sorters)) return sort();  // It takes the longest.
    if constexpr (Inputs<kProblem>::kInScratch) {
      quantize_x<kProblem, kFewOctets>(x, x_row_bytes, given_scales, inputs, choices.tokens,
                                       workgroup_x() - sorters);
    }
  }

 private:
  static constexpr u32 kRoutingWaves = kFewChoices / kWaveLanes;

  WS_DEVICE void sort() const {
    const u32 index = (workgroup_x() - kFewLists) * kFewChoices + thread_index();
    float weight;  // Unused: this prefetches the line that Choice reads below.
    const Sort sorted(choices, [&] {
      const Buffer weights(choices.weights, choices.count() * sizeof(float));
      weight = weights.load<float>(index * sizeof(float));
      load_argument(routes);
    });
    pin(weight);
    if (workgroup_x() >= kFewLists) {
      if (wave_index() >= kRoutingWaves) return;
      const Choice<kProblem> choice(choices, index);
      keep_order();
      sorted.write_route(typename Sort::Runs(1), choice, index, routes);
    } else if (wave_index() == 0) {
      const bool is_down = workgroup_x() > 0;
      sorted.write_list(is_down ? down_rows : gate_up_rows, is_down ? down_list : gate_up_list);
    }
  }
};

}  // namespace ws::moe
