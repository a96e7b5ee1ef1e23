// mma.sync, D = A B + C, and the LDS accesses for its fragments. All lanes must be active.
//
// With i = lane / 4 and g = lane % 4, a register is a pair at k = 2g and 2g + 1. A's four are row
// i, row i + 8, then both again at k + 8; B's two are column i, at k and k + 8. C and D hold
// columns 2g and 2g + 1 of row i, then of row i + 8.
#pragma once

#include "base.hpp"
#include "memory.hpp"

#define WS_VGPR_ACCUMULATORS

namespace ws {

#define WS_MMA(type)                                                    \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "    \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(c.x), "+f"(c.y), "+f"(c.z), "+f"(c.w)                      \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y))

WS_DEVICE f32x4 mma_m16n8k16_bf16(u32x4 a, u32x2 b, f32x4 c) {
  WS_MMA("bf16");
  return c;
}

WS_DEVICE f32x4 mma_m16n8k16_f16(u32x4 a, u32x2 b, f32x4 c) {
  WS_MMA("f16");
  return c;
}

#undef WS_MMA

// Reads matrices of 8 rows of 16 bytes; lane 8m + r gives the address of row r of matrix m. Element
// m of the result is bytes 4g to 4g + 3 of row i.
WS_DEVICE u32x4 ldmatrix_x4(const void* row) {
  u32x4 words;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "r"(shared_address(row)));
  return words;
}

// Element m is bytes 2i and 2i + 1 of row 2g, then of row 2g + 1.
WS_DEVICE u32x4 ldmatrix_x4_trans(const void* row) {
  u32x4 words;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "r"(shared_address(row)));
  return words;
}

// The opposite of ldmatrix_x4.
WS_DEVICE void stmatrix_x4(void* row, u32x4 words) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               :
               : "r"(shared_address(row)), "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w)
               : "memory");
}

// The opposite of ldmatrix_x4_trans.
WS_DEVICE void stmatrix_x4_trans(void* row, u32x4 words) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
               :
               : "r"(shared_address(row)), "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w)
               : "memory");
}

// Transposes an 8 x 8 matrix of 16-bit values, of which a lane has columns 2g and 2g + 1 of row i.
WS_DEVICE u32 movmatrix_trans(u32 pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

}  // namespace ws
