// Which part of the output a workgroup computes, and which split of K.
//
// A *band* is output tiles, one below the other, that read the same weights. Each XCD gets
// neighbouring columns of a band, so that one L2 serves all who want those weights.
//
// Workgroups that ask for the same line at the same time all wait for HBM. *Staggered*, they start
// at different K tiles: each brings in a part of what they share, and finds the rest in L2.
#pragma once

#include "../_device/grid.hpp"
#include "interface.hpp"
#include "problem.hpp"

namespace ws::gemm {

// Grid y counts bands.
template <int kN, Tiling kTiling, bool kSplitsAreNeighbours>
struct FixedTile {
  static constexpr u32 kAcross = ceil_div(kN, kTiling.cols);
  static constexpr u32 kPerSplit = kTiling.band * kAcross;
  static constexpr u32 kPerBand = kPerSplit * kTiling.splits;
  static constexpr u32 height = kTiling.rows;

  u32 in_band = xcd_swizzled(kPerBand);
  u32 split = kTiling.splits == 1    ? 0
              : kSplitsAreNeighbours ? in_band % kTiling.splits
                                     : in_band / kPerSplit;
  u32 in_split = kSplitsAreNeighbours ? in_band / kTiling.splits : in_band - split * kPerSplit;
  u32 down = workgroup_y() * kTiling.band + in_split % kTiling.band;
  u32 across = in_split / kTiling.band;

  WS_DEVICE u32 index() const { return down * kAcross + across; }
  WS_DEVICE bool is_padding() const { return kPerBand % kXcds && in_band >= kPerBand; }
  WS_DEVICE u32 rows(u32 left) const { return smaller(left, height); }

  template <u32 kKTiles>
  WS_DEVICE u32 first_k_tile() const {
    constexpr u32 kColumnStep = ceil_div(kKTiles, ceil_div(kAcross, kXcds));
    const u32 by_row = in_split % kTiling.band * kKTiles / kTiling.band;
    return kTiling.stagger ? (by_row + across * kColumnStep) % kKTiles : 0;
  }
};

// The grid is flat, so that it can fill its last round of the chip exactly. The last band also
// takes the workgroups that would make a lower one.
template <int kN, Tiling kTiling>
struct ElasticTile {
  static constexpr u32 kAcross = ceil_div(kN, kTiling.cols);
  static constexpr u32 kWidth = kAcross * kTiling.splits;
  static constexpr u32 kBand = kTiling.band;

  u32 partition;
  u32 height = partition % kInOrder;
  u32 all_down = partition / kOneDown;
  u32 number = xcd_swizzled(all_down * kWidth);

  u32 band_top = kBand * smaller(number / (kBand * kWidth), larger(all_down / kBand, 1u) - 1);
  u32 band = all_down - band_top < 2 * kBand ? all_down - band_top : kBand;
  u32 column = over_band<2 * kBand * kWidth + kXcds>(number - band_top * kWidth);
  u32 in_column = number - band_top * kWidth - column * band;

  u32 down = all_down - 1 - band_top - in_column;  // The last may be the tallest, so it goes first.
  u32 split = kTiling.splits == 1 ? 0 : column / kAcross;
  u32 across = column - split * kAcross;

  WS_DEVICE u32 index() const { return down * kAcross + across; }
  WS_DEVICE bool is_padding() const { return column >= kWidth; }
  WS_DEVICE u32 rows(u32 left) const { return down + 1 < all_down ? height : left; }

  // For a number under kEnd. Floats take a third of the instructions, and are exact for small ones.
  template <u32 kEnd>
  WS_DEVICE u32 over_band(u32 small) const {
    return kEnd > 1 << 20 ? small / band : uniform(int((small + 0.5f) * fast_reciprocal(band)));
  }

  // A function from an index to the K tile to take then. Staggered, K goes in windows of `stagger`
  // K tiles, so that L2 need hold only a few. The lanes work out 64 places at once, and a longer K
  // repeats their order while it fits.
  template <int kKTiles>
  WS_DEVICE auto k_order() const {
    constexpr int kSpan = smaller(kKTiles, kWaveLanes);
    constexpr int kWindow = larger(smaller(kTiling.stagger, kSpan), 1);
    u32 order = lane_index(), start = over_band<2 * kBand * kWindow>(in_column * kWindow);
    if constexpr (kWindow == kSpan) {
      order = (order + start + column * ceil_div(kSpan, ceil_div(kWidth, kXcds))) % kSpan;
    } else {
      // Each column's windows have their own edges, so that HBM never idles. Each XCD starts in its
      // own eighth of K, and then finds the activations in the Infinity Cache.
      const int edge = order - (order + column) % kWindow;
      const u32 begin = larger(edge, 0), end = smaller(edge + kWindow, kSpan);
      order += start * (end - begin) / kWindow;
      if (order >= end) order -= end - begin;
      order = (order + xcd_index() * kSpan / kXcds) % kSpan;
    }
    if (partition & kInOrder) order = lane_index();
    return [order, first = split * kKTiles](u32 index) {
      if (!kTiling.stagger) return first + index;
      const u32 place = index % kWaveLanes, staggered = read_lane(order, place);
      if (kKTiles == kSpan) return first + staggered;
      return first + (index < kKTiles / kSpan * kSpan ? index - place + staggered : index);
    };
  }
};

template <int kN, Tiling kTiling, bool kSplitsAreNeighbours>
WS_DEVICE auto find_output_tile(u32 partition) {
  if constexpr (kTiling.elastic) return ElasticTile<kN, kTiling>{partition};
  else return FixedTile<kN, kTiling, kSplitsAreNeighbours>{};
}

}  // namespace ws::gemm
