// Weights that wgmma takes as they are, in FP8 or 16 bits: ldmatrix reads them as its A operands.
#pragma once

#include "columns.hpp"

namespace ws::matmul {

// A lane's part of one K step of a column tile. Each element is the A of one wgmma.
template <class S>
using DenseOperands = u32x4[kRowChunks<S::kB> / 2];

template <class S, Layout kLayout>
class DenseColumns : public Columns<S, kLayout> {
 public:
  using Columns<S, kLayout>::Columns;

  WS_DEVICE void aim_reads() {
    const u32 row = tile_col<S>(lane_index() / kHalfRows % 2, lane_index() % kHalfRows);
    own_ = held_for_good(this->place(row, lane_index() / 16));
  }

 protected:
  WS_DEVICE void read_operands(const WeightCodes<S>& codes, int step, int tile,
                               DenseOperands<S>& operands) const {
#pragma unroll
    for (int n = 0; n < kRowChunks<S::kB> / 2; ++n) {
      operands[n] =
          ldmatrix_x4(this->beyond(codes[tile], own_, 0, step * kRowChunks<S::kB> + 2 * n));
    }
    hold_registers(operands);
  }

 private:
  u32 own_;
};

}  // namespace ws::matmul
