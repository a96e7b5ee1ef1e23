// Types, a thread's place in the grid, and scalar arithmetic.
#pragma once

#include "attributes.hpp"
#include "../common.hpp"
#include "vector.hpp"

namespace ws {

using u32x2 = Vector<u32, 2>;
using u32x4 = Vector<u32, 4>;
using u32x8 = Vector<u32, 8>;
using f32x2 = Vector<float, 2>;
using f32x4 = Vector<float, 4>;

constexpr int kWaveLanes = 32;
constexpr int kMmaWaves = 4;
constexpr u32 kXcds = 1;

template <class To, class From>
WS_DEVICE To bit_cast(From value) {
  static_assert(sizeof(To) == sizeof(From));
  To result;
  memcpy(&result, &value, sizeof result);
  return result;
}

WS_DEVICE u32x4 join(u32x2 low, u32x2 high) { return {low.x, low.y, high.x, high.y}; }
WS_DEVICE u32x2 low_half(u32x4 words) { return {words.x, words.y}; }
WS_DEVICE u32x2 high_half(u32x4 words) { return {words.z, words.w}; }

WS_DEVICE int uniform(int value) { return value; }

WS_DEVICE u32 thread_index() { return threadIdx.x; }
WS_DEVICE u32 lane_index() { return thread_index() % kWaveLanes; }
WS_DEVICE u32 wave_index() { return thread_index() / kWaveLanes; }
WS_DEVICE u32 workgroup_x() { return blockIdx.x; }
WS_DEVICE u32 workgroup_y() { return blockIdx.y; }
WS_DEVICE u32 workgroup_z() { return blockIdx.z; }
WS_DEVICE u32 workgroups_x() { return gridDim.x; }

// Does nothing: only gfx950's compiler needs it.
template <class T>
WS_DEVICE void pin(T&) {}

// Returns `value` unchanged, and keeps it in a register where the compiler would recompute it at
// each use.
WS_DEVICE u32 held(u32 value) {
  asm volatile("" : "+r"(value));
  return value;
}

WS_DEVICE const u8* held(const u8* global) {
  asm volatile("" : "+l"(global));
  return global;
}

WS_DEVICE float smaller(float a, float b) { return fminf(a, b); }
WS_DEVICE float larger(float a, float b) { return fmaxf(a, b); }
WS_YIELDS WS_DEVICE float magnitude(float x) { return fabsf(x); }
WS_DEVICE u32 bit_width(u32 x) { return 32 - __clz(x); }
WS_DEVICE int count_bits(u64 mask) { return __popcll(mask); }

// The ceiling: the least whole number that is not below x.
WS_DEVICE float round_up(float x) { return ceilf(x); }
WS_YIELDS WS_DEVICE float square_root(float x) { return __fsqrt_rn(x); }
WS_DEVICE float rounded_product(float a, float b) { return __fmul_rn(a, b); }

WS_DEVICE f32x4 rounded_product(f32x4 a, float b) {
  return {__fmul_rn(a.x, b), __fmul_rn(a.y, b), __fmul_rn(a.z, b), __fmul_rn(a.w, b)};
}

WS_DEVICE float multiply_add(float a, float b, float c) { return fmaf(a, b, c); }

// Single instructions that flush denormals. They are good to two units in the last place, except
// that the logarithm of a number near 1 has an absolute error of up to 2^-22.
WS_DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

WS_DEVICE float fast_log2(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

WS_DEVICE float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

WS_YIELDS WS_DEVICE float fast_rsqrt(float x) {
  asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

WS_DEVICE u32 larger_u16x2(u32 a, u32 b) { return __vmaxu2(a, b); }
WS_DEVICE u32 smaller_u16x2(u32 a, u32 b) { return __vminu2(a, b); }
WS_DEVICE u32 saturating_sub_u16x2(u32 a, u32 b) { return __vsubus2(a, b); }
WS_DEVICE u32 low_halves(u32 a, u32 b) { return __byte_perm(a, b, 0x5410); }
WS_DEVICE u32 high_halves(u32 a, u32 b) { return __byte_perm(a, b, 0x7632); }

// Half 0 or 1 of `pair`, in both halves.
WS_DEVICE u32 repeat_half(u32 pair, u32 half) {
  return __byte_perm(pair, 0, 0x1010 + half * 0x2222);
}

}  // namespace ws
