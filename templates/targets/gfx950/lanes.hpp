// Moving values between the lanes of a wave, without LDS. All lanes must be active.
//
// A "row" is 16 neighbouring lanes. DPP moves data inside a row; the permlane swaps cross rows.
#pragma once

#include "base.hpp"

namespace ws {

namespace dpp {

constexpr int kSwapNeighbours = 0xB1;  // quad_perm:[1,0,3,2]
constexpr int kSwapPairs = 0x4E;       // quad_perm:[2,3,0,1]
constexpr int kShiftRight = 0x110;     // row_shr, plus the distance
constexpr int kRotateRight = 0x120;    // row_ror, plus the distance
constexpr int kMirror = 0x140;
constexpr int kHalfMirror = 0x141;
constexpr int kBroadcast15 = 0x142;
constexpr int kBroadcast31 = 0x143;
constexpr int kBroadcast = 0x150;  // row_newbcast, plus the lane of the row

// Lanes with no source lane, and rows outside `kRows`, get zero.
template <int kControl, int kRows = 0xF, class T>
WS_DEVICE T move(T value) {
  return bit_cast<T>(
      __builtin_amdgcn_update_dpp(0, bit_cast<int>(value), kControl, kRows, 0xF, false));
}

}  // namespace dpp

// Splits the wave into runs of kLanes lanes, swaps the odd runs of `a` with the even runs of `b`,
// and returns both.
template <int kLanes>
WS_DEVICE u32x2 permlane_swap(u32 a, u32 b) {
  static_assert(kLanes == 16 || kLanes == 32);
  u32x2 both = kLanes == 16 ? __builtin_amdgcn_permlane16_swap(a, b, false, false)
                            : __builtin_amdgcn_permlane32_swap(a, b, false, false);
  if constexpr (kMiscompilesBuiltins) pin(both);  // clang 20 would sink it into a branch.
  return both;
}

// Combines lanes l, l + kStride, l + 2 kStride, ... of the wave; each of them gets the result.
template <int kStride, class T, class Op>
WS_DEVICE T reduce_strided(T value, Op op) {
  static_assert(kStride == 8 || kStride == 16 || kStride == 32 || kStride == 64);
  if constexpr (kStride <= 8) value = op(value, dpp::move<dpp::kRotateRight + 8>(value));
  if constexpr (kStride <= 16) {
    const u32 bits = bit_cast<u32>(value);
    const u32x2 rows = permlane_swap<16>(bits, bits);
    value = op(bit_cast<T>(rows.x), bit_cast<T>(rows.y));
  }
  if constexpr (kStride <= 32) {
    const u32 bits = bit_cast<u32>(value);
    const u32x2 halves = permlane_swap<32>(bits, bits);
    value = op(bit_cast<T>(halves.x), bit_cast<T>(halves.y));
  }
  return value;
}

// Combines each run of kLanes neighbouring lanes; each of them gets the result.
template <int kLanes, class T, class Op>
WS_DEVICE T reduce_neighbours(T value, Op op) {
  static_assert(kLanes == 2 || kLanes == 4 || kLanes == 8 || kLanes == 16 || kLanes == 64);
  value = op(value, dpp::move<dpp::kSwapNeighbours>(value));
  if constexpr (kLanes >= 4) value = op(value, dpp::move<dpp::kSwapPairs>(value));
  if constexpr (kLanes >= 8) value = op(value, dpp::move<dpp::kHalfMirror>(value));
  if constexpr (kLanes >= 16) value = op(value, dpp::move<dpp::kMirror>(value));
  if constexpr (kLanes == 64) value = reduce_strided<16>(value, op);
  return value;
}

// Transposes each four neighbouring lanes: lane 4n + i gets element i of lanes 4n to 4n + 3.
WS_DEVICE u32x4 transpose_neighbours(u32x4 v) {
  const auto near = dpp::move<dpp::kSwapNeighbours, 0xF, u32>;
  const auto far = dpp::move<dpp::kSwapPairs, 0xF, u32>;
  u32x4 other = {near(v.y), near(v.x), near(v.w), near(v.z)};
  v = lane_index() & 1 ? u32x4{other.x, v.y, other.z, v.w} : u32x4{v.x, other.y, v.z, other.w};
  other = {far(v.z), far(v.w), far(v.x), far(v.y)};
  return lane_index() & 2 ? join(other.xy, v.zw) : join(v.xy, other.zw);
}

// In an MFMA's accumulator, four lanes hold the results for one row of the second operand. These
// give that row, and which of the four this lane is.
WS_DEVICE u32 lane_row() { return lane_index() % 16; }
WS_DEVICE u32 lane_quarter() { return lane_index() / 16; }

template <class T, class Op>
WS_DEVICE T reduce_quarters(T value, Op op) {
  return reduce_strided<16>(value, op);
}

// The sum of `value` over lanes 0 to this one.
WS_DEVICE int prefix_sum(int value) {
  value += dpp::move<dpp::kShiftRight + 1>(value);
  value += dpp::move<dpp::kShiftRight + 2>(value);
  value += dpp::move<dpp::kShiftRight + 4>(value);
  value += dpp::move<dpp::kShiftRight + 8>(value);
  value += dpp::move<dpp::kBroadcast15, 0xA>(value);
  value += dpp::move<dpp::kBroadcast31, 0xC>(value);
  return value;
}

// Bit l is lane l's `condition`.
WS_DEVICE u64 ballot(bool condition) { return __builtin_amdgcn_ballot_w64(condition); }
WS_DEVICE int count_lanes(bool condition) { return __builtin_popcountll(ballot(condition)); }

// How many of the bits of `mask` belong to lanes before this one.
WS_DEVICE int count_earlier_lanes(u64 mask) {
  return __builtin_amdgcn_mbcnt_hi(u32(mask >> 32), __builtin_amdgcn_mbcnt_lo(u32(mask), 0));
}

// Each lane names the lane whose `value` it gets. This takes as long as a read of LDS.
WS_DEVICE u32 shuffle(u32 value, u32 lane) { return __builtin_amdgcn_ds_bpermute(4 * lane, value); }

// `lane` must be the same in all lanes.
WS_DEVICE int read_lane(int value, int lane) { return __builtin_amdgcn_readlane(value, lane); }

// The lowest lane in which `condition` holds. There must be one.
WS_YIELDS WS_DEVICE u32 first_lane(bool condition) { return __builtin_ctzll(ballot(condition)); }

// Quicker than `reduce_neighbours`, and the result is known to be uniform.
WS_YIELDS WS_DEVICE u32 wave_max(u32 value) {
  value = reduce_neighbours<16>(value, Max());
  value = larger(value, dpp::move<dpp::kBroadcast15, 0xA>(value));
  value = larger(value, dpp::move<dpp::kBroadcast31, 0xC>(value));
  return read_lane(value, kWaveLanes - 1);
}

}  // namespace ws
