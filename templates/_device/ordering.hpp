// Floats as unsigned keys in the same order, for kernels that select the largest.
#pragma once

namespace ws {

// NaN gets the key of -infinity, and -0 that of 0. No key is below 2^23 - 1 or above 2^32 - 2^23,
// which leaves 0 free to mean "nothing".
WS_DEVICE u32 order_key(float value) {
  const u32 bits = bit_cast<u32>(larger(value + 0.0f, -kInfinity));
  return bits ^ (int(bits) >> 31 | 0x80000000);
}

WS_DEVICE float ordered_value(u32 key) {
  return bit_cast<float>(key ^ (int(~key) >> 31 | 0x80000000));
}

}  // namespace ws
