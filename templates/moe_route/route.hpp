// One wave routes one token, in registers.
//
// Each group of experts gets a run of lanes, and each lane a few consecutive experts, so a lower
// lane always holds lower indices. Each lane sorts its own. The wave drops the losing groups, then
// takes the best of the lanes' first experts `topk` times. Lane r notes who won round r, and writes
// column r.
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

template <Problem kProblem>
class Router {
 public:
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

  struct alignas(8) Choice {
    u32 id;
    float score;
  };

  struct Shared {
    Choice sorted[kHeld * kWaveLanes];  // Every lane's best expert, then its second best...
  };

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

  // Lane r gets the r-th best expert.
  static WS_DEVICE Choice choose(u32 (&keys)[kHeld], const float (&scores)[kHeld], bool biased) {
    Choice* sorted = shared_memory<Shared>().sorted;
    for_held([&](int j) {
      u32 rank = j;
      for_held([&](int other) {
        if (other < j) rank -= keys[j] > keys[other];
        if (other > j) rank += keys[other] > keys[j];
      });
      sorted[rank * kWaveLanes + lane_index()] = {group() * kGroupSize + member(j), scores[j]};
    });
    sort(keys);
    const bool kept = is_in_kept_group(keys, biased);
    for_held([&](int j) { keys[j] = kept ? keys[j] : 0; });
    const u32 winner = take_best(keys);
    sync_wave();
    return sorted[winner];
  }

  // Largest first.
  static WS_DEVICE void sort(u32 (&keys)[kHeld]) {
#pragma unroll
    for (int next = 1; next < kHeld; ++next) {
      const u32 key = keys[next];
      keys[next] = smaller(keys[next - 1], key);
#pragma unroll
      for (int j = next - 1; j > 0; --j) {  // The median of three, which is one instruction.
        keys[j] = larger(smaller(keys[j - 1], keys[j]), smaller(larger(keys[j - 1], keys[j]), key));
      }
      keys[0] = larger(keys[0], key);
    }
  }

  static WS_DEVICE u32 count_in_group(bool condition) {
    const u32 lanes = ws::ballot(condition) >> group() * kGroupLanes;
    return count_bits(lanes & ((1ull << kGroupLanes % 64) - 1));
  }

  // A group counts by the sum of its best two experts, or by its best.
  static WS_DEVICE bool is_in_kept_group(const u32 (&keys)[kHeld], bool by_two) {
    if constexpr (kGroups == 1) return true;
    const u32 first = reduce<kGroupLanes>(keys[0], Max()), spare = kHeld > 1 ? keys[1 % kHeld] : 0;
    const bool leads = keys[0] == first;
    const u32 next = reduce<kGroupLanes>(leads ? spare : keys[0], Max());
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

  // Lane r gets where in `sorted` the r-th best is. Keys of 0 never win, as enough others exist.
  static WS_DEVICE u32 take_best(u32 (&keys)[kHeld]) {
    u32 cursor = lane_index(), winner = 0;
#pragma unroll
    for (u32 round = 0; round < kProblem.topk; ++round) {
      const u32 lane = first_lane(keys[0] == wave_max(keys[0]));
      const bool wins = lane_index() == lane;
      for_held([&](int j) {
        keys[j] = !wins ? keys[j] : j + 1 < kHeld ? keys[(j + 1) % kHeld] : 0;
      });
      const u32 theirs = read_lane(cursor, lane);
      winner = lane_index() == round ? theirs : winner;
      cursor += wins ? kWaveLanes : 0;
    }
    return winner;
  }
};

}  // namespace ws::route
