// The terms and types that all launches of a fused MoE layer share.
//
// The layer is two grouped GEMMs, the *gate_up* and *down* projections. Before them the router's
// choices are sorted by expert (sorter.hpp), so that each expert's rows form a *run*.
//
//   M tile      Some rows of one run, which are multiplied together. A tile list names them all.
//   row tile    The rows of an M tile that one matrix instruction takes, four lanes to a row.
//   panel       32 rows of an expert's weights, which give 32 columns of the result.
//   K tile      The part of K that one stage of a pipeline holds.
//   window      Consecutive tokens whose outputs the down projection accumulates in LDS at once.
//   octet       Eight neighbouring elements of a row, a quarter of an MXFP4 block.
#pragma once

#include "../_device/quantizer.hpp"
#include "interface.hpp"

namespace ws::moe {

using dtypes::Dtype;
using dtypes::Floats;
using quant::kOutOfBounds;
using quant::Layout;
using quant::ScaleRule;
using quant::Ties;

enum class Activation { silu, swiglu_clamped };
enum class GateMode { separated, interleave };  // The second alternates 16 rows of each.

// The keys of a spec.
struct Problem {
  int experts, top_k, hidden, intermediate;
  Layout layout;
  ScaleRule scale_rule = ScaleRule::rceil;  // These two are for MXFP4 activations.
  Ties ties = Ties::even;
  Activation activation;
  bool bias;
  Dtype a_dtype;
  GateMode gate_mode = GateMode::separated;
  bool clamp = false;
  int hidden_pad = 0, intermediate_pad = 0;
  Dtype x_dtype = Dtype::bf16, out_dtype = Dtype::bf16;
  bool batch_invariant = false;
  Dtype w_dtype = Dtype::mxfp4;
  bool maps_choices = false;  // Not a key: see `map_choice`.

  // The sizes without padding, in whole blocks. Those with it give only the tensors' strides.
  constexpr int live_hidden() const { return hidden - hidden_pad; }
  constexpr int live_intermediate() const {
    return intermediate - intermediate_pad / quant::kBlockElems * quant::kBlockElems;
  }

  // Whether a column of h is padding that shares a block with real ones. It is then set to zero.
  constexpr bool is_padding(int column) const {
    return intermediate_pad % quant::kBlockElems > 0 && column >= intermediate - intermediate_pad;
  }

  constexpr bool has_fp8_operands() const {
    return a_dtype == Dtype::mxfp8 || a_dtype == Dtype::fp8_e4m3;
  }

  // Whether x arrives quantised.
  constexpr bool takes_codes() const { return x_dtype == a_dtype && a_dtype != Dtype::bf16; }

  // What h is first rounded to.
  constexpr Dtype h_dtype() const { return a_dtype == Dtype::mxfp4 ? out_dtype : Dtype::bf16; }
};

constexpr u32 kTileRows = kWaveLanes / 4;  // Of a row tile.

// The token that a sorted row comes from, and its router weight. Zeros stand for no row.
struct Route {
  u32 token_plus_one;
  float weight;
};

class Routes {
 public:
  WS_DEVICE Routes(const Route* routes, u32 rows) : buffer_(routes, rows * sizeof(Route)) {}

  // The first sizeof(T) bytes of the route of `row`, or zeros unless it `exists`.
  template <class T = Route>
  WS_DEVICE T fetch(u32 row, bool exists) const {
    return buffer_.load<T>(exists ? row * sizeof(Route) : kOutOfBounds);
  }

 private:
  Buffer buffer_;
};

// For a kernel that sums each token's rows, the routes are followed by their inverse: one for each
// choice, with its row in the token's place. Zeros stand for a choice that adds nothing.
template <Problem kProblem>
WS_DEVICE void map_choice(Route* routes, u32 choices, u32 index, int row, Route route) {
  if (!kProblem.maps_choices || index >= choices) return;
  const bool counts = row >= 0 && route.token_plus_one > 0;
  routes[choices + index] = {counts ? row + 1u : 0, counts ? route.weight : 0};
}

struct MTile {
  u32 expert;
  u32 first_row;
  u32 rows;
};

// A run, as a tile list repeats it for each of its M tiles. In a window's list, it is the part of
// the run that comes from the window's tokens.
struct alignas(16) ListEntry {
  u32 expert;
  u32 first_row;
  u32 rows;
  u32 first_m_tile;  // The run's first index in the list.

