// A kernel for each primitive that both targets have. test_contract.py says what each must give.
#pragma once

using namespace ws;

// What one thread of a 2 x 2 x 2 grid of 128 gets.
struct Thread {
  u32 i;  // In the whole grid.
  u32 a, b, c, d;
  float x, y, z, w;  // The same four words.
  const u32* in;     // Those of all threads.
  u32* memory;       // Zeros, which the test reads afterwards.
};

#define THREAD [[maybe_unused]] const auto [i, a, b, c, d, x, y, z, w, in, memory] = thread

// Each thread stores what `body` returns at its own index of `out`.
#define PROBE_BODY(name, ...)                                                                 \
  WS_DEVICE auto body_##name(Thread thread) {                                                 \
    THREAD;                                                                                   \
    __VA_ARGS__                                                                               \
  }                                                                                           \
  WS_KERNEL(128) WS_VGPR_ACCUMULATORS probe_##name(const u32* in, u8* out, u32* memory) {     \
    const u32 i =                                                                             \
        ((workgroup_z() * 2 + workgroup_y()) * 2 + workgroup_x()) * 128 + thread_index();     \
    const u32x4 v = load<u32x4>(in + 4 * i);                                                  \
    const f32x4 f = bit_cast<f32x4>(v);                                                       \
    const auto result = body_##name({i, v.x, v.y, v.z, v.w, f.x, f.y, f.z, f.w, in, memory}); \
    store(out + i * sizeof(result), result);                                                  \
  }

#define PROBE(name, ...) PROBE_BODY(name, return __VA_ARGS__;)

// Types and constants.
static_assert(sizeof(u8) == 1 && sizeof(u16) == 2 && sizeof(bf16) == 2 && sizeof(u32) == 4);
static_assert(sizeof(u64) == 8 && sizeof(i64) == 8 && i64(-1) < 0 && u64(-1) > 0);
static_assert(sizeof(u32x8) == 32 && sizeof(Vector<u16, 4>) == 8);
namespace ws {
WS_YIELDS WS_DEVICE u32 defined_twice(u32 value) { return value; }
}  // namespace ws
WS_DEVICE u32 defined_twice(u32 value) { return value ^ 1; }
PROBE(yielding, defined_twice(a))

WS_CONSTANT u32 kSquares[] = {0, 1, 4, 9};
WS_KERNEL(64) WS_PLAIN_SUMS older_spelling() {}

PROBE(chip, u32x4{kWaveLanes, kXcds, kMmaWaves, kUnitScale})
PROBE(limits, f32x4{kInfinity, kLargestFloat, kNaN, 0.f})
PROBE(constant, kSquares[a % 4])
PROBE(place, u32x4{thread_index(), lane_index(), wave_index(), u32(uniform(wave_index() * 3))})
PROBE(vector_arithmetic, (f32x2{x, y} + f32x2{z, w}) * 2.f - f32x2{y, x})
PROBE(vector_bits, (u32x2{a, b} & u32x2{c, d}) | 1u)
PROBE(halves, join(high_half(u32x4{a, b, c, d}), low_half(u32x4{a, b, c, d})))
PROBE(bit_cast, bit_cast<u32>(f32x2{x, y}.y))

// Arithmetic.
PROBE(integer_order, u32x2{smaller(a, b), larger(a, b)})
PROBE(float_order, f32x2{smaller(x, y), larger(x, y)})
PROBE(ceil_div, ceil_div(a / 2, b % 1000 + 1))
PROBE(bit_width, bit_width(a >> b % 32))
PROBE(count_bits, count_bits(u64(a) << 32 | b))
PROBE(magnitude, magnitude(x))
PROBE(round_up, round_up(x))
PROBE(square_root, square_root(x))
PROBE(multiply_add, multiply_add(x, y, z))
PROBE(rounded_product, rounded_product(x, y) + z)
PROBE(fast_exp2, fast_exp2(x))
PROBE(fast_log2, fast_log2(x))
PROBE(fast_reciprocal, fast_reciprocal(x))
PROBE(fast_rsqrt, fast_rsqrt(x))
PROBE(larger_u16x2, larger_u16x2(a, b))
PROBE(saturating_sub_u16x2, saturating_sub_u16x2(a, b))
PROBE(low_halves, low_halves(a, b))
PROBE(high_halves, high_halves(a, b))

// Conversions.
PROBE(e8m0_to_float, e8m0_to_float(i % 254 + 1))
PROBE(unpack_bf16, unpack_bf16(u32x2{a, b}))
PROBE(pack_bf16, pack_bf16(f32x4{x, y, z, w}))
PROBE(unpack_half, unpack_half(a))
PROBE(pack_half, pack_half(f32x4{x, y, z, w}))
PROBE(unpack_fp8, unpack_fp8(a))
PROBE(pack_fp8_saturating, pack_fp8_saturating(f32x4{x, y, z, w}))
PROBE(pack_fp8, pack_fp8(f32x4{x, y, z, w}))
PROBE(bf16_to_fp4, bf16_to_fp4(u32x4{a, b, c, d}, 100 + i % 50))

