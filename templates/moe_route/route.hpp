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
    load_held(logits, raw_logits), load_held(bias, raw_bias);
    keep_order();  // The other arguments arrive, and the addresses are worked out, meanwhile.
    load_argument(scale), load_argument(weights), load_argument(ids);
    const auto gate = load_gate(shared_experts);
    keep_order();

    float values[kHeld], scores[kHeld];
    for_held(
        [&](int j) { values[j] = exists(j) ? to_float<kProblem.dtype>(raw_logits[j]) : kNaN; });
    score(values, scores);
    // Without a bias the logits give the order, and tell apart scores that round alike.
    u32 keys[kHeld];
    for_held([&](int j) {
      const float biased = scores[j] + to_float<kProblem.bias_dtype>(raw_bias[j]);
      keys[j] = order_key(bias ? biased : values[j]) & (exists(j) ? ~0u : 0);
    });
    const Choice choice = choose(keys, scores, bias);

    float weight = lane < kProblem.topk ? larger(choice.score, 0.0f) : 0;
    if constexpr (kProblem.renormalize) {
      constexpr u32 kLanes = kProblem.topk <= 8 ? 8 : kProblem.topk <= 16 ? 16 : kWaveLanes;
      // DeepSeek's own 1e-20, by which scores that are all 0 stay 0.
      weight *= fast_reciprocal(reduce<kLanes>(weight, Sum()) + 1e-20f);
    }
    const bool is_shared = kProblem.shared_experts > 0 && lane >= kProblem.topk;
    float shared_weight = shared_experts.weight;
    if (shared_experts.gates) shared_weight = larger(sigmoid(to_float<kProblem.dtype>(gate)), 0.0f);
    constexpr u32 kColumns = kProblem.topk + kProblem.shared_experts;
    Buffer(weights, 4 * kColumns).store(4 * lane, is_shared ? shared_weight : weight * scale);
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
  // A *place* holds an expert, or nothing. Each lane has kHeld of them.
  static constexpr int kHeld = ceil_div(kGroupSize, kGroupLanes);
  static constexpr u32 kGroupPlaces = kHeld * kGroupLanes, kPlaces = kHeld * kWaveLanes;

  struct alignas(16) Shared {
    float scores[kPlaces];
    u32 sorted[kPlaces];  // Each lane's places, best first.
  };

  struct Choice {
    u32 id;
    float score;
  };

  template <class Body>
  static WS_DEVICE void for_held(Body body) {
#pragma unroll
    for (int j = 0; j < kHeld; ++j) body(j);
  }

  static WS_DEVICE u32 group() { return lane_index() / kGroupLanes; }
  static WS_DEVICE u32 member(int j) { return lane_index() % kGroupLanes * kHeld + j; }
  static WS_DEVICE bool exists(int j) {
    return kPlaces == kProblem.experts || (group() < kGroups && member(j) < kGroupSize);
  }

  // Zero from a null row. Through a buffer, clang does not fuse 16-bit loads into misaligned ones.
  template <class T>
  static WS_DEVICE T element(const void* row, u32 size, u32 index) {
    return size ? Buffer(row, row ? size * sizeof(T) : 0).load<T>(index * sizeof(T)) : 0;
  }

  template <class T>
  static WS_DEVICE void load_held(const void* row, T (&held)[kHeld]) {
    for_held([&](int j) {
      held[j] = element<T>(row, kProblem.experts, group() * kGroupSize + member(j));
    });
  }

  // That of this lane's column.
  static WS_DEVICE Element<kProblem.dtype> load_gate(SharedExperts experts) {
    using T = Element<kProblem.dtype>;
    const T* row = static_cast<const T*>(experts.gates) + experts.first_gate;
    const u32 index = lane_index() < kProblem.topk ? 0 : lane_index() - kProblem.topk;
    return element<T>(row, kProblem.shared_experts, index);
  }

  template <u32 kLanes, class T, class Op>
  static WS_DEVICE T reduce(T value, Op op) {
    if constexpr (kLanes > 1) value = reduce_neighbours<kLanes>(value, op);
    return value;
  }

  // A NaN stays one, and leaves the other scores alone.
  static WS_DEVICE void score(const float (&values)[kHeld], float (&scores)[kHeld]) {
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
    Shared& shared = shared_memory<Shared>();
    const u32 first = lane_index() * kHeld;
    u32 places[kHeld];
    for_held([&](int j) { places[j] = first + j; });
    sort(keys, places);
    for_held(
        [&](int j) { shared.scores[first + j] = scores[j], shared.sorted[first + j] = places[j]; });
    const bool kept = is_in_kept_group(keys, biased);
    for_held([&](int j) { keys[j] = kept ? keys[j] : 0; });
    const u32 winner = take_best(keys);
    sync_wave();
    const u32 place = shared.sorted[winner];
    return {place / kGroupPlaces * kGroupSize + place % kGroupPlaces, shared.scores[place]};
  }

  // Best first, as far as `topk` can reach. Only neighbours swap, so ties keep their order.
  static WS_DEVICE void sort(u32 (&keys)[kHeld], u32 (&places)[kHeld]) {
#pragma unroll
    for (int done = 0; done < smaller<int>(kHeld, larger(kProblem.topk, 2u)); ++done) {
#pragma unroll
      for (int j = kHeld - 1; j > done; --j) {
        const u32 a = keys[j - 1], b = keys[j], first = places[j - 1], second = places[j];
        keys[j - 1] = larger(a, b), places[j - 1] = b > a ? second : first;
        keys[j] = smaller(a, b), places[j] = b > a ? first : second;
      }
    }
  }

  // A group counts by the sum of its best two experts, or by its best.
  static WS_DEVICE bool is_in_kept_group(const u32 (&keys)[kHeld], bool by_two) {
    if constexpr (kGroups == 1) return true;
    const u32 first = reduce<kGroupLanes>(keys[0], Max()), spare = kHeld > 1 ? keys[1 % kHeld] : 0;
    const bool leads = keys[0] == first;
    const u32 next = reduce<kGroupLanes>(leads ? spare : keys[0], Max());
    const u32 second = reduce<kGroupLanes>(u32(leads), Sum()) > 1 ? first : next;
    const u32 both = order_key(ordered_value(first) + ordered_value(second));
    const u32 merit = by_two && kGroupSize > 1 ? both : first;
    // A group's lanes share out the groups to compare it with.
    u32 ahead = 0;
#pragma unroll
    for (u32 round = 0; round < ceil_div(kGroups, kGroupLanes); ++round) {
      const u32 other = round * kGroupLanes + lane_index() % kGroupLanes;
      const u32 theirs = shuffle(merit, other * kGroupLanes % kWaveLanes);
      ahead += (other < kGroups) & (theirs + (other < group()) > merit);
    }
    return reduce<kGroupLanes>(ahead, Sum()) < kProblem.kept_groups;
  }

  // Lane r gets where in `sorted` the r-th best is. Keys of 0 never win, as enough others exist.
  static WS_DEVICE u32 take_best(u32 (&keys)[kHeld]) {
    u32 cursor = lane_index() * kHeld, winner = 0;
#pragma unroll
    for (u32 round = 0; round < kProblem.topk; ++round) {
      const u32 lane = first_lane(keys[0] == wave_max(keys[0]));
      const bool wins = lane_index() == lane;
      for_held([&](int j) {
        keys[j] = !wins ? keys[j] : j + 1 < kHeld ? keys[(j + 1) % kHeld] : 0;
      });
      const u32 theirs = read_lane(cursor, lane);
      winner = lane_index() == round ? theirs : winner;
      cursor += wins;
    }
    return winner;
  }
};

}  // namespace ws::route
