// Few rows times few 16-bit columns, as in a router. Tiles of 16 columns could fill the chip only
// by splitting K, and merging the splits would take longer than reading the weights.
//
// Here a workgroup takes one column, and each of its waves one row. A wave loads both whole and in
// memory's own order, with no LDS and no barrier. Given the same places of both, an MFMA leaves
// their dot product spread along its diagonal.
#pragma once

#include "../../_device/matmul/gfx950/bf16.hpp"
#include "../problem.hpp"

namespace ws::gemm {

template <Problem kProblem, Tiling kTiling>
  requires(kTiling.cols == 1)
WS_DEVICE void linear(const Operand& a, const Operand& b, u32 m, u32, const Output& out) {
  constexpr u32 kRowBytes = 2 * kProblem.k, kLoadBytes = kWaveLanes * sizeof(u32x4);
  constexpr int kLoads = ceil_div(kRowBytes, kLoadBytes);
  static_assert(kProblem.layout == Layout::plain && kTiling.waves == kTiling.rows);

  const u32 row = workgroup_y() * kTiling.rows + wave_index(), col = workgroup_x();
  if (row >= m) return;
  const auto fetch = [](const u8* data, u32x4(&chunks)[kLoads]) {
    const Buffer own(data, kRowBytes);  // So zeros follow the row.
#pragma unroll
    for (int n = 0; n < kLoads; ++n) {
      chunks[n] = own.load<u32x4>(lane_index() * sizeof(u32x4) + n * kLoadBytes);
    }
    keep_order();
  };
  u32x4 weights[kLoads], values[kLoads];
  fetch(b.data + col * kRowBytes, weights);
  fetch(a.data + u64(row) * a.stride, values);

  using Values = Floats<kProblem.out_dtype>;
  using Bits = typename Values::Bits;
  const u32 offset = lane_index() == 0 ? col * sizeof(Bits) : kOutOfBounds;
  const Buffer results(out.data + u64(row) * out.stride, kOutOfBounds);
  load_argument(results.descriptor());
  typename Values::Quad bias = {};
  if (kProblem.bias) bias[0] = Buffer(out.bias, kOutOfBounds).load<Bits>(offset);

  f32x4 products = 0;
#pragma unroll
  for (int n = 0; n < kLoads; ++n) {
    if (n > 0) space_chain<4>();
    products = Product<kProblem.a_format>::mfma(weights[n], values[n], products);
  }
  const float own = lane_row() / 4 == lane_block() ? products[lane_row() % 4] : 0;
  const f32x4 result = Values::unpack(bias) + reduce_neighbours<kWaveLanes>(own, Sum{});
  results.store(offset, Bits(Values::pack(result)[0]));
}

}  // namespace ws::gemm
