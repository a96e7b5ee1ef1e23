// One wave routes one token, in registers.
//
// Each group of experts gets a run of lanes, and each lane a few consecutive experts, so a lower
// lane always holds lower indices. The wave drops the losing groups, and finds from the lanes' best
// a bound that `topk` experts reach, and seldom many more. It ranks those against one another, and
// lane r writes the r-th best to column r.
#pragma once

#include "../../_device/dtypes.hpp"
#include "../../_device/ordering.hpp"

namespace ws::route {

using dtypes::Dtype;

enum class Scoring { sigmoid, softmax, sqrtsoftplus };

struct Problem {
  u32 experts, topk, groups, kept_groups;
  Scoring scoring;
  bool renormalize;
  u32 shared_experts;
  bool shared_ids;
  Dtype dtype, bias_dtype;
};

template <Dtype kDtype>
using Element = typename dtypes::Floats<kDtype>::Bits;

// The shared experts' weights: the sigmoid of a token's gates, or without any, one for all.
struct SharedExperts {
  const void* gates;
  i64 first_gate;
  float weight;
};

template <Dtype kDtype>
WS_DEVICE float to_float(Element<kDtype> element) {
  if constexpr (kDtype == Dtype::fp32) return bit_cast<float>(element);
  else return (kDtype == Dtype::bf16 ? unpack_bf16(u32(element)) : unpack_half(element)).x;
}

WS_DEVICE float exponential(float x) { return fast_exp2(x * 1.4426950408889634f); }
WS_DEVICE float sigmoid(float x) { return fast_reciprocal(1 + exponential(-x)); }

// ln(1 + e^x), kept finite. A series takes over where 1 + tail would lose the tail's digits.
WS_DEVICE float softplus(float x) {
  const float tail = exponential(x > 0 ? -x : x);
  const float series = tail * (1 + tail * (-1.0f / 2 + tail * (1.0f / 3 - tail / 4)));
  const float rest = tail < 0.03f ? series : fast_log2(1 + tail) * 0.6931471805599453f;
  return smaller(larger(x, 0.0f), kLargestFloat) + rest;
}

constexpr u32 kRuns = 32;

struct alignas(8) Choice {
  u32 id;
  float score;
};

struct alignas(16) Candidate {
  u64 merit;  // The key above the inverted id, so that no two are equal.
  float score;
};

template <Problem kProblem>
class Router {
 public:
  struct Shared {
    Candidate candidates[kProblem.experts + kWaveLanes];  // Zeros follow the last.
    alignas(16) u32 best_of_run[kRuns];
    Choice choices[kProblem.topk];
  };

  // The pointers are to one token's rows. `bias` may be null.
  static WS_DEVICE void route(const void* logits, const void* bias, float scale,
                              SharedExperts shared_experts, float* weights, int* ids) {
    const u32 lane = lane_index();
    Element<kProblem.dtype> raw_logits[kHeld];
    Element<kProblem.bias_dtype> raw_bias[kHeld];
    load_held(logits, true, raw_logits), load_held(bias, bias, raw_bias);
    keep_order();  // The other arguments arrive, and the addresses are worked out, meanwhile.
    load_argument(scale), load_argument(weights), load_argument(ids);
    u32 gate = load_gate(shared_experts);
    keep_order();

    float values[kHeld], scores[kHeld];
    for_held(
        [&](int j) { values[j] = exists(j) ? to_float<kProblem.dtype>(raw_logits[j]) : kNaN; });
    score_all(values, scores);
    // Without a bias the logits give the order, and tell apart scores that round alike.
    u32 keys[kHeld];
    for_held([&](int j) {
      const float merit =
          (bias ? scores[j] : values[j]) + to_float<kProblem.bias_dtype>(raw_bias[j]);
      keys[j] = order_key(merit) & (exists(j) ? ~0u : 0);
    });
    const Choice choice = choose(keys, scores, bias);
    keep_order();
    if constexpr (kProblem.shared_experts > 0) pin(gate);  // Nothing earlier may wait for it.

    const float score = larger(choice.score, 0.0f);  // Not NaN.
    float weight = score * scale;
    if constexpr (kProblem.renormalize) {
      constexpr u32 kLanes = kProblem.topk <= 8 ? 8 : kProblem.topk <= 16 ? 16 : kWaveLanes;
      const bool counts = kProblem.topk == kLanes || lane < kProblem.topk;
      // DeepSeek's own 1e-20, by which scores that are all 0 stay 0.
      weight *= fast_reciprocal(reduce<kLanes>(counts ? score : 0, Sum()) + 1e-20f);
    }
    const bool is_shared = kProblem.shared_experts > 0 && lane >= kProblem.topk;
    float shared_weight = shared_experts.weight;
    if (shared_experts.gates) shared_weight = larger(sigmoid(to_float<kProblem.dtype>(gate)), 0.0f);
    constexpr u32 kColumns = kProblem.topk + kProblem.shared_experts;
    Buffer(weights, 4 * kColumns).store(4 * lane, is_shared ? shared_weight : weight);
    Buffer(ids, 4 * (kProblem.shared_ids ? kColumns : kProblem.topk))
        .store(4 * lane, is_shared ? kProblem.experts + lane - kProblem.topk : choice.id);
  }

