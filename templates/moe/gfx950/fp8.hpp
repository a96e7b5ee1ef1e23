// The format of FP8 activations and weights under fp32 scales, each for 128 elements of K. That is
// one K tile and one MFMA, whose product joins the accumulators times both scales.
#pragma once

#include "../../_device/matmul/gfx950/fp8.hpp"
#include "../fp8_rounding.hpp"
#include "format.hpp"

namespace ws::moe {

template <>
struct RowScales<Dtype::fp8_e4m3> {
  using All = u32;
  using Lane = u32;
  using One = u32;
  static constexpr u32 kElems = kStepElems;

  static WS_DEVICE u32 position(u32) { return 0; }
};

template <Problem kProblem>
struct Format<kProblem, Dtype::fp8_e4m3> {
  static constexpr int kMfmaChunks = 2, kPasses = 0;

  template <int kChunk, class Panels, int kColTiles>
  static WS_DEVICE void add(const Panels& panels, const Operand* rows, f32x4 (&acc)[kColTiles]) {
    const matmul::Fragments<1, 1, false, matmul::Format::fp8> tile{
        {{join(rows[0].chunk, rows[1].chunk)}}, {{rows->scales}}};
    matmul::Product<matmul::Format::fp8>::add<0, 1>(tile, panels, acc, [](int) {});
  }

  // A group of h spans four panels, whose waves may be anywhere on the chip. Each stores its panel
  // as bf16, in rows that follow all of h's codes, and the last to do so quantises the group.
  class Writer {
    static constexpr u32 kRowBytes = 2 * kProblem.intermediate;
    static constexpr u32 kGroupPanels = kStepElems / kPanelColumns;

   public:
    static constexpr bool kFinishesWithBarrier = true;

    // `counters` is [M tile][group].
    WS_DEVICE Writer(u8* values, u8* scales, u32 rows, u32* counters)
        : h_(values, scales, rows),
          wide_(values + rows * kProblem.intermediate, rows * kRowBytes),
          counters_(counters) {}

    WS_DEVICE void store(u32 row, bool exists, u32 panel, u32x4 octet) const {
      const u32 column = panel * kPanelColumns + octet_column();
      wide_.store<Cache::kCoherent>(exists ? row * kRowBytes + 2 * column : kOutOfBounds, octet);
    }

    WS_DEVICE void finish(const MTile& m_tile, u32 index, u32 panel) const {
      constexpr u32 kLanes = Fp8Rounding<kProblem>::kGroupLanes, kPassRows = kWaveLanes / kLanes;
      constexpr u32 kAtOnce = 8, kGroups = kProblem.intermediate / kStepElems;
      const u32 group = panel / kGroupPanels;
      finish_stores();
      sync_workgroup();  // Other panels of the group may be stored by this workgroup's waves.
      if (!wave_arrives_last(counters_ + index * kGroups + group, kGroupPanels)) return;

      u32 lane = lane_index();
      pin(lane);  // Or clang would hold all that follows from it through the main loop.
      const u32 column = group * kStepElems + lane % kLanes * 8;
      const Buffer rows = wide_.part(m_tile.first_row * kRowBytes, m_tile.rows * kRowBytes);
      for (u32 first = 0; first < m_tile.rows; first += kAtOnce * kPassRows) {
        const auto row_of = [&](u32 pass) { return first + pass * kPassRows + lane / kLanes; };
        u32x4 octets[kAtOnce];
#pragma unroll
        for (u32 i = 0; i < kAtOnce; ++i) {
          octets[i] = rows.load<u32x4, Cache::kCoherent>(row_of(i) * kRowBytes + 2 * column);
        }
#pragma unroll
        for (u32x4& octet : octets) pin(octet);
        for_row_tiles<kAtOnce, kPassRows>(m_tile.rows - first, [&](int i) {
          const auto [codes, scale] = as_operand<kProblem, Dtype::bf16>(octets[i]);
          const u32 row = m_tile.first_row + row_of(i);
          const bool exists = row_of(i) < m_tile.rows;
          h_.store(row, exists, column / sizeof(u32x4), 0, column % sizeof(u32x4), codes);
          h_.store_scale(row, exists, column, scale);
        });
      }
    }

   private:
    Intermediates<kProblem> h_;
    Buffer wide_;
    u32* counters_;
  };
};

}  // namespace ws::moe
