// The cache of sparse attention's indexer. A page holds its tokens' FP8 keys, then their scales.
#pragma once

namespace ws::indexer {

constexpr u32 kChannels = 128;  // Of a key, and of each head of a query.

enum class Layout {
  plain,     // Key after key.
  shuffled,  // Runs of 16 keys, in which their chunks of 16 bytes take turns: an MFMA's order.
};

// Byte offsets within a page.
template <u32 kPageSize, Layout kLayout>
struct Page {
  static constexpr u32 kSize = kPageSize;
  static constexpr bool kShuffled = kLayout == Layout::shuffled;
  static constexpr bool kAligned = kSize % 4 == 0;  // To 16 bytes; otherwise to 4.

  static WS_DEVICE u32 chunk(u32 token, u32 index) {
    if (!kShuffled) return token * kChannels + index * 16;
    return token / 16 * 16 * kChannels + index * 256 + token % 16 * 16;
  }

  static WS_DEVICE u32 scale(u32 token) { return kSize * kChannels + token * sizeof(float); }
};

}  // namespace ws::indexer
