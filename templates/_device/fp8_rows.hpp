// Quantises a matrix to FP8, under a scale for each group of a row or for each whole row. A thread
// takes 16 values at a time, and so stores whole chunks of codes.
#pragma once

#include "fp8_quantizer.hpp"
#include "reduce.hpp"

namespace ws::quant {

template <dtypes::Dtype kDtype>
struct Fp8Input {
  const u8* data;
  u32 stride;      // In bytes.
  u32 row_chunks;  // Of codes.

  // The 16 values of a chunk of codes, as Fp8Quantizer takes them.
  WS_DEVICE void read(u32 row, u32 chunk, f32x4 (&values)[4]) const {
    using Quad = typename dtypes::Floats<kDtype>::Quad;
    const u8* first = data + u64(row) * stride + chunk * 4 * sizeof(Quad);
    dtypes::Octet<kDtype> octets[2];
#pragma unroll
    for (int n = 0; n < 2 * octets->kChunks; ++n) {
      octets[n / octets->kChunks].chunks[n % octets->kChunks] = load<u32x4>(first + 16 * n);
    }
#pragma unroll
    for (int n = 0; n < 4; ++n) values[n] = octets[n / 2].half(n % 2);
  }
};

struct Fp8Output {
  u8* codes;
  u8* scales;
  bool e8m0;              // Scales are bytes, not floats.
  bool transposed;        // They lie group by group, `rows` apart.
  bool shuffled = false;  // They lie as MXFP4's shuffled ones do.

  WS_DEVICE void write_scale(Fp8Scale scale, u32 row, u32 rows, u32 group, u32 groups) const {
    const u64 index = shuffled     ? shuffled_scale_offset(row, group, groups)
                      : transposed ? group * rows + row
                                   : row * groups + group;
    if (e8m0) scales[index] = scale.e8m0;
    else store(scales + 4 * index, scale.value);
  }
};

// Needs a thread for each chunk of codes. kGroup / 16 neighbouring lanes share a group.
template <Fp8Rule kRule, u32 kGroup, dtypes::Dtype kDtype>
WS_DEVICE void quantize_groups(Fp8Input<kDtype> x, u32 rows, Fp8Output out) {
  constexpr u32 kLanes = kGroup / kFp8ChunkElems;
  if (rows == 0) return;
  const u32 chunks = rows * x.row_chunks, own = workgroup_x() * kQuantizeThreads + thread_index();
  const u32 index = smaller(own, chunks - 1);  // Every lane takes part in the reduction.
  const u32 row = index / x.row_chunks, chunk = index - row * x.row_chunks;

  f32x4 values[4];
  x.read(row, chunk, values);
  const auto [codes, scale] = Fp8Quantizer<kRule>::template in_neighbours<kLanes>(values);
  if (own >= chunks) return;
  store(out.codes + u64(own) * kFp8ChunkElems, u32x4{codes[0], codes[1], codes[2], codes[3]});
  if (chunk % kLanes == 0) out.write_scale(scale, row, rows, chunk / kLanes, x.row_chunks / kLanes);
}

// Needs a workgroup for each row. Its first 8,192 values wait in registers for the scale, and any
// others are read twice.
template <Fp8Rule kRule, dtypes::Dtype kDtype>
WS_DEVICE void quantize_whole_rows(Fp8Input<kDtype> x, u32 rows, Fp8Output out) {
  using Quantizer = Fp8Quantizer<kRule>;
  constexpr u32 kHeld = 2;
  static WS_SHARED float by_wave[kQuantizeThreads / kWaveLanes];
  const u32 row = workgroup_x(), first_unheld = kHeld * kQuantizeThreads + thread_index();
  if (row >= rows) return;

  f32x4 held[kHeld][4], values[4];
  float amax = 0;
#pragma unroll
  for (u32 n = 0; n < kHeld; ++n) {
    x.read(row, smaller(n * kQuantizeThreads + thread_index(), x.row_chunks - 1), held[n]);
    amax = larger(amax, amax_of(held[n]));
  }
  for (u32 chunk = first_unheld; chunk < x.row_chunks; chunk += kQuantizeThreads) {
    x.read(row, chunk, values);
    amax = larger(amax, amax_of(values));
  }
  const Fp8Scale scale = Quantizer::scale_for(reduce_workgroup(amax, Max{}, by_wave));
  if (thread_index() == 0) out.write_scale(scale, row, rows, 0, 1);

  const auto write = [&](u32 chunk, const f32x4(&quads)[4]) {
    u32x4 codes;
#pragma unroll
    for (int n = 0; n < 4; ++n) codes[n] = Quantizer::encode(quads[n], scale);
    if (chunk < x.row_chunks) {
      store(out.codes + (u64(row) * x.row_chunks + chunk) * kFp8ChunkElems, codes);
    }
  };
#pragma unroll
  for (u32 n = 0; n < kHeld; ++n) write(n * kQuantizeThreads + thread_index(), held[n]);
  for (u32 chunk = first_unheld; chunk < x.row_chunks; chunk += kQuantizeThreads) {
    x.read(row, chunk, values);
    write(chunk, values);
  }
}

}  // namespace ws::quant
