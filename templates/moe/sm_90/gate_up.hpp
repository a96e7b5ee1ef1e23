// The gate_up projection: h = activation(x w1^T), as a grouped GEMM whose pairs are a panel of gate
// and one of up.
#pragma once

#include "../swiglu.hpp"
#include "grouped.hpp"

namespace ws::moe {

// All but where its M tiles and their rows come from.
template <Problem kProblem, Tiling kTiling>
struct GateUpProjection {
  static constexpr Operands kOperands = gate_up_operands(kProblem);
  static constexpr u32 kColumns = kProblem.intermediate;
  static constexpr u32 kRealColumns = kColumns - kProblem.intermediate_pad;
  static constexpr u32 kPairs = kProblem.live_intermediate() / kPanelColumns;
  static constexpr u32 kPairStride = (1 + kOperands.interleaved) * kPanelColumns;
  using Panels = moe::Panels<kPairStride, kOperands.interleaved ? kPanelColumns : kColumns>;
  static constexpr bool kWhole = kProblem.batch_invariant;

  // A team that makes a K step of h is one crew. It stores whole chunks, and holds an FP8 group.
  static constexpr bool kMakesStep = kTiling.team_pairs() * kPanelColumns == kStepElems;
  static_assert(kMakesStep || kProblem.a_dtype != Dtype::fp8_e4m3);
  static constexpr u32 kCrewWarpgroups = kMakesStep ? kTiling.warpgroups() : 1;
  static constexpr u32 kCrewPairs = kCrewWarpgroups * kTiling.pairs;
  // Where a crew transposes its part of h, an octet for each thread at a time. The padding spreads
  // rows over the banks.
  static constexpr u32 kRowsAtOnce = smaller(kTiling.rows, kPanelColumns / kTiling.pairs);
  using Exchange = u16[kRowsAtOnce][kCrewPairs * kPanelColumns + 8];

  Weights weights;
  Intermediates<kProblem> h;
  f32x4* workspace;
  u32* counters;

  static WS_DEVICE u32 first_row(u32 expert, u32 pair) {
    return expert * 2 * kColumns + pair * kPairStride;
  }

  WS_DEVICE f32x2 bias(u32 expert, u32 pair) const {
    return fetch_bias<kProblem, kColumns>(weights, expert * 2 * kColumns + pair * kPanelColumns);
  }

  // `token_of(row)` is its token plus one, or zero if it has none.
  template <class Producer, class TokenOf>
  WS_DEVICE void load_tokens(Producer& producer, const Inputs<kProblem>& x, const MTile& m_tile,
                             Panels panels, KTiles k_tiles, TokenOf token_of) const {
    u32 offsets[Producer::kPasses];
#pragma unroll
    for (u32 pass = 0; pass < Producer::kPasses; ++pass) {
      const u32 token_plus_one = token_of(producer.row(pass));
      offsets[pass] = token_plus_one > 0 ? x.locate(token_plus_one - 1) : kOutOfBounds;
    }
#pragma unroll
    for (u32& offset : offsets) offset = held(offset);
    producer.load(
        weights, panels, k_tiles, x.from(0, m_tile.rows),
        [&](u32 pass) { return offsets[pass] != kOutOfBounds; },
        [&](u32 pass) { return offsets[pass]; }, [](u32, u32) {});
  }

  // Activates, transposes, quantises and stores.
  WS_DEVICE void write(const Product<kTiling>& product, Exchange& exchange) const {
    constexpr u32 kThreads = kCrewWarpgroups * kWarpgroupThreads;
    constexpr u32 kRowOctets = kCrewPairs * kPanelColumns / 8;
    const u32 row = thread_index() % kThreads / kRowOctets, octet = thread_index() % kRowOctets * 8;
    const u32 column = product.first_pair / kCrewPairs * kCrewPairs * kPanelColumns + octet;
#pragma unroll
    for (u32 first = 0; first < kTiling.rows; first += kRowsAtOnce) {
      if (first >= product.m_tile.rows) return;
      wait_at_barrier(1 + product.crew, kThreads);
      activate_rows(product, first, exchange);
      wait_at_barrier(1 + product.crew, kThreads);

      const auto values = as_operand<kProblem, kProblem.h_dtype()>(
          ws::load<u32x4>(&exchange[row % kRowsAtOnce][octet]));
      const bool exists = first + row < product.m_tile.rows;
      const u32 offset = h.locate(product.m_tile.first_row + first + row);
      if constexpr (kMakesStep) {
        h.store_step(exists, offset, column, values);
      } else if (exists &&
                 (kPairs % kTiling.team_pairs() == 0 || column < kPairs * kPanelColumns)) {
        h.store(offset, column, values);
      }
    }
  }

 private:
  // Those from row `first` of the M tile. Padding, and pairs that do not exist, give zeros.
  WS_DEVICE void activate_rows(const Product<kTiling>& product, u32 first,
                               Exchange& exchange) const {
    constexpr bool kAllReal = kRealColumns % (kTiling.team_pairs() * kPanelColumns) == 0;
    const u32 tiles = smaller(kRowsAtOnce, kTiling.rows - first) / kTileRows;
#pragma unroll
    for (u32 n = 0; n < tiles * kTiling.pairs; ++n) {
      const u32 pair = n % kTiling.pairs, row = n / kTiling.pairs * kTileRows;
      const u32 column = (product.first_pair + pair) * kPanelColumns + panel_row();
      const f32x4 tile = product.acc[pair][(first + row) / kTileRows];
      const auto h_of = [&](int e) {
        const float gate = tile[e], up = tile[2 + e];
        const f32x2 bias = product.bias[pair];
        return kProblem.bias ? activate<kProblem>(gate + bias.x, up + bias.y, weights.limit)
                             : activate<kProblem>(gate, up, weights.limit);
      };
      const f32x2 both = {h_of(0), h_of(1)};
      u32 packed = kProblem.h_dtype() == Dtype::bf16 ? pack_bf16(both)
                                                     : pack_half(f32x4{both.x, both.y, 0, 0}).x;
      if (!kAllReal) packed &= held(column < kRealColumns ? ~0u : 0);  // A mask needs no branch.
      const u32 own = column % (kCrewPairs * kPanelColumns);
      exchange[row + 2 * lane_quarter()][own] = packed;
      exchange[row + 2 * lane_quarter() + 1][own] = packed >> 16;
    }
  }
};

// After `prepare`.
template <Problem kProblem, Tiling kTiling, u32 kWorkgroups>
struct GateUp : GateUpProjection<kProblem, kTiling>, Listed<kTiling> {
  using Gemm = Grouped<GateUp, kTiling, kWorkgroups>;
  static constexpr u32 lds_bytes() { return sizeof(typename Gemm::Shared); }

  Routes routes;
  Inputs<kProblem> x;

  WS_DEVICE void run() const { Gemm::run(*this); }

  template <class Producer, class Panels>
  WS_DEVICE void load(Producer& producer, const MTile& m_tile, Panels panels,
                      KTiles k_tiles) const {
    this->load_tokens(producer, x, m_tile, panels, k_tiles, [&](u32 row) {
      return routes.fetch<u32>(m_tile.first_row + row, row < m_tile.rows);
    });
  }
};

}  // namespace ws::moe