 private:
  static constexpr u32 kGroups = kProblem.kept_groups < kProblem.groups ? kProblem.groups : 1;
  static constexpr u32 kGroupSize = kProblem.experts / kGroups;
  static constexpr u32 kGroupLanes = [] {
    u32 lanes = kWaveLanes;  // Halved until all groups fit. gfx950 reduces no runs of 32.
    while (lanes * kGroups > kWaveLanes || (kGroups > 1 && lanes > 16)) lanes /= 2;
    return lanes;
  }();
  static constexpr int kHeld = ceil_div(kGroupSize, kGroupLanes);  // By each lane, at most.

  // Runs of lanes stand for their best expert, in finding the bound.
  static constexpr u32 kRunLanes = kWaveLanes / kRuns;

  template <class Body>
  static WS_DEVICE void for_held(Body body) {
#pragma unroll
    for (int j = 0; j < kHeld; ++j) body(j);
  }

  static WS_DEVICE u32 group() { return lane_index() / kGroupLanes; }
  static WS_DEVICE u32 member(int j) { return lane_index() % kGroupLanes * kHeld + j; }
  static WS_DEVICE bool exists(int j) {
    return kWaveLanes * kHeld == kProblem.experts || (group() < kGroups && member(j) < kGroupSize);
  }

  // Zeros unless the row exists. Through a buffer, clang does not fuse 16-bit loads into misaligned
  // ones.
  template <class T>
  static WS_DEVICE void load_held(const void* row, bool exists, T (&held)[kHeld]) {
    const Buffer buffer(row, exists ? kProblem.experts * sizeof(T) : 0);
    for_held(
        [&](int j) { held[j] = buffer.load<T>((group() * kGroupSize + member(j)) * sizeof(T)); });
  }

  // That of this lane's column.
  static WS_DEVICE Element<kProblem.dtype> load_gate(SharedExperts experts) {
    using T = Element<kProblem.dtype>;
    if (kProblem.shared_experts == 0) return 0;
    const Buffer row(static_cast<const T*>(experts.gates) + experts.first_gate,
                     experts.gates ? kProblem.shared_experts * sizeof(T) : 0);
    return row.load<T>((larger(lane_index(), kProblem.topk) - kProblem.topk) * sizeof(T));
  }

  template <u32 kLanes, class T, class Op>
  static WS_DEVICE T reduce(T value, Op op) {
    if constexpr (kLanes > 1) value = reduce_neighbours<kLanes>(value, op);
    return value;
  }

  // A NaN stays one, and leaves the other scores alone.
  static WS_DEVICE void score_all(const float (&values)[kHeld], float (&scores)[kHeld]) {
    if constexpr (kProblem.scoring == Scoring::softmax) {
      // The clamps keep infinities from meeting: +infinity takes all, and -infinity nothing.
      float mine = -kLargestFloat, sum = 0;
      for_held([&](int j) { mine = larger(mine, values[j]); });
      const float top = smaller(ordered_value(wave_max(order_key(mine))), kLargestFloat);
      for_held([&](int j) {
        scores[j] = exponential(values[j] > top ? 0 : values[j] - top);
        sum += larger(scores[j], 0.0f);
      });
      const float factor = fast_reciprocal(larger(reduce<kWaveLanes>(sum, Sum()), 1.0f));
      for_held([&](int j) { scores[j] *= factor; });
    } else if constexpr (kProblem.scoring == Scoring::sigmoid) {
      for_held([&](int j) { scores[j] = sigmoid(values[j]); });
    } else {
      for_held([&](int j) { scores[j] = square_root(softplus(values[j])); });
    }
  }

  // All comparisons come first, since an addition right after its own would wait for it.
  template <u32 kCount, class Condition>
  static WS_DEVICE u32 count_true(Condition condition) {
    bool results[kCount];
#pragma unroll
    for (u32 n = 0; n < kCount; ++n) results[n] = condition(n);
    keep_order();
    u32 count = 0;
    for (const bool result : results) count += result;
    return count;
  }

