// Products that a *group*, four waves from a multiple of four, issues together. They run while the
// waves go on: open a batch, issue its products, commit it, and wait before touching its registers.
//
// A is 64 x 16, and each wave holds 16 rows of it as for mma_m16n8k16. B lies in LDS. The sums are
// as mma_m16n8k16 leaves them, one f32x4 for every eight columns.
#pragma once

#include "memory.hpp"

namespace ws {

constexpr u32 kGroupWaves = 4;
constexpr u32 kGroupThreads = kGroupWaves * kWaveLanes;

// Eight columns of B, for four products. Bytes 16c to 16c + 15 of column n are chunks[n][c ^ n].
struct alignas(1024) SwizzledTile {
  u32x4 chunks[8][8];
};

// Names B for a product: consecutive tiles, from one of the four quarters of their K.
class TileDescriptor {
 public:
  WS_DEVICE explicit TileDescriptor(const SwizzledTile* tiles) : address_(shared_address(tiles) / 16) {}

  WS_DEVICE TileDescriptor at(u32 tile, u32 quarter = 0) const {
    TileDescriptor moved = *this;
    moved.address_ += (tile * sizeof(SwizzledTile) + 32 * quarter) / 16;
    return moved;
  }

  WS_DEVICE u64 bits() const {
    constexpr u32 kSwizzle128 = 1 << 30, kTileStride = sizeof(SwizzledTile) / 16;
    return bit_cast<u64>(u32x2{address_, kSwizzle128 | kTileStride});
  }

 private:
  u32 address_;
};

// Lets products read what this wave has seen written to LDS by stores or copies of chunks.
WS_DEVICE void show_lds_to_products() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// The compiler cannot see when products use their registers. It moves no use of these across this.
template <int kCount>
WS_DEVICE void hold_registers(f32x4 (&sums)[kCount]) {
#pragma unroll
  for (f32x4& v : sums) asm volatile("" : "+f"(v.x), "+f"(v.y), "+f"(v.z), "+f"(v.w));
}

template <int kCount>
WS_DEVICE void hold_registers(u32x4 (&operands)[kCount]) {
#pragma unroll
  for (u32x4& v : operands) asm volatile("" : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w));
}

WS_DEVICE void open_batch() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
WS_DEVICE void commit_batch() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
WS_DEVICE void wait_for_batches() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" : : "n"(kPending) : "memory");
}

#define WS_SUMS(n) "+f"(sums[n].x), "+f"(sums[n].y), "+f"(sums[n].z), "+f"(sums[n].w)
#define WS_WGMMA(columns, operands, ...)                                                           \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32.bf16.bf16 " operands          \
               ", 1, 1, 1, 0;"                                                                     \
               : __VA_ARGS__                                                                       \
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b.bits()))

// sums += A B, for kTiles tiles of B. Eight are enough for an instruction to run at full rate.
template <u32 kTiles>
WS_DEVICE void wgmma_bf16(u32x4 a, TileDescriptor b, f32x4* sums) {
  constexpr u32 kTaken = kTiles >= 8 ? 8 : kTiles >= 6 ? 6 : kTiles >= 4 ? 4 : smaller(kTiles, 2u);
  if constexpr (kTaken == 1) {
    WS_WGMMA(8, "{%0,%1,%2,%3}, {%4,%5,%6,%7}, %8", WS_SUMS(0));
  } else if constexpr (kTaken == 2) {
    WS_WGMMA(16, "{%0,%1,%2,%3,%4,%5,%6,%7}, {%8,%9,%10,%11}, %12", WS_SUMS(0), WS_SUMS(1));
  } else if constexpr (kTaken == 4) {
    WS_WGMMA(32, "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15}, {%16,%17,%18,%19}, %20",
             WS_SUMS(0), WS_SUMS(1), WS_SUMS(2), WS_SUMS(3));
  } else if constexpr (kTaken == 6) {
    WS_WGMMA(48,
             "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,"
             "%23}, {%24,%25,%26,%27}, %28",
             WS_SUMS(0), WS_SUMS(1), WS_SUMS(2), WS_SUMS(3), WS_SUMS(4), WS_SUMS(5));
  } else {
    WS_WGMMA(64,
             "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,"
             "%23,%24,%25,%26,%27,%28,%29,%30,%31}, {%32,%33,%34,%35}, %36",
             WS_SUMS(0), WS_SUMS(1), WS_SUMS(2), WS_SUMS(3), WS_SUMS(4), WS_SUMS(5), WS_SUMS(6),
             WS_SUMS(7));
  }
  if constexpr (kTiles > kTaken) wgmma_bf16<kTiles - kTaken>(a, b.at(kTaken), sums + kTaken);
}

#undef WS_WGMMA
#undef WS_SUMS

}  // namespace ws
