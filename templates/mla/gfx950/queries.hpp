// Brings a sweep's queries into registers, as the MFMA operand that suits the cache.
//
// Sixteen lanes convert each row and write it to LDS laid out like a token, so the waves of a row
// group share the conversion and read their operands just as they read keys.
#pragma once

#include "../query.hpp"
#include "tile.hpp"

namespace ws::mla {

// An MFMA operand: the lane's quarter of one piece of its row, or zeros past the row's end.
template <int kRowBytes>
WS_DEVICE u32x4 fragment(Subtile<kRowBytes>& rows, int piece) {
  if (piece >= rows.kPieces) return {};
  const u32 chunk = swizzle(lane_row(), lane_quarter());
  const u32 own = opaque(lane_row() * kPieceBytes + chunk * kChunkBytes);
  const u32x4 bytes = load<u32x4>(rows.pieces[piece][0][0] + own);
  return rows.holds(piece, lane_quarter()) ? bytes : u32x4{};
}

// An FP8 operand: one K step, of 128 channels.
template <int kRowBytes>
WS_DEVICE u32x8 fp8_fragment(Subtile<kRowBytes>& rows, int step) {
  return join(fragment(rows, 2 * step), fragment(rows, 2 * step + 1));
}

// FP8 keeps 4 of a value's significant bits. A second FP8 term holds 16 times the remainder, which
// is the other 4 of a bf16. A half needs a third.
constexpr int kRemainderShift = 4;

// Whether FP8 queries go to the MFMA as they are.
template <class S>
constexpr bool kAsCodes = bits_of(S::kKvDtype) < 16;

// For a 16-bit cache. `multiply` adds the n-th of QK's kMfmas products to `acc`.
template <class S, bool = bits_of(S::kKvDtype) == 16>
struct Query {
  static constexpr int kMfmas = S::kKeyDim / 32;

  struct Storage {
    Subtile<S::kKeyDim * sizeof(bf16)> rows;
  };

  u32x4 fragments[kMfmas];
  static constexpr float scale = 1;

  static WS_DEVICE void write(Storage& storage, u32 row, const QueryRuns<S>& own) {
#pragma unroll
    for (int run = 0; run < own.kRuns; ++run) {
      if (own.holds(run)) store(storage.rows.at(row, own.channel(run) * 2), own.runs[run]);
    }
  }

  WS_DEVICE void read(Storage& storage) {
#pragma unroll
    for (int n = 0; n < kMfmas; ++n) fragments[n] = fragment(storage.rows, n);
  }

  WS_DEVICE f32x4 product(u32x4 keys, int n, f32x4 acc) const {
    if constexpr (S::kKvDtype == Dtype::fp16) return mfma_f32_16x16x32_f16(keys, fragments[n], acc);
    else return mfma_f32_16x16x32_bf16(keys, fragments[n], acc);
  }

  WS_DEVICE f32x4 multiply(u32x4 keys, u32 /* key_scale */, int n, f32x4 acc) const {
    acc = product(keys, n, acc);
    space_chain<4>();
    return acc;
  }
};

// For an FP8 or MXFP4 cache. A 16-bit row is scaled by a power of two and split in FP8 terms.
// That is exact for all elements within a factor of 2^13 of the row's largest.
template <class S>
struct Query<S, false> {
  static constexpr int kMfmas = ceil_div(S::kKeyDim, 128);
  static constexpr int kTerms = S::kQDtype == Dtype::fp16 ? 3 : S::kQDtype == Dtype::bf16 ? 2 : 1;

  struct Storage {
    Subtile<S::kKeyDim> terms[kTerms];
    float scales[kGroupRows];
  };

  u32x8 steps[kMfmas][kTerms];
  float scale;

  static WS_DEVICE u32x4 split(f32x4 rest) {
    u32x4 terms = 0;
#pragma unroll
    for (int term = 0; term < kTerms; ++term) {
      terms[term] = pack_fp8(rest);
      rest = (rest - unpack_fp8(terms[term])) * float(1 << kRemainderShift);
    }
    return terms;
  }

  static WS_DEVICE void write(Storage& storage, u32 row, const QueryRuns<S>& own) {
    const u32 scale = own.scale();
    storage.scales[row] = e8m0_to_float(scale);
    u8* const first =
        storage.terms[0].pieces[0][0][0] + opaque(storage.terms[0].offset(row, own.channel(0)));
#pragma unroll
    for (int run = 0; run < own.kRuns; ++run) {
      u32x4 low = own.runs[run].x, high = own.runs[run].y;
      if constexpr (kTerms > 1) {
        low = split(own.scaled(run, 0, scale)), high = split(own.scaled(run, 1, scale));
      }
      if (!own.holds(run)) continue;
#pragma unroll
      for (int term = 0; term < kTerms; ++term) {
        store(
            first + term * sizeof(storage.terms[0]) + 2 * run * sizeof(storage.terms[0].pieces[0]),
            u32x2{low[term], high[term]});
      }
    }
  }

  WS_DEVICE void read(Storage& storage) {
    scale = storage.scales[lane_row()];
#pragma unroll
    for (int step = 0; step < kMfmas; ++step) {
#pragma unroll
      for (int term = 0; term < kTerms; ++term) {
        steps[step][term] = fp8_fragment(storage.terms[term], step);
      }
    }
  }

  WS_DEVICE f32x4 multiply(auto keys, u32 key_scale, int step, f32x4 acc) const {
#pragma unroll
    for (int term = 0; term < kTerms; ++term) {
      acc = mfma_scale_f32_16x16x128_f8f6f4(keys, key_scale, steps[step][term],
                                            kUnitScale - term * kRemainderShift, acc);
      space_chain<8>();
    }
    return acc;
  }
};

// Carries a sweep's row groups through LDS one by one. The first four waves load and convert.
template <class S>
class QueryLoader {
  static WS_DEVICE bool is_loading() {
    return S::kSpecialised ? S::kComputesQk : S::kWaves == 4 || wave_index() < 4;
  }
  static WS_DEVICE u32 row() { return thread_index() / kRowLanes % kGroupRows; }

  QueryRuns<S> first_;  // The prologue loads one row group; all would take too many registers.

 public:
  WS_DEVICE QueryLoader(const Queries& queries, const Segment<S>& segment) {
    if (is_loading()) first_.template fetch<kAsCodes<S>>(queries, segment, row());
  }

  // `storage` is free again after the workgroup's next barrier.
  WS_DEVICE Query<S> distribute(typename Query<S>::Storage& storage, const Queries& queries,
                                const Segment<S>& segment) const {
    QueryRuns<S> groups[S::kRowGroups] = {first_};
#pragma unroll
    for (int group = 1; group < S::kRowGroups; ++group) {
      if (is_loading())
        groups[group].template fetch<kAsCodes<S>>(queries, segment, group * kGroupRows + row());
    }
    Query<S> query;
#pragma unroll
    for (int group = 0; group < S::kRowGroups; ++group) {
      if (group > 0) sync_workgroup();
      if (is_loading()) {
        // Only some lanes use the last run. If clang left its load unfinished for the others, it
        // would put a full wait into the main loop.
        pin(groups[group].runs[QueryRuns<S>::kRuns - 1]);
        Query<S>::write(storage, row(), groups[group]);
      }
      sync_workgroup();
      if (S::row_group() == group && S::kComputesQk) query.read(storage);
    }
    return query;
  }
};

}  // namespace ws::mla
