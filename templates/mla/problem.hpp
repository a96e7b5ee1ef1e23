// What an MLA kernel is given: its constants, and the arguments of one call.
//
// A cached token is one vector of latent and rope channels. All of it is the key, and its latent
// channels are also the value, for every head. So the matrix products have a *row* for each head of
// each query, in *row groups* of 16, and read one copy of each KV tile.
#pragma once

#include "../_device/attention/partials.hpp"
#include "../_device/interface.hpp"
#include "interface.hpp"

namespace ws::mla {

using namespace attention;

enum class Dtype { bf16, fp16, fp8_e4m3, mxfp4 };

constexpr int bits_of(Dtype dtype) {
  return dtype == Dtype::mxfp4 ? 4 : dtype == Dtype::fp8_e4m3 ? 8 : 16;
}

// The 16-bit type in which values of `dtype` are held.
constexpr dtypes::Dtype held_as(Dtype dtype) {
  return dtype == Dtype::fp16 ? dtypes::Dtype::fp16 : dtypes::Dtype::bf16;
}

// Whether sequences lie back to back in the cache, or in the pages that kv_indices lists.
enum KvLayout { kContiguous, kPaged };

constexpr int kChunkBytes = 16;  // What a lane moves at once.

struct Problem {
  int heads;
  Dtype q_dtype, kv_dtype;
  int page_size, kv_lora_rank, rope_dim;
  Dtype out_dtype = Dtype::bf16;
  bool causal = true, sinks = false, split_q = false, uniform_q = false;
  bool strided_kv = false, page_table = false;
};

struct Tiling {
  int row_groups;     // That share a sweep over the cache.
  int waves;          // Without sm_90's producer waves, which `threads` does include.
  int stages;         // KV tiles in LDS.
  int least_tiles;    // In a workgroup's share.
  int waves_per_row;  // The waves that divide a row's output channels between them.
  int threads, lds_bytes;
  int tile_tokens = kTileTokens;
  bool gangs = false;          // Whether the sweeps over a request run side by side.
  bool half_partials = false;  // Or else they are fp32.
  int sweep_cost = 0;          // In tiles, of going on to another sweep.
  bool wide = false;           // Whether a wave's accumulators span all row groups.
};

// Both of these, and what follows from them. It is the S of all templates, here and in attention/.
template <Problem kProblem, Tiling kTiling>
struct Shape : ScheduleDefaults {
  static constexpr Dtype kQDtype = kProblem.q_dtype, kKvDtype = kProblem.kv_dtype;
  static constexpr int kHeads = kProblem.heads, kPageSize = kProblem.page_size;
  static constexpr int kValueDim = kProblem.kv_lora_rank, kKeyDim = kValueDim + kProblem.rope_dim;
  static constexpr int kTokenBytes = kKeyDim * bits_of(kKvDtype) / 8;
  static constexpr int kTokenScales = kKvDtype == Dtype::mxfp4 ? kKeyDim / quant::kBlockElems : 0;
  static constexpr dtypes::Dtype kOutDtype = held_as(kProblem.out_dtype);
  static constexpr dtypes::Dtype kRunDtype = held_as(kKvDtype == Dtype::fp16 ? kKvDtype : kQDtype);
  static constexpr bool kCausal = kProblem.causal, kSinks = kProblem.sinks;
  static constexpr bool kSplitQ = kProblem.split_q, kUniformQ = kProblem.uniform_q;
  static constexpr bool kStridedKv = kProblem.strided_kv, kPageTable = kProblem.page_table;

  static constexpr int kRowGroups = kTiling.row_groups, kSweepRows = kRowGroups * kGroupRows;
  static constexpr int kWaves = kTiling.waves, kWavesPerRow = kTiling.waves_per_row;
  static constexpr int kStages = kTiling.stages, kLeastTiles = kTiling.least_tiles;
  static constexpr int kThreads = kTiling.threads, kLdsBytes = kTiling.lds_bytes;
  static constexpr int kTileTokens = kTiling.tile_tokens, kCounterStride = mla::kCounterStride;
  static constexpr bool kGangs = kTiling.gangs, kHalfPartials = kTiling.half_partials;
  static constexpr int kSweepCost = kTiling.sweep_cost;
  static constexpr bool kAlignsShares = kSweepCost > 0;
  static constexpr float kLargestValue = kKvDtype == Dtype::fp8_e4m3 ? 448 : 0;
  static constexpr int kPartialBytes =
      kSweepRows * (kHalfPartials ? 2 * kValueDim + 2 * kRowStatsBytes * kWavesPerRow
                                  : 4 * kValueDim + kRowStatsBytes);

  // With more waves than the rows need, they *specialise*: each computes QK, or PV, or only loads.
  static constexpr bool kSpecialised = kTiling.wide || kWaves > kRowGroups* kWavesPerRow;
  static constexpr bool kComputesQk = true, kComputesPv = true;  // Unless a role overrides them.
  static constexpr int kWaveChannels = kValueDim / kWavesPerRow;
  static constexpr int kLaneRows =
      kTiling.wide ? kRowGroups : ceil_div(kSweepRows * kWavesPerRow * 4, kWaves* kWaveLanes);

  static WS_DEVICE u32 row_group() { return wave_index() / kWavesPerRow % kRowGroups; }
  static WS_DEVICE u32 wave_in_row() { return wave_index() % kWavesPerRow; }
  static WS_DEVICE int sweep_row(int own) {
    if constexpr (kTiling.wide) {
      u32 row = lane_row();
      pin(row);  // Or all that the epilogue derives from it stays in registers during the loop.
      return own * kGroupRows + row;
    }
    return row_group() * kGroupRows + lane_row() + 8 * own;
  }
};

struct Queries {
  const u8* data;
  i64 token_pitch, head_pitch;  // In bytes.
  const float* scale;           // FP8 only.
  float sm_scale;
  const float* sinks;  // One for each head.
  const u8* rope;      // With split_q, the channels that follow the latent ones.
  i64 rope_token_pitch, rope_head_pitch;
};

struct KvCache {
  const u8* data;
  const int* indices;
  const void* scale;  // FP8: one float. MXFP4: a row of E8M0 bytes for each slot.
  u32 scale_pitch;
  u32 pages;
  i64 page_pitch, slot_pitch, scale_page_pitch;  // With strided_kv, in bytes.
};

// What the host has launched, and the memory through which the workgroups merge.
struct Grid {
  u32 sizes;  // The workgroups, and with kGangs the size of a gang in the high half.
  void* partials;
  u32* counters;

  template <class S>
  WS_DEVICE u32 workgroups() const {
    return S::kGangs ? sizes & 0xFFFF : sizes;
  }

  template <class S>
  WS_DEVICE Place place() const {
    return S::kGangs ? find_place(workgroups<S>(), sizes >> 16) : find_place(sizes);
  }

  WS_DEVICE Workspace workspace(const Place& place) const {
    return {partials, counters, place.seat()};
  }
};

// The factors of PV and of QK. The second also takes the scores to base 2.
template <class S>
struct Scales {
  float values = 1, scores;

  WS_DEVICE Scales(const Queries& queries, const KvCache& cache) {
    if constexpr (S::kKvDtype == Dtype::fp8_e4m3) {
      values = load_invariant(static_cast<const float*>(cache.scale));
    }
    scores = queries.sm_scale * kLog2E * values;
    if constexpr (S::kQDtype == Dtype::fp8_e4m3) scores *= load_invariant(queries.scale);
  }
};

}  // namespace ws::mla
