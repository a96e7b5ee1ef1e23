// A PV wave: all of a sweep's rows, times a quarter of the channels.
#pragma once

#include "handoff.hpp"

namespace ws::mla {

// Where a RowResult's channels lie, once `ValueWave::finish` has given each row four lanes.
struct WideAccumulators {
  static WS_DEVICE u32 channel(int quad) {
    return 16 * quad + 8 * (lane_quarter() % 2) + 4 * lane_side();
  }
  static WS_DEVICE u32 pair_channel(int quad) { return 16 * quad + 8 * lane_quarter(); }
  static WS_DEVICE u32x4 pair(u32x2 first, u32x2 second) {
    const u32x2 x = permlane_swap<32>(first.x, second.x), y = permlane_swap<32>(first.y, second.y);
    return {x.x, y.x, x.y, y.y};
  }
};

template <class S>
class ValueWave {
 public:
  static constexpr int kStrips = S::kWaveChannels / kStripChannels;
  using Operands = ValueOperands<S>;
  using Values = typename Operands::Values;

  WS_DEVICE ValueWave() {
#pragma unroll
    for (float& max : maxima_) max = -kLargestFloat;
#pragma unroll
    for (int n = 0; n < kPanels<S> * kStrips; ++n) {
      float zero = 0;
      pin(zero);  // Or clang keeps a strip of zeros in registers, to copy from.
      pin(acc_[n / kStrips][n % kStrips] = zero);
    }
  }

  WS_DEVICE Values read(KvTile<S>& tile, int strip) const {
    return Operands::read(tile, strip, offsets_);
  }

  // Takes a tile into the row maxima. Before the first there is nothing to rescale.
  WS_DEVICE void rescale(Operands& p, bool is_first) {
    float earlier[kPanels<S>];
    bool rises = false;
#pragma unroll
    for (int n = 0; n < kPanels<S>; ++n) {
      earlier[n] = maxima_[n];
      rises |= p.max(n) > earlier[n];
      maxima_[n] = p.max(n) > earlier[n] ? p.max(n) + Operands::kHeadroom : earlier[n];
      p.bring_under(n, maxima_[n]);
    }
    if (ballot(rises & !is_first)) [[unlikely]] {
#pragma unroll
      for (int n = 0; n < kPanels<S>; ++n) {
        const float factor = fast_exp2(earlier[n] - maxima_[n]);
#pragma unroll
        for (f32x16& strip : acc_[n]) pin(strip), pin(strip *= factor);
      }
    }
  }

  template <int kUsed>  // Panels.
  WS_DEVICE void accumulate(int strip, int round, Values values, const Operands& p) {
    keep_order();
#pragma unroll
    for (int n = 0; n < kUsed; ++n) acc_[n][strip] = p.multiply(values, n, round, acc_[n][strip]);
    keep_order();
  }

  WS_DEVICE void finish(const PanelHandoff<S>* handoffs, float poison, float value_scale,
                        RowResult<S> (&rows)[S::kLaneRows]) {
#pragma unroll
    for (int n = 0; n < kPanels<S>; ++n) {
#pragma unroll
      for (f32x16& strip : acc_[n]) pin(strip);
    }
#pragma unroll
    for (int group = 0; group < S::kRowGroups; ++group) {
      const RowGroup own{acc_[group / 2], group % 2};
      Row row{own};
      RowStats stats{own.pick(maxima_[group / 2], maxima_[group / 2]), 0};
#pragma unroll
      for (const RowSums& part : handoffs[group / 2].sums[group % 2 * kGroupRows + lane_row()]) {
        const float weight = fast_exp2(part.stats.max - stats.max);
        stats.sum += weight * part.stats.sum, row.sum += weight * part.divisor;
      }
      rows[group] = normalise<S>(row, stats, poison, value_scale);
    }
  }

 private:
  // One of a panel's two row groups. The lanes that hold the other give it half of their quads.
  struct RowGroup {
    const f32x16 (&strips)[kStrips];
    int which;

    WS_DEVICE float pick(float even, float odd) const {
      return bit_cast<float>(permlane_swap<16>(bit_cast<u32>(even), bit_cast<u32>(odd))[which]);
    }
  };

  struct Row : RowGroup {
    float sum = 0;

    WS_DEVICE float divisor() const { return sum; }
    WS_DEVICE f32x4 quad(int n) const {
      const f32x8 both = n % 2 ? this->strips[n / 2].hi : this->strips[n / 2].lo;
      return {this->pick(both[0], both[4]), this->pick(both[1], both[5]),
              this->pick(both[2], both[6]), this->pick(both[3], both[7])};
    }
  };

  const u32 offsets_[2] = {opaque(Operands::offset(0)), opaque(Operands::offset(1))};
  f32x16 acc_[kPanels<S>][kStrips];
  float maxima_[kPanels<S>];
};

}  // namespace ws::mla