  // Lane r gets the r-th best expert.
  static WS_DEVICE Choice choose(const u32 (&keys)[kHeld], const float (&scores)[kHeld],
                                 bool biased) {
    u32 best = 0, spare = 0;
    for (const u32 key : keys) spare = larger(spare, smaller(best, key)), best = larger(best, key);
    const bool kept = is_in_kept_group(best, spare, biased);
    const u32 bound = find_bound(kept ? best : 0), least = kept ? bound : ~0u;
    Shared& shared = shared_memory<Shared>();
    u32 count = 0;
    for_held([&](int j) {
      const u64 lanes = ws::ballot(keys[j] >= least);
      if (keys[j] >= least) {
        Candidate& mine = shared.candidates[count + count_earlier_lanes(lanes)];
        mine.merit = u64(keys[j]) << 32 | ~(group() * kGroupSize + member(j));
        mine.score = scores[j];
      }
      count += count_bits(lanes);
    });
    shared.candidates[count + lane_index()].merit = 0;
    sync_wave();
    rank_candidates(count);
    sync_wave();
    return shared.choices[smaller(lane_index(), kProblem.topk - 1)];
  }

  // The least key that this lane need consider, given its best: that of the topk-th best run. A key
  // of 0 never reaches it.
  static WS_DEVICE u32 find_bound(u32 best) {
    u32* runs = shared_memory<Shared>().best_of_run;
    const u32 mine = runs[lane_index() / kRunLanes] = reduce<kRunLanes>(best, Max());
    sync_wave();
    constexpr u32 kEach = kRuns / kRunLanes;  // A run's lanes share out the comparisons.
    const u32* others = runs + lane_index() % kRunLanes * kEach;
    const u32 reaching = count_true<kEach>([&](u32 n) { return others[n] >= mine; });
    const bool is_enough = reduce<kRunLanes>(reaching, Sum()) >= kProblem.topk;
    const u32 bound = larger(wave_max(is_enough ? mine : 0), 1u);
    // After topk lanes that reach it, a tie cannot win. That keeps the candidates few.
    return bound + (count_earlier_lanes(ws::ballot(best >= bound)) >= kProblem.topk);
  }

  // Two lanes count the candidates that beat one, 16 at a time. Each loop nearly always runs once.
  static WS_DEVICE void rank_candidates(u32 count) {
    Shared& shared = shared_memory<Shared>();
    u32 first = 0;
#pragma unroll 1
    do {
      const Candidate mine = shared.candidates[first + lane_index() / 2];
      u32 ahead = 0, others = 0;
#pragma unroll 1
      do {
        const Candidate* theirs = shared.candidates + others + lane_index() % 2;
        ahead += count_true<8>([&](u32 n) { return theirs[2 * n].merit > mine.merit; });
      } while ((others += 16) < count);
      const u32 rank = reduce<2>(ahead, Sum());
      if (rank < kProblem.topk) shared.choices[rank] = {~u32(mine.merit), mine.score};
    } while ((first += kWaveLanes / 2) < count);
  }

  static WS_DEVICE u32 count_in_group(bool condition) {
    const u32 lanes = ws::ballot(condition) >> group() * kGroupLanes;
    return count_bits(lanes & ((1ull << kGroupLanes % 64) - 1));
  }

  // A group counts by the sum of its best two experts, or by its best.
  static WS_DEVICE bool is_in_kept_group(u32 best, u32 spare, bool by_two) {
    if constexpr (kGroups == 1) return true;
    const u32 first = reduce<kGroupLanes>(best, Max());
    const bool leads = best == first;
    const u32 next = reduce<kGroupLanes>(leads ? spare : best, Max());
    const u32 second = count_in_group(leads) > 1 ? first : next;
    const u32 both = order_key(ordered_value(first) + ordered_value(second));
    const u32 merit = by_two && kGroupSize > 1 ? both : first;
    // A group's lanes share out the groups to compare it with.
    u32 ahead = 0;
#pragma unroll
    for (u32 round = 0; round < ceil_div(kGroups, kGroupLanes); ++round) {
      const u32 other = round * kGroupLanes + lane_index() % kGroupLanes;
      const u32 theirs = shuffle(merit, other * kGroupLanes % kWaveLanes);
      ahead += count_in_group((other < kGroups) & (theirs >= merit + (other >= group())));
    }
    return ahead < kProblem.kept_groups;
  }
};

}  // namespace ws::route
