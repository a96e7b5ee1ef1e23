// Types, a thread's place in the grid, and scalar arithmetic.
#pragma once

#define WS_DEVICE __attribute__((device, always_inline)) inline
// For a name that a user's kernel may already define: a template yields to their function.
#define WS_YIELDS template <int = 0>
#define WS_SHARED __attribute__((shared))
#define WS_CONSTANT __attribute__((device)) constexpr
#define WS_KERNEL(threads) \
  extern "C" __attribute__((global, amdgpu_flat_work_group_size(threads, threads))) void

#include "../common.hpp"

namespace ws {

template <class T, int N>
using Vector = T __attribute__((ext_vector_type(N)));
using u32x2 = Vector<u32, 2>;
using u32x4 = Vector<u32, 4>;
using u32x8 = Vector<u32, 8>;
using f32x2 = Vector<float, 2>;
using f32x4 = Vector<float, 4>;
using f32x8 = Vector<float, 8>;
using f32x16 = Vector<float, 16>;

constexpr int kWaveLanes = 64;
constexpr int kMmaWaves = 1;  // Neighbouring waves that issue a matrix instruction together.
constexpr u32 kXcds = 8;      // Chiplets, each with its own L2.

// LLVM's own releases before 22 miscompile three builtins. AMD's, whose minor version is 0, do not,
// and would spill under the work-arounds.
constexpr bool kMiscompilesBuiltins = __clang_major__ < 22 && __clang_minor__ > 0;

// Takes its argument by value, because __builtin_bit_cast of any element of a vector reads element
// 0.
template <class To, class From>
WS_DEVICE To bit_cast(From value) {
  return __builtin_bit_cast(To, value);
}

template <class To, class From, int kCount>
WS_DEVICE To bit_cast_array(const From (&array)[kCount]) {
  return __builtin_bit_cast(To, array);
}

WS_DEVICE u32x4 join(u32x2 low, u32x2 high) {
  return __builtin_shufflevector(low, high, 0, 1, 2, 3);
}

WS_DEVICE u32x8 join(u32x4 low, u32x4 high) {
  return __builtin_shufflevector(low, high, 0, 1, 2, 3, 4, 5, 6, 7);
}

// Tells the compiler that all lanes agree on `value`, which moves it to a scalar register.
WS_DEVICE int uniform(int value) { return __builtin_amdgcn_readfirstlane(value); }

WS_DEVICE u32x2 low_half(u32x4 words) { return words.lo; }
WS_DEVICE u32x2 high_half(u32x4 words) { return words.hi; }

// Workgroups are one-dimensional and made of whole waves.
WS_DEVICE u32 thread_index() { return __builtin_amdgcn_workitem_id_x(); }
WS_DEVICE u32 lane_index() { return thread_index() % kWaveLanes; }
WS_DEVICE u32 wave_index() { return uniform(thread_index() / kWaveLanes); }
WS_DEVICE u32 workgroup_x() { return __builtin_amdgcn_workgroup_id_x(); }
WS_DEVICE u32 workgroup_y() { return __builtin_amdgcn_workgroup_id_y(); }
WS_DEVICE u32 workgroup_z() { return __builtin_amdgcn_workgroup_id_z(); }

// Forces `value` to be computed by this point, under the present EXEC mask. Otherwise clang may
// sink a scaled MFMA into a later divergent branch, where the masked lanes would feed it stale
// operands.
template <class T>
WS_DEVICE void pin(T& value) {
  asm volatile("" : "+v"(value));
}

// Returns a uniform value unchanged, but hides from clang that it is the same one. clang then
// recomputes what it derives from the value, and does not keep it live: each condition that it kept
// would take two SGPRs.
WS_DEVICE u32 afresh(u32 value) {
  pin(value);  // A scalar constraint fails to compile where clang has used the vector unit.
  return uniform(value);
}

// Returns a lane's offset unchanged, but hides which of its bits are zero. clang would otherwise
// add constants to it with ORs, which do not fold into an instruction's offset field, and keep each
// result in a VGPR.
WS_DEVICE u32 opaque(u32 offset) {
  asm("" : "+v"(offset));
  return offset;
}

// Gives `value` arbitrary bits, with no instruction. Use it before a load that may be skipped: it
// ends the old value's live range, and avoids the copies that clang makes of an undefined value.
template <class T>
WS_DEVICE void discard(T& value) {
  asm volatile("" : "=v"(value));
}

// The wait states between 16-cycle MFMAs and a read of their accumulators (ISA 7.6). Pin the
// accumulators first. It is needed where branches follow the MFMAs and rejoin, since clang may
// count the longer path's wait states and pad too little.
WS_DEVICE void wait_for_mfma() { asm volatile("s_nop 7"); }
WS_DEVICE void wait_for_products() { wait_for_mfma(); }  // Its released name.

// Idles for kStates wait states, at most 16. Only values that are pinned keep their side of it.
template <int kStates>
WS_DEVICE void wait_states() {
  if constexpr (kStates > 0) asm volatile("s_nop %0" : : "n"(kStates - 1));
}

WS_DEVICE float smaller(float a, float b) { return __builtin_fminf(a, b); }
WS_DEVICE float larger(float a, float b) { return __builtin_fmaxf(a, b); }
WS_YIELDS WS_DEVICE float magnitude(float x) { return __builtin_fabsf(x); }

WS_DEVICE u32 bit_width(u32 x) { return x ? 32 - __builtin_clz(x) : 0; }
WS_DEVICE int count_bits(u64 mask) { return __builtin_popcountll(mask); }

// The ceiling: the least whole number that is not below x.
WS_DEVICE float round_up(float x) { return __builtin_ceilf(x); }

// Correctly rounded.
WS_YIELDS WS_DEVICE float square_root(float x) { return __builtin_sqrtf(x); }

// a b + c, rounded once.
WS_DEVICE float multiply_add(float a, float b, float c) { return __builtin_fmaf(a, b, c); }

// a b, rounded on its own: it is never contracted with a later addition into an FMA.
template <class T>
WS_DEVICE T rounded_product(T a, float b) {
#pragma clang fp contract(off)
  return a * b;
}

// Single instructions, good to one unit in the last place. They flush denormals.
WS_DEVICE float fast_exp2(float x) { return __builtin_amdgcn_exp2f(x); }
WS_DEVICE float fast_log2(float x) { return __builtin_amdgcn_logf(x); }
WS_DEVICE float fast_reciprocal(float x) { return __builtin_amdgcn_rcpf(x); }
WS_YIELDS WS_DEVICE float fast_rsqrt(float x) { return __builtin_amdgcn_rsqf(x); }

// Element by element. Multiplications and additions of these vectors use packed FP32 instructions.
WS_DEVICE f32x8 larger(f32x8 a, f32x8 b) { return __builtin_elementwise_max(a, b); }
WS_DEVICE f32x8 multiply_add(f32x8 a, f32x8 b, f32x8 c) {
  return __builtin_elementwise_fma(a, b, c);
}

WS_DEVICE f32x8 fast_exp2(f32x8 x) {
#pragma unroll
  for (int i = 0; i < 8; ++i) x[i] = fast_exp2(x[i]);
  return x;
}

WS_DEVICE f32x8 fast_reciprocal(f32x8 x) {
#pragma unroll
  for (int i = 0; i < 8; ++i) x[i] = fast_reciprocal(x[i]);
  return x;
}

// On each 16-bit half of the words, as unsigned numbers.
WS_DEVICE u32 larger_u16x2(u32 a, u32 b) {
  using Pair = Vector<u16, 2>;
  return bit_cast<u32>(__builtin_elementwise_max(bit_cast<Pair>(a), bit_cast<Pair>(b)));
}

WS_DEVICE u32 saturating_sub_u16x2(u32 a, u32 b) {
  using Pair = Vector<u16, 2>;
  return bit_cast<u32>(__builtin_elementwise_sub_sat(bit_cast<Pair>(a), bit_cast<Pair>(b)));
}

// The low half of `a` in bits 0 to 15, and that of `b` above it; likewise their high halves.
WS_DEVICE u32 low_halves(u32 a, u32 b) { return __builtin_amdgcn_perm(b, a, 0x05040100); }
WS_DEVICE u32 high_halves(u32 a, u32 b) { return __builtin_amdgcn_perm(b, a, 0x07060302); }

}  // namespace ws
