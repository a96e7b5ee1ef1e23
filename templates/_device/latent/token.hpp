// What MLA does for a token before attention: it rotates the key and caches it beside the latent,
// and assembles each head's query.
//
// The work is a list of chunks of eight channels, one for a lane: the key's, padded to whole waves;
// every head's rotated ones; then every head's others, if no product makes those. So few waves
// hold two kinds. A lane reads its chunk of all its tokens before it writes any, and so waits for
// memory twice: for the positions, and then for the values and their angles.
#pragma once

#include "../rope.hpp"
#include "cache.hpp"

namespace ws::latent {

struct Problem {
  u32 kv_lora_rank, rope_dim;
  Dtype dtype, kv_dtype, table_dtype, out_dtype;
  bool neox;
  bool rope_first;  // Whether the rotated channels lead each row.
};

// A row for each token and head.
template <class Element>
struct Rows {
  Element* data;
  i64 token_stride, head_stride;

  WS_DEVICE Element* at(u32 token, u32 head = 0) const {
    return data + token * token_stride + head * head_stride;
  }
};

template <Problem P>
struct Tokens {
  using Angles = Rope<P.dtype, P.table_dtype, P.rope_dim, P.neox>;
  static constexpr u32 kRank = P.kv_lora_rank, kRope = P.rope_dim;
  static constexpr u32 kKeyChunks = ceil_div(kRank + kRope, 8 * kWaveLanes) * kWaveLanes;
  static constexpr u32 kLatentAt = P.rope_first ? kRope : 0, kRopeAt = P.rope_first ? 0 : kRank;

  const i64 *positions, *slots;
  u32 tokens, queries, heads;
  typename Angles::Table cos, sin;
  u32 max_position;
  Rows<const u16> kv_c, k_pe, q_pe;
  Cache<P.kv_dtype, kRank + kRope> cache;
  const float *kv_scale, *q_scale;  // Of FP8. These may be null, as may the next two.
  u16* k_pe_out;
  Rows<const u16> q_latent;
  Rows<ElementOf<P.out_dtype>> out;
  bool skip_padding;

  // Takes this lane's chunk of kCount tokens. Waits for the launch before.
  template <int kCount>
  WS_DEVICE void run(u32 first, u32 chunk) const {
    wait_for_previous_launch();
    allow_next_launch();
    const bool has_key = uniform(chunk) < kKeyChunks;
    const u32 end = has_key ? tokens : queries;
    if (first >= end) return;

    // All the scalar loads go out together. An absent scale reads a slot, to need no branch.
    Token<kCount> each;
    constexpr bool kHasFp8 = P.kv_dtype == Dtype::fp8_e4m3 || P.out_dtype == Dtype::fp8_e4m3;
    const float* scale = has_key ? kv_scale : q_scale;
#pragma unroll
    for (int n = 0; n < kCount; ++n) {
      each.index[n] = smaller(first + n, end - 1);  // Past the end, the last is done again.
      each.position[n] = load_uniform(positions + each.index[n]);
      each.slot[n] = load_uniform(slots + each.index[n]);
    }
    const float found = kHasFp8 ? load_uniform(scale ? scale : (const float*)slots) : 1;
    for (const i64 slot : each.slot) load_argument(slot);
    if (kHasFp8) load_argument(found);

    const float factor = kHasFp8 && scale ? 1 / found : 1;
    if (has_key) write_keys(each, 8 * chunk, factor);
    else write_queries(each, 8 * (chunk - kKeyChunks), factor);
  }

  template <int kCount>
  struct Token {
    u32 index[kCount];
    i64 position[kCount], slot[kCount];
  };

  template <int kCount>
  WS_DEVICE void read(const Token<kCount>& each, Rows<const u16> rows, u32 head, u32 channel,
                      Eight (&values)[kCount]) const {
#pragma unroll
    for (int n = 0; n < kCount; ++n) {
      values[n] = Eight::unpack<P.dtype>(load<u32x4>(rows.at(each.index[n], head) + channel));
    }
  }

  template <int kCount>
  WS_DEVICE void rotate(const Token<kCount>& each, Rows<const u16> rows, u32 head, u32 channel,
                        Eight (&values)[kCount]) const {
#pragma unroll
    for (int n = 0; n < kCount; ++n) {
      const Angles angles(cos, sin, each.position[n], max_position);
      values[n] = angles.rotate(rows.at(each.index[n], head), channel);
    }
  }

  template <int kCount>
  WS_DEVICE void write_keys(const Token<kCount>& each, u32 channel, float factor) const {
    Eight values[kCount] = {};
    const bool rotates = channel - kRopeAt < kRope;
    if (rotates) rotate(each, k_pe, 0, channel - kRopeAt, values);
    else if (channel - kLatentAt < kRank) read(each, kv_c, 0, channel - kLatentAt, values);
#pragma unroll
    for (int n = 0; n < kCount; ++n) {
      const bool has_angles = u64(each.position[n]) < max_position;
      cache.write(has_angles ? each.slot[n] : -1, channel, values[n], factor);
      if (!rotates || !k_pe_out) continue;
      values[n].template store<P.dtype>(k_pe_out + u64(each.index[n]) * kRope + channel - kRopeAt,
                                        1);
    }
  }

  template <int kCount>
  WS_DEVICE void write_queries(const Token<kCount>& each, u32 rotating, float factor) const {
    Eight values[kCount];
    const u32 copying = rotating - heads * kRope;
    u32 head, channel;
    if (rotating < heads * kRope) {
      head = rotating / kRope, channel = kRopeAt + rotating % kRope;
      rotate(each, q_pe, head, rotating % kRope, values);
    } else if (q_latent.data && copying < heads * kRank) {
      head = copying / kRank, channel = kLatentAt + copying % kRank;
      read(each, q_latent, head, copying % kRank, values);
    } else {
      return;
    }
#pragma unroll
    for (int n = 0; n < kCount; ++n) {
      if (skip_padding && each.slot[n] < 0) continue;
      values[n].template store<P.out_dtype>(out.at(each.index[n], head) + channel, factor);
    }
  }
};

}  // namespace ws::latent
