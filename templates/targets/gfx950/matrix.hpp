// MFMA instructions, D = A B + C. ISA 7.1 and 7.2.
//
// With i = lane % 16 and g = lane / 16, a lane holds part of row i of A and of column i of B, and
// element r of C and D is row 4g + r of column i. All lanes must be active.
//
// Never chain two different instructions on one accumulator: they need wait states between them,
// which clang does not insert.
#pragma once

#include "base.hpp"
#include "lanes.hpp"

// For a kernel that fits in 256 registers. It keeps clang from putting accumulators in AGPRs, from
// which every instruction but an MFMA would have to copy them.
#define WS_VGPR_ACCUMULATORS __attribute__((amdgpu_waves_per_eu(2)))

namespace ws {

// Element j of A and B has k = 8g + j.
WS_DEVICE f32x4 mfma_f32_16x16x32_bf16(u32x4 a, u32x4 b, f32x4 c) {
  using Operand = Vector<__bf16, 8>;
  return __builtin_amdgcn_mfma_f32_16x16x32_bf16(bit_cast<Operand>(a), bit_cast<Operand>(b), c, 0,
                                                 0, 0);
}

WS_DEVICE f32x4 mfma_f32_16x16x32_f16(u32x4 a, u32x4 b, f32x4 c) {
  using Operand = Vector<_Float16, 8>;
  return __builtin_amdgcn_mfma_f32_16x16x32_f16(bit_cast<Operand>(a), bit_cast<Operand>(b), c, 0, 0,
                                                0);
}

// With i = lane % 32 and g = lane / 32, a lane holds part of row i of A and of column i of B, where
// element j has k = 8g + j. Element r of C and D is row 8 (r / 4) + 4g + r % 4 of column i.
WS_DEVICE f32x16 mfma_f32_32x32x16_bf16(u32x4 a, u32x4 b, f32x16 c) {
  using Operand = Vector<__bf16, 8>;
  return __builtin_amdgcn_mfma_f32_32x32x16_bf16(bit_cast<Operand>(a), bit_cast<Operand>(b), c, 0,
                                                 0, 0);
}

WS_YIELDS WS_DEVICE f32x16 mfma_f32_32x32x16_f16(u32x4 a, u32x4 b, f32x16 c) {
  using Operand = Vector<_Float16, 8>;
  return __builtin_amdgcn_mfma_f32_32x32x16_f16(bit_cast<Operand>(a), bit_cast<Operand>(b), c, 0, 0,
                                                0);
}

// Call this after each MFMA of a chain on one accumulator; the wave would stall there anyway. clang
// may move the accumulator to partly overlapping registers between MFMAs, and the ISA does not say
// that an overlap with the MFMA before last is safe. The s_nop puts that one out of range. kPasses
// is the MFMA's length in passes of four cycles. If kChains accumulators take turns, call it
// between rounds: one round and two such gaps make up the kPasses + 2 wait states.
template <int kPasses, int kChains = 1>
WS_DEVICE void space_chain() {
  if constexpr (kChains < kPasses + 2) {
    __builtin_amdgcn_sched_barrier(0);
    wait_states<(kPasses + 3 - kChains) / 2>();
    __builtin_amdgcn_sched_barrier(0);
  }
}

// Before version 22, clang keeps the accumulators of a kernel of up to four waves in AGPRs. If the
// VALU changes one, even on a rare path, it carries a second copy round the loop in VGPRs. This,
// before and after the change, prevents that.
WS_DEVICE void keep_in_agprs(f32x4& accumulator) {
  if constexpr (__clang_major__ < 22) asm volatile("" : "+a"(accumulator));
}

constexpr u32 kUnitScale = 127;  // E8M0 for 1.

namespace mfma {

// The instruction's format code: 0 for FP8 and 4 for FP4, told apart by the operand's size.
template <class Operand>
constexpr int kFormat = sizeof(Operand) == sizeof(u32x8) ? 0 : 4;

WS_DEVICE Vector<int, 8> registers(u32x8 fp8) { return bit_cast<Vector<int, 8>>(fp8); }
WS_DEVICE Vector<int, 8> registers(u32x4 fp4) { return registers(join(fp4, u32x4{})); }

// clang 20 encodes every byte selector as 0.
template <int kByte>
constexpr int kSelector = kMiscompilesBuiltins ? 0 : kByte;

template <int kByte>
WS_DEVICE u32 scale(u32 bytes) {
  if constexpr (kMiscompilesBuiltins) bytes >>= 8 * kByte;
  // Both it and ROCm 7.0 would put a uniform scale in an SGPR, which the instruction cannot read.
  if constexpr (__clang_major__ < 22) asm("" : "+v"(bytes));
  return bytes;
}

}  // namespace mfma

// An operand is FP4 (u32x4), where element j has k = 32g + j, or FP8 (u32x8), where it has
// k = 64 (j / 16) + 16g + j % 16. In either format, byte kByte of a lane's scale is the E8M0 factor
// for k = 32g to 32g + 31 of its row or column, so an FP8 lane scales other lanes' data.
template <int kByteA = 0, int kByteB = 0, class A, class B>
WS_DEVICE f32x4 mfma_scale_f32_16x16x128_f8f6f4(A a, u32 scale_a, B b, u32 scale_b, f32x4 c) {
  return __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(
      mfma::registers(a), mfma::registers(b), c, mfma::kFormat<A>, mfma::kFormat<B>,
      mfma::kSelector<kByteA>, mfma::scale<kByteA>(scale_a), mfma::kSelector<kByteB>,
      mfma::scale<kByteB>(scale_b));
}

// The same on FP8 without scales, which issues sooner. Two literal zeros select that opcode.
WS_DEVICE f32x4 mfma_f32_16x16x128_fp8(u32x8 a, u32x8 b, f32x4 c) {
  return __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(mfma::registers(a), mfma::registers(b), c,
                                                          0, 0, 0, 0, 0, 0);
}

// With i = lane % 32 and g = lane / 32, a lane holds part of row i of A and of column i of B, where
// element j has k = 32 (j / 16) + 16g + j % 16. Its scales are for k = 32g to 32g + 31. Element r
// of C and D is row 8 (r / 4) + 4g + r % 4 of column i. Both operands are FP8.
WS_DEVICE f32x16 mfma_scale_f32_32x32x64_f8f6f4(u32x8 a, u32 scale_a, u32x8 b, u32 scale_b,
                                                f32x16 c) {
  return __builtin_amdgcn_mfma_scale_f32_32x32x64_f8f6f4(mfma::registers(a), mfma::registers(b), c,
                                                         0, 0, 0, mfma::scale<0>(scale_a), 0,
                                                         mfma::scale<0>(scale_b));
}

// Takes the accumulators of two MFMAs, packed to bf16, that cover 32 consecutive rows of D. Swaps
// them between lanes so that each lane holds eight consecutive rows, from `paired_first_row()`.
WS_DEVICE u32x4 pair_results(u32x2 upper, u32x2 lower) {
  const u32x2 x = permlane_swap<16>(upper.x, lower.x);
  const u32x2 y = permlane_swap<16>(upper.y, lower.y);
  return {x.x, y.x, x.y, y.y};
}

WS_DEVICE u32 paired_first_row() { return (lane_index() & 16) + lane_index() / 32 * 8; }

}  // namespace ws