  WS_DEVICE u32 m_tiles(u32 most_rows) const { return ceil_div(rows, most_rows); }

  // The run's M tiles are of equal size, so that the waves which read its weights keep pace.
  WS_DEVICE MTile m_tile(u32 index, u32 most_rows) const {
    const u32 size = ceil_div(rows, larger(m_tiles(most_rows), 1u));
    return {expert, first_row + index * size, smaller(size, rows - index * size)};
  }
};

// The M tile at `index` of a list. Most runs are a single one, which spares a division.
WS_DEVICE MTile m_tile_of(const ListEntry& entry, u32 index, u32 most_rows) {
  if (WS_LIKELY(entry.rows <= most_rows)) return {entry.expert, entry.first_row, entry.rows};
  return entry.m_tile(index - entry.first_m_tile, most_rows);
}

// The header of a tile list. An entry for each M tile follows it in memory.
struct alignas(16) TileList {
  u32 m_tiles;
  u32 bad_mask;  // Whether expert_mask cannot describe these weights. The output is then NaN.

  WS_DEVICE ListEntry* entries() { return reinterpret_cast<ListEntry*>(this + 1); }
  WS_DEVICE const ListEntry* entries() const {
    return reinterpret_cast<const ListEntry*>(this + 1);
  }
};

static_assert(sizeof(Route) == 4 * kRouteWords);
static_assert(sizeof(ListEntry) == 4 * kEntryWords && sizeof(TileList) == sizeof(ListEntry));

// One projection's parameters, for all the experts.
struct Weights {
  const u8* codes;
  const u8* scales;
  const float* bias;  // Null if there is none.
  float limit = 0;    // Of gate_up's clamp, if the spec leaves it to the call.
};

// x as gate_up reads it. Each target's activations.hpp defines it, with these members:
//   Inputs(values, scales, rows)
//   kInScratch                          whether `prepare` must copy x to scratch memory
//   store(locate(row), column, octet)   which does so, for a result of `as_operand`
template <Problem kProblem, Dtype kDtype = kProblem.a_dtype>
class Inputs;

template <Problem kProblem>
using Quantizer = quant::Quantizer<kProblem.scale_rule, kProblem.ties>;

// An octet as bf16. If it is to be quantised, its scale and codes stay as they were.
template <Problem kProblem, Dtype kFrom>
WS_DEVICE u32x4 as_bf16(u32x4 values) {
  const dtypes::Octet<kFrom> octet{{values}};
  if constexpr (kFrom == Dtype::bf16) {
    return values;
  } else if constexpr (kProblem.a_dtype == Dtype::mxfp4) {
    return quant::rounded_to_odd(octet);
  } else {
    const u32x2 low = pack_bf16(octet.half(0)), high = pack_bf16(octet.half(1));
    return {low.x, low.y, high.x, high.y};
  }
}

template <Problem kProblem>
struct Fp8Rounding;  // fp8_rounding.hpp

// An octet of x or h as the next projection takes it. Neighbouring lanes hold a scale's group.
template <Problem kProblem, Dtype kFrom = kProblem.x_dtype>
WS_DEVICE auto as_operand(u32x4 values) {
  if constexpr (kProblem.has_fp8_operands()) {
    return Fp8Rounding<kProblem>::template in_neighbours<kFrom>(values);
  } else if constexpr (kProblem.a_dtype == Dtype::mxfp4) {
    return Quantizer<kProblem>::in_neighbours(as_bf16<kProblem, kFrom>(values));
  } else {
    return as_bf16<kProblem, kFrom>(values);
  }
}

// The same from an x that arrives quantised, with plain and contiguous scales.
template <Problem kProblem>
WS_DEVICE auto given_operand(const u8* x, u32 row_bytes, const u8* scales, u32 token, u32 column) {
  constexpr u32 kRowBlocks = kProblem.hidden / quant::kBlockElems;
  if constexpr (kProblem.has_fp8_operands()) {
    return Fp8Rounding<kProblem>::given(x + token * row_bytes, scales, token, column);
  } else {
    return quant::Quantized<u32>{load<u32>(x + token * row_bytes + column / 2),
                                 scales[token * kRowBlocks + column / quant::kBlockElems]};
  }
}

}  // namespace ws::moe
