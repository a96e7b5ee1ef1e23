// The indexer's product on gfx950. A wave scores a strip of keys, straight from its registers.
//
// An MFMA multiplies 16 heads by a run of 16 keys, over all channels. It leaves each lane four
// heads of one key, so the sum over heads stays within the lane until the very end.
#pragma once

#include "../strip.hpp"

namespace ws::indexer {

template <u32 kHeads>
struct Scorer {
  // The chunks lie in the order of the lanes that read them.
  struct Query {
    u32x4 chunks[kHeads / 16][2][kWaveLanes];
    float weights[kHeads];
  };

  // The waves before these go straight to their keys, which are as many bytes as a compute unit can
  // have in flight.
  static constexpr u32 kFirstStagingWave = 4;
  static constexpr bool kKeepsInStep = true;

  // Starts copying a query to LDS. kWaves waves call it, of which this is number `wave`.
  template <u32 kWaves>
  static WS_DEVICE void stage(Query& query, const u8* heads, u32 stride, const float* weights,
                              u32 wave) {
    const Buffer codes(heads, (kHeads - 1) * stride + kChannels);
    for (u32 part = wave; part < kHeads / 8; part += kWaves) {
      const u32 head = part / 2 * 16 + lane_row(), chunk = part % 2 * 4 + lane_quarter();
      copy_global_to_shared<16>(query.chunks[part / 2][part % 2], codes,
                                head * stride + 16 * chunk);
    }
    if (const u32 first = wave * kWaveLanes; first + lane_index() < kHeads) {
      copy_global_to_shared<4>(query.weights + first, Buffer(weights, 4 * kHeads),
                               4 * (first + lane_index()));
    }
  }

  // Between the loads of a strip and its scales, which stay in flight, and a barrier.
  static WS_DEVICE void finish_staging() { keep_order(), wait_for_loads<2 * kRuns + 1>(); }

  // Zeros, with no branch, if the page does not exist.
  template <Cache kCache>
  static WS_DEVICE u32x4 load_chunk(const u8* page, bool exists, u32 offset) {
    return Buffer(page, exists ? 1u << 31 : 0).load<u32x4, kCache>(offset);
  }

  // Waits for a strip's loads. It is in the MFMA's order already.
  static WS_DEVICE void arrange(Strip& keys) {
#pragma unroll
    for (auto& run : keys) pin(run[0]), pin(run[1]);
  }

  // The weighted sum over heads, for this lane's key in run lane_quarter().
  static WS_DEVICE float score(const Query& query, const Strip& keys) {
    // Product n is summed behind the MFMA of product n + kLag, and heads are read a round ahead.
    constexpr u32 kProducts = kHeads / 16 * kRuns, kLag = 2;
    u32x8 heads[kHeads / 16];
    f32x4 factors[kHeads / 16], products[kProducts];
    const auto read = [&](u32 tile) {
      heads[tile] = join(query.chunks[tile][0][lane_index()], query.chunks[tile][1][lane_index()]);
      factors[tile] = load<f32x4>(query.weights + 16 * tile + 4 * lane_quarter());
    };
    float sums[kRuns] = {};
    read(0);
#pragma unroll
    for (u32 n = 0; n < kProducts + kLag; ++n) {
      if (n % kRuns == 0 && n + kRuns < kProducts) read(n / kRuns + 1);
      if (n < kProducts) {
        const u32x8 key = join(keys[n % kRuns][0], keys[n % kRuns][1]);
        products[n] = mfma_f32_16x16x128_fp8(heads[n / kRuns], key, f32x4{});
      }
      keep_order();
      if (n >= kLag) add(sums[(n - kLag) % kRuns], factors[(n - kLag) / kRuns], products[n - kLag]);
      keep_order();
    }
    return add_across<32>(add_across<16>(sums[0], sums[1]), add_across<16>(sums[2], sums[3]));
  }

 private:
  static WS_DEVICE void add(float& sum, f32x4 factors, f32x4 products) {
#pragma unroll
    for (u32 n = 0; n < 4; ++n) sum = multiply_add(factors[n], positive_part(products[n]), sum);
    pin(sum);  // Or clang would pair the sums into packed FP32, which waits for MFMAs to end.
  }

  // As integers, since a float maximum would first spend an instruction on quieting NaNs.
  static WS_DEVICE float positive_part(float x) {
    return bit_cast<float>(larger(bit_cast<int>(x), 0));
  }

  // Adds lanes that are kLanes apart: the lower gets the sum of `a`, and the upper that of `b`.
  template <int kLanes>
  static WS_DEVICE float add_across(float a, float b) {
    const u32x2 both = permlane_swap<kLanes>(bit_cast<u32>(a), bit_cast<u32>(b));
    return bit_cast<float>(both.x) + bit_cast<float>(both.y);
  }
};

}  // namespace ws::indexer
