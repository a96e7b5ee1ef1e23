// Moving values between the lanes of a wave, without LDS. All lanes must be active.
#pragma once

#include "base.hpp"

namespace ws {

constexpr u32 kAllLanes = 0xFFFFFFFF;

// Combines the lanes whose indices differ only in the bits of value kFrom up to kTo / 2.
template <int kFrom, int kTo, class T, class Op>
WS_DEVICE T reduce_butterfly(T value, Op op) {
#pragma unroll
  for (int bit = kFrom; bit < kTo; bit *= 2) {
    value = op(value, __shfl_xor_sync(kAllLanes, value, bit));
  }
  return value;
}

template <int kStride, class T, class Op>
WS_DEVICE T reduce_strided(T value, Op op) {
  return reduce_butterfly<kStride, kWaveLanes>(value, op);
}

template <int kLanes, class T, class Op>
WS_DEVICE T reduce_neighbours(T value, Op op) {
  return reduce_butterfly<1, kLanes>(value, op);
}

// With kStride, the four lanes lie that far apart.
template <u32 kStride = 1>
WS_DEVICE u32x4 transpose_neighbours(u32x4 v) {
  const auto trade = [](u32& first, u32& second, u32 bit) {
    const bool upper = lane_index() & bit;
    const u32 other = __shfl_xor_sync(kAllLanes, upper ? first : second, bit);
    first = upper ? other : first, second = upper ? second : other;
  };
  trade(v.x, v.y, kStride), trade(v.z, v.w, kStride);
  trade(v.x, v.z, 2 * kStride), trade(v.y, v.w, 2 * kStride);
  return v;
}

// In an MMA's accumulator a lane has part of this row, and of the row 8 further on.
WS_DEVICE u32 lane_row() { return lane_index() / 4; }
WS_DEVICE u32 lane_quarter() { return lane_index() % 4; }

template <class T, class Op>
WS_DEVICE T reduce_quarters(T value, Op op) {
  return reduce_neighbours<4>(value, op);
}

WS_DEVICE int prefix_sum(int value) {
#pragma unroll
  for (int distance = 1; distance < kWaveLanes; distance *= 2) {
    const int earlier = __shfl_up_sync(kAllLanes, value, distance);
    if (lane_index() >= distance) value += earlier;
  }
  return value;
}

WS_DEVICE u64 ballot(bool condition) { return __ballot_sync(kAllLanes, condition); }
WS_DEVICE int count_lanes(bool condition) { return __popc(u32(ballot(condition))); }

WS_DEVICE int count_earlier_lanes(u64 mask) {
  return __popc(u32(mask) & ((1u << lane_index()) - 1));
}

WS_DEVICE u32 shuffle(u32 value, u32 lane) { return __shfl_sync(kAllLanes, value, lane); }
WS_DEVICE int read_lane(int value, int lane) { return shuffle(value, lane); }
WS_YIELDS WS_DEVICE u32 first_lane(bool condition) { return __ffs(u32(ws::ballot(condition))) - 1; }
WS_YIELDS WS_DEVICE u32 wave_max(u32 value) { return __reduce_max_sync(kAllLanes, value); }

WS_DEVICE const u8* shuffle(const u8* address, u32 lane) {
  return reinterpret_cast<const u8*>(__shfl_sync(kAllLanes, u64(address), lane));
}

}  // namespace ws