// Lanes.
PROBE(reduce_neighbours, u32x4{reduce_neighbours<2>(a, Sum{}), reduce_neighbours<4>(b, Sum{}),
                               reduce_neighbours<8>(c, Sum{}), reduce_neighbours<16>(d, Sum{})})
PROBE(reduce_wave, reduce_neighbours<kWaveLanes>(x, Max{}))
PROBE(reduce_strided, u32x4{reduce_strided<8>(a, Sum{}), reduce_strided<16>(b, Sum{}),
                            reduce_strided<32>(c, Sum{}), reduce_strided<kWaveLanes>(d, Sum{})})
PROBE(reduce_quarters, u32x4{lane_row(), lane_quarter(), reduce_quarters(a, Sum{}), 0u})
PROBE(transpose_neighbours, transpose_neighbours(u32x4{a, b, c, d}))
PROBE(prefix_sum, prefix_sum(int(a % 1000) - 500))
PROBE(ballot, ws::ballot(a & 1))
PROBE(count_lanes, count_lanes(a & 1))
PROBE(count_earlier_lanes, count_earlier_lanes(ws::ballot(a & 1)))
PROBE(first_lane, u32x2{first_lane(a & 1), wave_max(a)})
PROBE(shuffle, shuffle(a, b % kWaveLanes))
PROBE(read_lane, read_lane(a, kWaveLanes - 3))

// Memory. The buffers end after 1600 bytes, in the first workgroup's share of the inputs.
PROBE(load_invariant, load_invariant(in + 16 + 4 * workgroup_x()))
PROBE(load_uniform, load_uniform(in + 16 + 4 * workgroup_x()))
PROBE(buffer_load, Buffer(in, 1600).load<u32x4, Cache::kReadOnce>(16 * i))
PROBE(buffer_words, Buffer(in, 1600).load_words(4 * i))
PROBE(buffer_step, Buffer(in, 1600).load<u32x2>(8 * (i % 100), 64))
PROBE(buffer_narrow, u32x4{Buffer(in, 1600).load<u8>(3 * i), Buffer(in, 1600).load<u16>(2 * i),
                           Buffer(in, 1600).load<u32>(4 * i), 0u})
PROBE_BODY(buffer_store, Buffer(memory, 1600).store(16 * i, u32x4{a, b, c, d}); return 0u;)
PROBE_BODY(buffer_store_byte, Buffer(memory, 1600).store(2 * i, u8(a)); return 0u;)

struct Words {
  u32 words[128];
};

// clang-format off
PROBE_BODY(sync_workgroup,
  u32* words = shared_memory<Words>().words;
  words[thread_index()] = a;
  sync_workgroup();
  return words[127 - thread_index()];
)

PROBE_BODY(sync_wave,
  u32* words = shared_memory<Words>().words;
  words[thread_index()] = a;
  sync_wave();
  return words[thread_index() ^ (kWaveLanes - 1)];
)

PROBE_BODY(add_to_shared,
  static WS_SHARED u32 total;
  if (thread_index() == 0) total = 0;
  sync_workgroup();
  add_to_shared(total, a);
  sync_workgroup();
  return total;
)

PROBE_BODY(set_in_shared,
  static WS_SHARED u32 bits;
  if (thread_index() == 0) bits = 0;
  sync_workgroup();
  set_in_shared(bits, 1u << a % 16 * 2);
  sync_workgroup();
  return bits;
)

PROBE_BODY(add_to_counter,
  add_to_counter(memory + i % 3, a);
  return 0u;
)

// Four counters go round 0 to 6.
PROBE_BODY(increment_or_reset,
  increment_or_reset(memory + i % 4, 6);
  return 0u;
)

// Only the even threads expect what their word holds.
PROBE_BODY(compare_and_swap,
  compare_and_swap(memory + i, i % 2, a);
  return 0u;
)

// The last workgroup to arrive sums a word of each, and reads the counter.
PROBE_BODY(release_and_acquire,
  static WS_SHARED u32 ticket;
  const Buffer words(memory + 64, 4 * 1024);
  words.store<Cache::kCoherent>(4 * i, a);
  finish_stores();
  sync_workgroup();
  if (thread_index() == 0) ticket = release_and_add(memory, 1);
  sync_workgroup();
  u32x4 result = {ticket, 0u, 0u, 0u};
  if (ticket == 7) {
    result.y = acquire(memory);
    for (u32 group = 0; group < 8; ++group) {
      result.z += words.load<u32, Cache::kCoherent>(4 * (128 * group + thread_index()));
    }
  }
  return result;
)

// The second half of each workgroup ends early, and the barrier does not wait for it.
PROBE_BODY(end_wave,
  if (uniform(thread_index()) >= 64) end_wave();
  sync_workgroup();
  memory[i] = a;
  return 0u;
)

// These steer the compiler or the schedule, and change no value.
PROBE_BODY(hints,
  u32 value = a;
  allow_next_launch();
  wait_for_previous_launch();
  load_argument(memory);
  pin(value);
  keep_order();
  let_others_load<128>();
  if (WS_LIKELY(b & 2)) value += 1;
  if (WS_UNLIKELY(c & 4)) value += 2;
  return value;
)
// clang-format on
