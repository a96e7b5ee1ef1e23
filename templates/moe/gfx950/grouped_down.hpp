// The down projection for wide experts, as a grouped GEMM and a sum.
//
// The windowed form (down.hpp) reads h again for every 32 columns. This one runs gate_up's main
// loops, where a workgroup's waves share each row, and stores every row's product in fp32. A last
// launch, `combine`, adds up each token's products in the order of its choices.
#pragma once

#include "../combine.hpp"
#include "direct.hpp"
#include "schedules.hpp"
#include "staged.hpp"

namespace ws::moe {

// h, with the members of `Inputs` that load. A row's first offset is that in a whole plane.
template <Problem kProblem>
class SortedRows : public Intermediates<kProblem> {
  using H = Intermediates<kProblem>;
  static constexpr u32 kPitch = 4 * sizeof(u32x4);

 public:
  static constexpr Dtype kValues = kProblem.a_dtype;
  using H::H;

  WS_DEVICE RowOffsets locate(u32 row, bool exists) const {
    return exists ? RowOffsets{row * kPitch, row * H::Scales::kRowBytes} : RowOffsets{};
  }

  WS_DEVICE u32x4 fetch(RowOffsets row, u32 k_tile, u32 block, u32 chunk) const {
    const u32 start = block % 4 * sizeof(u32x4);
    if constexpr (H::kBlocks % kKTileBlocks == 0) {
      const u32 own = row.values + this->offset_of(block / 4, chunk, 0) + start;
      return this->values_.template load<u32x4>(own, this->offset_of(2 * k_tile, 0, 0));
    } else {
      const u32 k_step = 2 * k_tile + block / 4;
      const u32 own = this->offset_of(k_step, chunk, row.values / kPitch) + start;
      const bool exists = row.values < kOutOfBounds && start < H::pitch_of(k_step, chunk);
      return this->values_.template load<u32x4>(exists ? own : kOutOfBounds);
    }
  }

  template <class T>
  WS_DEVICE T fetch_scales(RowOffsets row, u32 k_tile, u32 first = 0) const {
    if constexpr (kValues == Dtype::bf16) return T{};
    return this->scales_.template load<T>(row.scales + first, k_tile);
  }
};

// The rows of h are sorted already, so each stands for its own token.
template <Tiling kTiling>
struct SortedRowsSchedule : ListedSchedule<kTiling> {
  static constexpr bool kLoadsTokens = false;

  WS_DEVICE auto tokens(const MTile& m_tile) const {
    return [&](u32 row) { return row < m_tile.rows ? m_tile.first_row + row + 1 : 0; };
  }
};

// A wave's two panels are 64 neighbouring columns, which the MMA takes for interleaved ones.
template <Problem kProblem>
struct DownOperands {
  using Mma = PanelMma<kProblem, 2, kProblem.hidden / 2, kProblem.intermediate,
                       kProblem.live_intermediate(), true>;
  using Accumulators = typename Mma::Accumulators;
  static constexpr u32 kPanels = ceil_div(kProblem.live_hidden(), 2 * kPanelColumns);
  static constexpr bool kFinishesWithBarrier = false;

  Weights weights;
  SortedRows<kProblem> rows;
  float* products;  // [row][hidden]

  WS_DEVICE void fetch_bias(u32 expert, u32 panel, Accumulators& bias) const {
    if constexpr (!kProblem.bias) return;
    const Buffer all(weights.bias + expert * kProblem.hidden, weights.bias ? kRowBytes : 0);
    unrolled<Mma::kColTiles>([&](int col) { bias[col] = all.load<f32x4>(offset_of(panel, col)); });
  }

  // Lanes eight rows apart trade a column tile, so that each store is whole cache lines of 8 rows.
  WS_DEVICE void write_tile(const MTile& m_tile, u32 panel, int tile, const Accumulators& acc,
                            const Accumulators& bias) const {
    const Buffer own(products + u64(m_tile.first_row) * kProblem.hidden, m_tile.rows * kRowBytes);
    u32 lane = lane_index();
    pin(lane);  // Each tile's offsets would be hoisted above the main loop, and spill.
    const bool is_upper = lane & 8;
    const auto total = [&](int col) { return kProblem.bias ? acc[col] + bias[col] : acc[col]; };
    unrolled<Mma::kColTiles / 2>([&](int pair) {
      const f32x4 left = total(2 * pair), right = total(2 * pair + 1);
      u32x4 traded = bit_cast<u32x4>(is_upper ? left : right);
      unrolled<4>([&](int i) { traded[i] = shuffle(traded[i], lane ^ 8); });
      const u32 start =
          (tile * kTileRows + lane % 8) * kRowBytes + offset_of(panel, 2 * pair + is_upper);
      own.store<Cache::kCoherent>(start, is_upper ? bit_cast<f32x4>(traded) : left);
      own.store<Cache::kCoherent>(start + 8 * kRowBytes,
                                  is_upper ? right : bit_cast<f32x4>(traded));
    });
  }

  WS_DEVICE void finish(const MTile&, u32, u32) const {}

 private:
  static constexpr u32 kRowBytes = kProblem.hidden * sizeof(float);

  static WS_DEVICE u32 offset_of(u32 panel, u32 col) {
    return (2 * panel * kPanelColumns + lane_column(col)) * sizeof(float);
  }
};

template <Problem kProblem, Tiling kTiling, u32 kWorkgroups>
struct GroupedDown {
  using Schedule = SortedRowsSchedule<kTiling>;
  using Staged = StagedGemm<kProblem, kTiling, kWorkgroups, Schedule, DownOperands<kProblem>>;

  static constexpr u32 lds_bytes() {
    if constexpr (kTiling.producers > 0) return Staged::lds_bytes();
    return 0;
  }

  const TileList* list;
  Weights w2;
  SortedRows<kProblem> h;
  float* products;

  WS_DEVICE void run() const {
    const Schedule schedule{{list}};
    const DownOperands<kProblem> in{w2, h, products};
    if constexpr (kTiling.producers > 0) {
      Staged{schedule, in}.run();
    } else {
      DirectGemm<kProblem, kTiling, kWorkgroups, Schedule, DownOperands<kProblem>>{schedule, in}
          .run();
    }
  }
};

}  // namespace ws::moe
