// wgmma: asynchronous matrix instructions that a warpgroup (four waves, from a multiple of four)
// issues together. Call wgmma_fence, issue them, commit them as a wgmma group, and wait for that
// group before touching their registers.
//
// A is 64 x 16, and each wave holds 16 rows of it as for mma_m16n8k16. B lies in LDS. The
// accumulators are laid out as mma_m16n8k16's, one f32x4 for every eight columns.
#pragma once

#include "base.hpp"
#include "memory.hpp"
#include "widths.hpp"

namespace ws {

constexpr u32 kWarpgroupWaves = 4;
constexpr u32 kWarpgroupThreads = kWarpgroupWaves * kWaveLanes;

// Eight columns of B by 64 of K, enough for four wgmmas, in the 128-byte swizzle.
// Bytes 16c to 16c + 15 of column n are chunks[n][c ^ n].
struct alignas(1024) SwizzledTile {
  u32x4 chunks[8][8];
};

// wgmma's matrix descriptor for B: consecutive tiles, and one quarter of their K.
class TileDescriptor {
 public:
  WS_DEVICE explicit TileDescriptor(const SwizzledTile* tiles)
      : bits_(kSwizzle128 | kTileStride | shared_address(tiles) / 16) {}

  // The descriptor `tile` tiles further on, at that quarter of K. A 64-bit addition compiles to one
  // instruction here, and a 32-bit one to three.
  WS_DEVICE TileDescriptor at(u32 tile, u32 quarter = 0) const {
    TileDescriptor moved = *this;
    moved.bits_ += (tile * sizeof(SwizzledTile) + 32 * quarter) / 16;
    return moved;
  }

  // The same, by way of a uniform register. If ptxas has the address in a lane's register instead,
  // it works out every later descriptor there too, and that takes five instructions for one.
  WS_DEVICE TileDescriptor uniform() const {
    TileDescriptor same = *this;
    same.bits_ = kSwizzle128 | kTileStride | __reduce_or_sync(~0u, u32(bits_));
    return same;
  }

  WS_DEVICE u64 bits() const { return bits_; }

 private:
  static constexpr u64 kSwizzle128 = 1ull << 62, kTileStride = sizeof(SwizzledTile) / 16 << 32;

  u64 bits_;
};

// The async proxy fence: lets later wgmmas read the LDS writes that this thread has seen, whether
// from stores or from cp.async.
WS_DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// The compiler cannot see that a wgmma in flight is using its registers. This keeps it from moving
// any use of them across this point.
template <int kCount>
WS_DEVICE void hold_registers(f32x4 (&accumulators)[kCount]) {
#pragma unroll
  for (f32x4& v : accumulators) asm volatile("" : "+f"(v.x), "+f"(v.y), "+f"(v.z), "+f"(v.w));
}

template <int kCount>
WS_DEVICE void hold_registers(u32x4 (&operands)[kCount]) {
#pragma unroll
  for (u32x4& v : operands) asm volatile("" : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w));
}

WS_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
WS_DEVICE void wgmma_commit_group() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits until at most kPending of the latest wgmma groups are unfinished.
template <int kPending>
WS_DEVICE void wgmma_wait_group() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" : : "n"(kPending) : "memory");
}

// How many of `tiles` one instruction takes.
constexpr u32 wgmma_tiles(u32 tiles) {
  return tiles <= 20 || tiles == 22 || tiles == 24 || tiles == 32 ? tiles : 16;
}

// accumulators += A B, for kTiles tiles of B. A wgmma of fewer than three tiles takes as long as
// one of three.
template <u32 kTiles>
WS_DEVICE void wgmma_bf16(u32x4 a, TileDescriptor b, f32x4* accumulators) {
  constexpr u32 kTaken = wgmma_tiles(kTiles);
  WS_ANY_WIDTH("k16.f32.bf16.bf16", "1, 1, 1, 0")
  if constexpr (kTiles > kTaken) {
    wgmma_bf16<kTiles - kTaken>(a, b.at(kTaken), accumulators + kTaken);
  }
}

// accumulators = A B, or with kAdds accumulators += A B, on e4m3 and for 32 of K. A register of A
// is four values where mma_m16n8k16's is two, and a tile of B has 128 of K. Sums keep only about 14
// bits, so add them to fp32 totals every few instructions.
template <u32 kTiles, bool kAdds>
WS_DEVICE void wgmma_fp8(u32x4 a, TileDescriptor b, f32x4* accumulators) {
  constexpr u32 kTaken = wgmma_tiles(kTiles);
  static_assert(kTaken == kTiles);
  if constexpr (kAdds) {
    WS_ANY_WIDTH("k32.f32.e4m3.e4m3", "1, 1, 1")
  } else {
    WS_ANY_WIDTH("k32.f32.e4m3.e4m3", "0, 1, 1")
  }
}

// accumulators = A B, or with kAdds accumulators += A B, for 8 tiles of B. A lies in LDS too, a row
// to a line.
template <bool kAdds>
WS_DEVICE void wgmma_bf16_n64(TileDescriptor a, TileDescriptor b, f32x4* accumulators) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 "
               "{" WS_NAMES8 "}, %32, %33, %34, 1, 1, 0, 0;"
               : WS_SUMS8
               : "l"(a.bits()), "l"(b.bits()), "n"(int(kAdds)));
}

// accumulators += A B, where B is *transposed*: a tile has 64 of its columns for eight of K, and
// the next tile the other eight. The second 64 columns lie kColumnStride tiles further on.
template <u32 kColumnStride>
WS_DEVICE void wgmma_bf16_n128_trans(u32x4 a, TileDescriptor b, f32x4* accumulators) {
  const u64 bits = b.bits() + (kColumnStride * sizeof(SwizzledTile) / 16 << 16);
  asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 "
               "{" WS_NAMES16 "}, {%64, %65, %66, %67}, %68, 1, 1, 1, 1;"
               : WS_SUMS16
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(bits));
}

// As wgmma_bf16, in half precision.
template <u32 kTiles, bool kTransposed>
WS_DEVICE void wgmma_half(u32x4 a, TileDescriptor b, f32x4* accumulators) {
  constexpr u32 kTaken = wgmma_tiles(kTiles);
  static_assert(kTaken == kTiles || !kTransposed);
  if constexpr (kTransposed) {
    WS_ANY_WIDTH("k16.f32.f16.f16", "1, 1, 1, 1")
  } else {
    WS_ANY_WIDTH("k16.f32.f16.f16", "1, 1, 1, 0")
  }
  if constexpr (kTiles > kTaken) {
    wgmma_half<kTiles - kTaken, false>(a, b.at(kTaken), accumulators + kTaken);
  }
}

#undef WS_ANY_WIDTH
#undef WS_WIDTH

// The names under which these were released.
constexpr u32 kGroupWaves = kWarpgroupWaves, kGroupThreads = kWarpgroupThreads;
WS_DEVICE void show_lds_to_products() { fence_async_proxy(); }
WS_DEVICE void open_batch() { wgmma_fence(); }
WS_DEVICE void commit_batch() { wgmma_commit_group(); }
template <int kPending>
WS_DEVICE void wait_for_batches() {
  wgmma_wait_group<kPending>();
}

}  // namespace ws
