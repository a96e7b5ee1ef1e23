// How a KV tile lies in LDS.
//
// It is eight *bundles* of eight tokens. Tensor cores read one token of every bundle at a
// time: *column* 8j + i is token j of bundle i. To spread that over all banks, bundle i has the
// chunks of each line XORed with i. Padding would do too, but copies to lines that are not aligned
// cost 5% of the bandwidth.
#pragma once

#include "../problem.hpp"

namespace ws::mla {

constexpr int kLineBytes = 128, kLineChunks = kLineBytes / kChunkBytes;
constexpr int kBundles = 8, kBundleTokens = kTileTokens / kBundles;

// The token in a column, and also the column of a token.
WS_DEVICE int column_token(u32 column) {
  return column % kBundles * kBundleTokens + column / kBundles;
}

template <class S, bool = (S::kTokenScales > 0)>
struct alignas(kChunkBytes) KvTile {
  u8 bundles[kBundles][kBundleTokens * S::kTokenBytes];

  WS_DEVICE u8* at(u32 bundle, u32 byte) {
    const u32 in_line = byte % kLineBytes ^ bundle * kChunkBytes;
    return bundles[bundle] + byte / kLineBytes * kLineBytes + in_line;
  }

  WS_DEVICE u8* at(u32 bundle, u32 token, u32 chunk) {
    return at(bundle, token * S::kTokenBytes + chunk * kChunkBytes);
  }

  WS_DEVICE u32x4 scale_pairs(u32, u32, u32) const { return 0; }
  WS_DEVICE f32x4 token_scales(u32) const { return 1; }
};

// An MXFP4 chunk is one block. Its codes widen to 2^-126 times their values, and one bf16 factor
// cannot both undo that and hold any scale. So a token's largest scale is divided out of all its
// blocks' scales, and multiplies its score and its probability instead.
template <class S>
struct KvTile<S, true> : KvTile<S, false> {
  bf16 scales[S::kTokenScales][kBundles / 2][kBundleTokens][2];
  float largest[kTileTokens];  // By column.

  // Both scales are E8M0.
  WS_DEVICE void set_scale(u32 token, u32 chunk, u32 scale, u32 top) {
    const u32 bundle = token / kBundleTokens;
    const int exponent = larger<int>(kUnitScale + 126 + scale - top, 0);
    scales[chunk][bundle / 2][token % kBundleTokens][bundle % 2] = exponent << 7;
  }

  WS_DEVICE void set_largest(u32 token, u32 top) {
    largest[column_token(token)] = unpack_bf16(e8m0_to_bf16x2(top)).x;
  }

  // Of four tokens from `token` on, each in `bundle` (which is even) and in the next.
  WS_DEVICE u32x4 scale_pairs(u32 bundle, u32 token, u32 chunk) const {
    return load<u32x4>(scales[chunk][bundle / 2][token]);
  }

  WS_DEVICE f32x4 token_scales(u32 column) const { return load<f32x4>(&largest[column]); }
};

}  // namespace ws::mla
