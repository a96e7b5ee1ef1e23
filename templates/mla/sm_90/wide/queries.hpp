// Brings a sweep's queries to LDS, in the 16-bit type that the cache is multiplied in.
#pragma once

#include "../../query.hpp"
#include "tile.hpp"

namespace ws::mla::wide {

// By the kThreads threads from a multiple of that. Four lanes share a row, and each has sixteen
// channels of every slab.
template <class S, int kThreads>
class QueryStager {
  using T = Tile<S::kKeyDim>;
  static constexpr bool kHalf = S::kKvDtype == Dtype::fp8_e4m3;
  static constexpr int kStepRows = smaller(kThreads / 4, S::kSweepRows);
  static constexpr int kSteps = S::kSweepRows / kStepRows;

 public:
  // For bf16 queries and an FP8 cache, `scales` gets what each row was divided by.
  static WS_DEVICE void run(const Queries& queries, const Segment<S>& segment, T& tile,
                            float* scales = nullptr) {
    if (kThreads > 4 * kStepRows && row(0) >= kStepRows) return;
    const auto source = [&](int step) { return QueryRuns<S>::find(queries, segment, row(step)); };
    if constexpr (S::kQDtype == Dtype::bf16) {
      for_slabs([&](int step, int slab) {
#pragma unroll
        for (u32 n = 0; n < 2; ++n) {
          const u32 chunk = lane_quarter() + 4 * n;
          copy_chunk_to_shared(place(tile, step, slab, chunk),
                               source(step) + (slab * kSlabChunks + chunk) * kChunkBytes);
        }
      });
      wait_for_all_copies();
      if constexpr (kHalf) narrow_to_half(tile, scales);
    } else {
      u32x2 codes[kSteps][T::kSlabs][2];
      for_slabs([&](int step, int slab) {
        const u8* own = source(step) + 16 * lane_quarter() + slab * kSlabChannels;
        codes[step][slab][0] = load<u32x2>(own), codes[step][slab][1] = load<u32x2>(own + 8);
      });
      const auto widen = [](u32x2 words) {
        if constexpr (kHalf) return join(fp8_to_half(words.x), fp8_to_half(words.y));
        else return join(pack_bf16(unpack_fp8(words.x)), pack_bf16(unpack_fp8(words.y)));
      };
      for_slabs([&](int step, int slab) {
        write(tile, step, slab, widen(codes[step][slab][0]), widen(codes[step][slab][1]));
      });
    }
    fence_async_proxy();
  }

 private:
  static WS_DEVICE u32 row(int step) { return step * kStepRows + thread_index() % kThreads / 4; }

  static WS_DEVICE u32x4* place(T& tile, int step, int slab, u32 chunk) {
    return tile.at(slab, chunk_offset(row(0), chunk)) + step * kStepRows * kSlabChunks;
  }

  template <class Visit>
  static WS_DEVICE void for_slabs(Visit visit) {
#pragma unroll
    for (int n = 0; n < kSteps * T::kSlabs; ++n) visit(n / T::kSlabs, n % T::kSlabs);
  }

  // A word of FP8 keys widens to an even pair of channels and an odd one. To match, the even pairs
  // of sixteen channels go to one chunk, and the odd pairs to the next.
  static WS_DEVICE void write(T& tile, int step, int slab, u32x4 a, u32x4 b) {
    store(place(tile, step, slab, 2 * lane_quarter()), kHalf ? u32x4{a.x, a.z, b.x, b.z} : a);
    store(place(tile, step, slab, 2 * lane_quarter() + 1), kHalf ? u32x4{a.y, a.w, b.y, b.w} : b);
  }

  // In place, and divided by a power of two that leaves the row's largest between 128 and 256.
  static WS_DEVICE void narrow_to_half(T& tile, float* scales) {
    sync_wave();
#pragma unroll 1
    for (int step = 0; step < kSteps; ++step) {
      u32x4 chunks[2 * T::kSlabs], largest = 0;
#pragma unroll
      for (int n = 0; n < 2 * T::kSlabs; ++n) {
        chunks[n] = load<u32x4>(place(tile, step, n / 2, 2 * lane_quarter() + n % 2));
#pragma unroll
        for (int i = 0; i < 4; ++i)
          largest[i] = larger_u16x2(largest[i], chunks[n][i] & 0x7FFF7FFF);
      }
      const u32 pair =
          larger_u16x2(larger_u16x2(largest.x, largest.y), larger_u16x2(largest.z, largest.w));
      const u32 scale =
          larger(reduce_quarters(larger(pair & 0xFFFF, pair >> 16), Max{}) >> 7, 8u) - 7;
      const float factor = e8m0_to_float(2 * kUnitScale - scale);
      const auto narrow = [&](u32x4 pairs) {
        return join(pack_half(unpack_bf16(low_half(pairs)) * factor),
                    pack_half(unpack_bf16(high_half(pairs)) * factor));
      };
#pragma unroll
      for (int slab = 0; slab < T::kSlabs; ++slab) {
        write(tile, step, slab, narrow(chunks[2 * slab]), narrow(chunks[2 * slab + 1]));
      }
      if (lane_quarter() == 0) scales[row(step)] = e8m0_to_float(scale);
    }
  }
};

// By a producer warpgroup, which gets to a segment well before those that will stage its queries.
template <class S>
WS_DEVICE void prefetch_queries(const Queries& queries, const Segment<S>& segment) {
  constexpr u32 kRowBytes = S::kKeyDim * QueryRuns<S>::kBytes, kStep = 128;
  const u8* row = QueryRuns<S>::find(queries, segment, thread_index() % kWarpgroupThreads / 2);
#pragma unroll
  for (u32 byte = 0; byte < kRowBytes; byte += kStep) {
    prefetch(row + smaller(byte + thread_index() % 2 * kStep / 2, kRowBytes - 1));
  }
}

}  // namespace ws::mla::wide
