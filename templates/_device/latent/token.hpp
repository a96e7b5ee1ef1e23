// What MLA does for a token before attention: it rotates the key and caches it beside the latent,
// and assembles each head's query.
//
// The work is a list of chunks of eight channels, one for a lane: the key's, padded to whole waves;
// every head's rotated ones; then every head's others, if no product makes those. So few waves
// hold two kinds, and none of them waits for more than the position and then its own loads.
#pragma once

#include "../rope.hpp"
#include "cache.hpp"

namespace ws::latent {

struct Problem {
  u32 kv_lora_rank, rope_dim;
  Dtype dtype, table_dtype, out_dtype;
  bool neox;
  bool rope_first = false;  // Whether the rotated channels lead each row.
};

// A token's rows, one for each head.
template <class Element>
struct Heads {
  Element* data;
  i64 stride;
};

template <Problem P>
struct Token {
  using Angles = Rope<P.dtype, P.table_dtype, P.rope_dim, P.neox>;
  static constexpr u32 kRank = P.kv_lora_rank, kRope = P.rope_dim;
  static constexpr u32 kKeyChunks = ceil_div(kRank + kRope, 8 * kWaveLanes) * kWaveLanes;
  static constexpr u32 kLatentAt = P.rope_first ? kRope : 0, kRopeAt = P.rope_first ? 0 : kRank;

  Angles angles;
  u32 chunk;  // This lane's.

  WS_DEVICE bool has_key() const { return uniform(chunk) < kKeyChunks; }

  // `rotated` gets a copy of the rotated key, unless it is null.
  template <class Cache>
  WS_DEVICE void write_key(const u16* kv_c, const u16* k_pe, Cache cache, i64 slot,
                           u16* rotated) const {
    const u32 channel = 8 * chunk;
    Eight values = {};
    if (channel - kLatentAt < kRank) {
      values = Eight::unpack<P.dtype>(load<u32x4>(kv_c + (channel - kLatentAt)));
    } else if (channel - kRopeAt < kRope) {
      values = angles.rotate(k_pe, channel - kRopeAt);
      if (rotated) values.store<P.dtype>(rotated + (channel - kRopeAt), 1);
    }
    cache.write(angles.exists() ? slot : -1, channel, values);
  }

  // Without `q_latent`, only the rotated channels are written.
  WS_DEVICE void write_query(Heads<const u16> q_latent, Heads<const u16> q_pe, u32 heads,
                             Heads<ElementOf<P.out_dtype>> out, const float* scale) const {
    const float factor = inverse_scale<P.out_dtype>(scale);
    const u32 rotating = 8 * (chunk - kKeyChunks), copying = rotating - heads * kRope;
    if (rotating < heads * kRope) {
      const u32 head = rotating / kRope, channel = rotating % kRope;
      const Eight values = angles.rotate(q_pe.data + head * q_pe.stride, channel);
      values.store<P.out_dtype>(out.data + head * out.stride + kRopeAt + channel, factor);
    } else if (q_latent.data && copying < heads * kRank) {
      const u32 head = copying / kRank, channel = copying % kRank;
      const u32x4 bits = load<u32x4>(q_latent.data + head * q_latent.stride + channel);
      const Eight values = Eight::unpack<P.dtype>(bits);
      values.store<P.out_dtype>(out.data + head * out.stride + kLatentAt + channel, factor);
    }
  }
};

}  // namespace ws::latent
