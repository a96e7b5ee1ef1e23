// Loads and stores: global memory, buffers, and LDS. ISA 9.1 and 11.4.
#pragma once

#include "base.hpp"

namespace ws {

template <class T>
using LdsPointer = __attribute__((address_space(3))) T*;

// The workgroup's LDS, as one T.
template <class T>
WS_DEVICE T& shared_memory() {
  static WS_SHARED T memory;
  return memory;
}

// The T at `address`, which must be aligned for it.
template <class T>
WS_DEVICE T load(const void* address) {
  using Aliasing = __attribute__((may_alias)) T;
  return *static_cast<const Aliasing*>(address);
}

template <class T>
WS_DEVICE void store(void* address, T value) {
  using Aliasing = __attribute__((may_alias)) T;
  *static_cast<Aliasing*>(address) = value;
}

// For memory that this launch never writes. With a uniform address it is a scalar load, which
// does not disturb the count of vector loads in flight.
template <class T>
WS_DEVICE T load_invariant(const T* address) {
  return *(const __attribute__((address_space(4))) T*)address;
}

// The same where the launch may start early. All lanes must give one address.
template <class T>
WS_DEVICE T load_uniform(const T* address) {
  return load_invariant(address);
}

// Adds to a word of LDS, atomically among the workgroup's threads. Returns the old value.
WS_DEVICE u32 add_to_shared(u32& word, u32 value) {
  return __scoped_atomic_fetch_add(&word, value, __ATOMIC_RELAXED, __MEMORY_SCOPE_WRKGRP);
}

// Sets bits in a word of LDS, likewise.
WS_DEVICE void set_in_shared(u32& word, u32 bits) {
  __scoped_atomic_fetch_or(&word, bits, __ATOMIC_RELAXED, __MEMORY_SCOPE_WRKGRP);
}

enum class Cache {
  kKeep = 0,
  kReadOnce = 2,   // nt: skips L1 and leaves L2 early.
  kCoherent = 16,  // sc1: loads skip L1 and stores write through L2, so other XCDs see them.
};

// A range of global memory under 4 GiB, the same in all lanes. Past its end, dword by dword, loads
// give zero and stores vanish.
class Buffer {
 public:
  WS_DEVICE Buffer(const void* base, u32 bytes) : base_(const_cast<void*>(base)), bytes_(bytes) {}

  WS_DEVICE u32 bytes() const { return bytes_; }

  // A subrange, which must lie inside this one.
  WS_DEVICE Buffer part(u32 offset, u32 bytes) const {
    return {static_cast<const u8*>(base_) + offset, bytes};
  }

  // `step` is a uniform byte offset, added at no cost. It must not decide whether an access is in
  // range: the ISA leaves it out of the range check, but the hardware is reported to include it.
  template <class T, Cache kCache = Cache::kKeep>
  WS_DEVICE T load(u32 offset, u32 step = 0) const {
    constexpr int kAux = int(kCache);
    if constexpr (sizeof(T) == 16) {
      return bit_cast<T>(__builtin_amdgcn_raw_buffer_load_b128(resource(), offset, step, kAux));
    } else if constexpr (sizeof(T) == 8) {
      return bit_cast<T>(__builtin_amdgcn_raw_buffer_load_b64(resource(), offset, step, kAux));
    } else if constexpr (sizeof(T) == 4) {
      return bit_cast<T>(__builtin_amdgcn_raw_buffer_load_b32(resource(), offset, step, kAux));
    } else if constexpr (sizeof(T) == 2) {
      return bit_cast<T>(__builtin_amdgcn_raw_buffer_load_b16(resource(), offset, step, kAux));
    } else {
      return bit_cast<T>(__builtin_amdgcn_raw_buffer_load_b8(resource(), offset, step, kAux));
    }
  }

  // Four words that are aligned only as one is, and of which the last few may lie past the end.
  WS_DEVICE u32x4 load_words(u32 offset) const { return load<u32x4>(offset); }

  // There is no scalar offset on purpose: with one, clang omits a wait state that wide stores need.
  template <Cache kCache = Cache::kKeep, class T>
  WS_DEVICE void store(u32 offset, T value) const {
    constexpr int kAux = int(kCache);
    if constexpr (sizeof(T) == 16) {
      __builtin_amdgcn_raw_buffer_store_b128(bit_cast<u32x4>(value), resource(), offset, 0, kAux);
    } else if constexpr (sizeof(T) == 8) {
      __builtin_amdgcn_raw_buffer_store_b64(bit_cast<u32x2>(value), resource(), offset, 0, kAux);
    } else if constexpr (sizeof(T) == 4) {
      __builtin_amdgcn_raw_buffer_store_b32(bit_cast<u32>(value), resource(), offset, 0, kAux);
    } else if constexpr (sizeof(T) == 2) {
      __builtin_amdgcn_raw_buffer_store_b16(bit_cast<u16>(value), resource(), offset, 0, kAux);
    } else {
      __builtin_amdgcn_raw_buffer_store_b8(bit_cast<u8>(value), resource(), offset, 0, kAux);
    }
  }

  WS_DEVICE u32x4 descriptor() const {
    const u64 address = reinterpret_cast<u64>(base_);
    return {u32(uniform(address)), u32(uniform(address >> 32)), u32(uniform(bytes_)), kRawDwords};
  }

 private:
  static constexpr u32 kRawDwords = 0x00020000;

  WS_DEVICE __amdgpu_buffer_rsrc_t resource() const {
    return __builtin_amdgcn_make_buffer_rsrc(base_, 0, bytes_, kRawDwords);
  }

  void* base_;
  u32 bytes_;
};

// Transposing reads of LDS. Each row of 16 lanes reads a tile, 8 aligned bytes a lane in row-major
// order, and lane q of the row receives column q. All lanes must be active.

// The tile has 16 rows of 16 four-bit elements.
WS_DEVICE u32x2 ds_read_b64_tr_b4(const void* shared) {
  return bit_cast<u32x2>(
      __builtin_amdgcn_ds_read_tr4_b64_v2i32(LdsPointer<Vector<int, 2>>(shared)));
}

// The tile has 8 rows of 16 bytes.
WS_DEVICE u32x2 ds_read_b64_tr_b8(const void* shared) {
  return bit_cast<u32x2>(
      __builtin_amdgcn_ds_read_tr8_b64_v2i32(LdsPointer<Vector<int, 2>>(shared)));
}

// The tile has 4 rows of 16 two-byte elements.
WS_DEVICE u32x2 ds_read_b64_tr_b16(const void* shared) {
  return bit_cast<u32x2>(
      __builtin_amdgcn_ds_read_tr16_b64_v4i16(LdsPointer<Vector<short, 4>>(shared)));
}

}  // namespace ws
