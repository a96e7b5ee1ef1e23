// QK, with sliced K: each wave takes a quarter of the channels, its *slice*, and as many of the
// tile's columns as that leaves it. So it needs few of the queries, and every key is widened once.
#pragma once

#include "formats.hpp"
#include "tile.hpp"

namespace ws::mla {

constexpr int kSlices = 4;
constexpr int kPaddedColumns = kTileTokens + 8;  // Spreads the rows over the banks.

template <class S>
constexpr int kConsumerThreads = S::kWaves * kWaveLanes;

template <class S>
using SliceScores = float[kSlices][S::kSweepRows][kPaddedColumns];

// A sweep's queries, permuted to match the keys. A lane widens one word of a chunk of keys into
// kPairs pairs; the channels for every lane's pair p are the p-th 16 bytes of that chunk here.
template <class S>
struct alignas(16) QueryStorage {
  using F = Format<S::kKvDtype>;

  u32 rows[S::kSweepRows][S::kKeyDim / 2 + 4];  // The padding spreads the rows over the banks.

  // Returns what the row was divided by.
  WS_DEVICE float write(u32 row, const QueryRuns<S>& own) {
    const u32 scale = F::query_scale(own);
    const u32 place = thread_index() % F::kPairs;  // Which run of a chunk of keys the lane has.
#pragma unroll
    for (int run = 0; run < own.kRuns; ++run) {
      if (!own.holds(run)) continue;
      const u32x4 pairs = F::queries(own, run, scale);
      u32* first = &rows[row][own.channel(run) / 2 - 4 * place + 4 / F::kPairs * place];
#pragma unroll
      for (int pair = 0; pair < F::kPairs; ++pair) {
        Vector<u32, 4 / F::kPairs> words;
#pragma unroll
        for (int n = 0; n < 4 / F::kPairs; ++n) words[n] = pairs[n * F::kPairs + pair];
        store(first + 4 * pair, words);
      }
    }
    return e8m0_to_float(scale);
  }

  // A tensor core's operand: 16 channels of a row group.
  WS_DEVICE u32x4 read(int group, u32 channel) const {
    const u32* row = rows[group * kGroupRows + lane_index() % 16];
    return ldmatrix_x4(row + lane_index() / 16 * 4 + channel / 2);
  }
};

// If they are few enough the queries move on to registers, and the slices' scores take their LDS.
template <class S>
constexpr bool kQueriesHeld = S::kRowGroups == 1 && S::kKeyDim <= 768;

template <class S, bool = kQueriesHeld<S>>
struct ScoreStorage {
  union {
    QueryStorage<S> queries;
    SliceScores<S> slices;
  };
};

template <class S>
struct ScoreStorage<S, false> {
  QueryStorage<S> queries;
  SliceScores<S> slices;
};

template <class S>
class Scorer {
  using F = Format<S::kKvDtype>;
  // The slices take *strips* of channels in turn: a chunk, or the two that a tensor core needs.
  static constexpr int kStripChunks = F::kPairs == 1 ? 2 : 1;
  static constexpr int kStripMmas = kStripChunks * F::kPairs / 2;
  static constexpr int kStrips = S::kTokenBytes / kChunkBytes / kStripChunks;
  static constexpr int kOwnStrips = ceil_div(kStrips, kSlices);
  static constexpr int kSliceWaves = S::kWaves / kSlices;
  static constexpr int kTokens = kBundleTokens / kSliceWaves;  // Of each bundle.
  using StripQueries = u32x4[kStripMmas][S::kRowGroups];

 public:
  WS_DEVICE explicit Scorer(ScoreStorage<S>& storage) : storage_(storage) {
#pragma unroll
    for (int strip = 0; strip < kOwnStrips; ++strip) {
      if constexpr (kQueriesHeld<S>) read_queries(strip);
    }
  }

  WS_DEVICE void qk(KvTile<S>& tile) {
    f32x4 acc[kTokens][S::kRowGroups] = {};
#pragma unroll
    for (int strip = 0; strip < kOwnStrips; ++strip) {
      if (!holds(strip)) continue;
      if constexpr (!kQueriesHeld<S>) read_queries(strip);
#pragma unroll
      for (int token = 0; token < kTokens; token += 4 / kStripChunks) {
        accumulate(tile, queries_[strip], first_chunk(strip), first_token() + token, acc + token);
      }
    }
#pragma unroll
    for (int token = 0; token < kTokens; ++token) {
      const u32 column = (first_token() + token) * kBundles + 2 * lane_quarter();
#pragma unroll
      for (int row = 0; row < S::kLaneRows; ++row) {
        const f32x4 own = acc[token][row / 2];
        store(&storage_.slices[slice()][S::sweep_row(row)][column],
              row % 2 ? f32x2{own.z, own.w} : f32x2{own.x, own.y});
      }
    }
  }

 private:
  static WS_DEVICE u32 slice() { return wave_index() / kSliceWaves; }
  static WS_DEVICE u32 first_token() { return wave_index() % kSliceWaves * kTokens; }
  static WS_DEVICE u32 first_chunk(int strip) { return (strip * kSlices + slice()) * kStripChunks; }

  static WS_DEVICE bool holds(int strip) {
    return (strip + 1) * kSlices <= kStrips || strip * kSlices + slice() < kStrips;
  }

  WS_DEVICE void read_queries(int strip) {
    const u32 channel = (holds(strip) ? first_chunk(strip) : 0) * 8 * F::kPairs;
#pragma unroll
    for (int n = 0; n < kStripMmas * S::kRowGroups; ++n) {
      const int mma = n / S::kRowGroups, group = n % S::kRowGroups;
      queries_[strip][mma][group] = storage_.queries.read(group, channel + 16 * mma);
    }
  }

  // One strip of as many tokens of each bundle, from `token` on, as one read of LDS brings.
  static WS_DEVICE void accumulate(KvTile<S>& tile, const StripQueries& queries, u32 chunk,
                                   u32 token, f32x4 (*acc)[S::kRowGroups]) {
    const u32 matrix = lane_index() / 8;
    const u32x4 words = ldmatrix_x4(
        tile.at(lane_index() % 8, token + matrix / kStripChunks, chunk + matrix % kStripChunks));
    const u32x4 scales = tile.scale_pairs(lane_row() & ~1, token, chunk);
    u32 keys[4 * F::kPairs];
#pragma unroll
    for (int n = 0; n < 4 * F::kPairs; ++n) {
      const int word = n / F::kPairs;
      keys[n] = F::keys(words[word], repeat_half(scales[word], lane_row() % 2))[n % F::kPairs];
    }
#pragma unroll
    for (int n = 0; n < 2 * F::kPairs; ++n) {
#pragma unroll
      for (int group = 0; group < S::kRowGroups; ++group) {
        f32x4& own = acc[n / kStripMmas][group];
        own = F::multiply(queries[n % kStripMmas][group], {keys[2 * n], keys[2 * n + 1]}, own);
      }
    }
  }

  ScoreStorage<S>& storage_;
  StripQueries queries_[kOwnStrips];
};

}  // namespace ws::mla
