// The down projection's epilogue: from a window's accumulators to its panel of the output.
#pragma once

#include "down_accumulators.hpp"

namespace ws::moe {

// A workgroup's part of the down projection. The *splits* of a window's panel divide its M tiles.
struct DownPart {
  u32 window, panel, split, splits;
};

// Each thread takes every kThreads-th octet of the panel, token by token.
template <Problem kProblem, Tiling kTiling>
class DownOutput {
  using Out = Floats<kProblem.out_dtype>;
  static constexpr u32 kThreads = kTiling.threads(), kRowBytes = 2 * kProblem.hidden;
  static constexpr u32 kMostWrittenBack = 1 << 20;  // Bytes of output.

 public:
  WS_DEVICE DownOutput(u16* out, u32 panel, u32 first_token, u32 tokens)
      : rows_(out + u64(first_token) * kProblem.hidden, tokens * kRowBytes),
        panel_(panel),
        octets_(tokens * kPanelOctets) {}

  // Of one split's partials.
  static WS_DEVICE u32 split_bytes(u32 tokens) {
    return ceil_div(tokens * kPanelOctets, kWaveLanes) * kWaveLanes * sizeof(f32x8);
  }

  WS_DEVICE void write(auto octet_at) const {
    for (u32 i = thread_index(); i < octets_; i += kThreads) store(i, octet_at(i));
  }

  // Every split stores its fp32 partials. Of the waves that have the same octets, the last to do so
  // adds them up, in the splits' order. `counters` has one for each wave.
  WS_DEVICE void merge(auto octet_at, const DownPart& part, const Buffer& partials,
                       u32* counters) const {
    const u32 begin = wave_index() * kWaveLanes, stride = split_bytes(octets_ / kPanelOctets);
    if (begin >= octets_) return;
    for (u32 i = thread_index(); i < octets_; i += kThreads) {
      const f32x8 own = octet_at(i);
      partials.store<Cache::kCoherent>(part.split * stride + offset(i, 0), f32x4(own.lo));
      partials.store<Cache::kCoherent>(part.split * stride + offset(i, 1), f32x4(own.hi));
    }
    if (!wave_arrives_last(counters + wave_index(), part.splits)) return;

    constexpr u32 kAtOnce = 4;  // Enough to fill the CU's loads in flight.
    for (u32 first = begin; first < octets_; first += kAtOnce * kThreads) {
      const auto index = [&](u32 n) { return first + n * kThreads + lane_index(); };
      const auto fetch = [&](u32 split, u32 i, u32 half) {
        const u32 start = i < octets_ ? split * stride + offset(i, half) : kOutOfBounds;
        return partials.load<f32x4, Cache::kCoherent>(start);
      };
      f32x8 totals[kAtOnce] = {};
#pragma unroll 1
      for (u32 split = 0; split < part.splits; ++split) {
        f32x8 terms[kAtOnce] = {};
        if (split == part.split) {
#pragma unroll
          for (u32 n = 0; n < kAtOnce; ++n) {
            if (index(n) < octets_) terms[n] = octet_at(index(n));
          }
        } else {
#pragma unroll
          for (u32 n = 0; n < kAtOnce; ++n) {
            terms[n].lo = fetch(split, index(n), 0), terms[n].hi = fetch(split, index(n), 1);
          }
        }
#pragma unroll
        for (u32 n = 0; n < kAtOnce; ++n) totals[n] += terms[n];
      }
#pragma unroll
      for (u32 n = 0; n < kAtOnce; ++n) {
        if (index(n) < octets_) store(index(n), totals[n]);
      }
    }
  }

 private:
  // In a split's partials. A wave's halves are contiguous, and share no line with another wave's.
  static WS_DEVICE u32 offset(u32 i, u32 half) {
    return ((i / kWaveLanes * 2 + half) * kWaveLanes + i % kWaveLanes) * sizeof(f32x4);
  }

  // Writing through L2 spares a write-back at the launch's end, but takes longer to acknowledge.
  WS_DEVICE void store(u32 i, f32x8 octet) const {
    const u32 column = panel_ * kPanelColumns + i % kPanelOctets * 8;
    const u32 start = i / kPanelOctets * kRowBytes + 2 * column;
    const u32x4 packed = join(Out::pack(octet.lo), Out::pack(octet.hi));
    const bool is_small = rows_.bytes() <= kMostWrittenBack;
    is_small ? rows_.store(start, packed) : rows_.store<Cache::kCoherent>(start, packed);
  }

  Buffer rows_;
  u32 panel_, octets_;
};

}  // namespace ws::moe
