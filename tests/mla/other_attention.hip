// An attention kernel that is not MLA, on _device/attention alone. Each of 3 heads has one channel
// of query, a token has one channel of key and 64 of value, and pages hold 5 tokens.
#include "../../templates/targets/gfx950.hpp"
#include "../../templates/_device/attention/gfx950/merge.hpp"

namespace ws::attention {

struct S : ScheduleDefaults {
  static constexpr bool kCausal = true, kUniformQ = false, kPageTable = false;
  static constexpr auto kOutDtype = dtypes::Dtype::bf16;
  static constexpr int kHeads = 3, kPageSize = 5, kTileTokens = 8, kSweepRows = 16, kLeastTiles = 1;
  static constexpr int kValueDim = 64, kWaves = 4, kWaveChannels = 16;
  static constexpr int kPartialBytes = kSweepRows * (4 * kValueDim + 8), kCounterStride = 1;
  static constexpr bool kComputesQk = true, kComputesPv = true;

  static WS_DEVICE int sweep_row(int) { return lane_row(); }
  static WS_DEVICE u32 wave_in_row() { return wave_index(); }
};

struct Accumulators {
  f32x4 pv = 0;
  float sum = 0;

  static WS_DEVICE u32 channel(int) { return 4 * lane_quarter(); }
  WS_DEVICE f32x4 quad(int) const { return pv; }
  WS_DEVICE float divisor() const { return sum; }
};

struct Storage {
  ScheduleStorage<S> schedule;
  MergeStorage merge;
};

WS_KERNEL(S::kWaves* kWaveLanes)
attend(const int* qo_indptr, const int* kv_indptr, const int* last_page_lens, int requests,
       int tokens, int max_q_len, int pages, const float* q, const float* k, const f32x4* v,
       bf16* out, float* lse, void* partials, u32* counters, u32 workgroups) {
  const Batch batch{qo_indptr, kv_indptr, last_page_lens, requests, tokens, max_q_len, pages};
  const Place place = find_place(workgroups);
  const Workspace workspace{partials, counters, place.rank};
  Storage& storage = shared_memory<Storage>();
  Schedule<S> schedule(batch, place, storage.schedule, [] {});
  u32 splits = 0;
  for (bool more = !schedule.done(); more; more = schedule.advance()) {
    const Segment<S>& segment = schedule.segment();
    const float query =
        q[segment.request.first_query * S::kHeads + segment.request_row(lane_row())];
    const int end = smaller(segment.first_token(segment.tiles), segment.visible_tokens(lane_row()));
    Accumulators acc;
    for (int token = segment.first_token(0); token < end; ++token) {
      const int slot = segment.request.first_page * S::kPageSize + token;
      const float p = fast_exp2(query * k[slot] * kLog2E);
      acc.pv += p * v[16 * slot + 4 * wave_index() + lane_quarter()], acc.sum += p;
    }
    const auto row = normalise<S>(acc, {kSumExponent, acc.sum}, segment.request.poison, 1);
    if (segment.is_whole_sweep()) {
      write_row<Accumulators>({out, lse}, segment, 0, row);
    } else {
      store_partial<Accumulators>(workspace, segment, 0, row);
      storage.merge.note(splits++, schedule);
    }
  }
  if (splits > 0) merge<S>(workspace, {out, lse}, storage.merge, splits);
}

}  // namespace ws::attention
