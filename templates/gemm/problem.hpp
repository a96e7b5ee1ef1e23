// What a GEMM kernel is given: the keys of its spec, and where its results go.
#pragma once

#include "../_device/matmul/tiling.hpp"
#include "../_device/quantizer.hpp"

namespace ws::gemm {

using namespace dtypes;
using namespace matmul;
using quant::ScaleRule;
using quant::Ties;

struct Problem {
  u32 n, k;
  Layout layout;
  bool bias;
  Dtype a_dtype;
  Dtype out_dtype;  // The bias's too.
  ScaleRule scale_rule;
  Ties ties;
  Format a_format = Format::mxfp4;
  Format b_format = Format::mxfp4;
};

template <Problem kProblem>
using Quantizer = quant::Quantizer<kProblem.scale_rule, kProblem.ties>;

// Split-K's workspace, on a target whose splits have no nearer place to meet than global memory.
struct Workspace {
  u8* partials;   // An fp32 output tile for each workgroup.
  u32* counters;  // Of arrivals, for each wave of each output tile.
};

struct Output {
  u8* data;
  u32 stride;  // In bytes.
  const u8* bias;
  Workspace workspace;
};

}  // namespace ws::gemm
