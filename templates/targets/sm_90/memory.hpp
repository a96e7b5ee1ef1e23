// Loads, stores and asynchronous copies.
#pragma once

#include "base.hpp"

namespace ws {

// The launch must ask for sizeof(T) bytes of dynamic LDS: static LDS ends at 48 KiB.
template <class T>
WS_DEVICE T& shared_memory() {
  extern __shared__ uint4 dynamic_lds[];
  return *reinterpret_cast<T*>(dynamic_lds);
}

WS_DEVICE u32 shared_address(const void* shared) { return __cvta_generic_to_shared(shared); }

// As `shared_memory`, but its address stays in a register. ptxas would otherwise recompute it at
// each use, from a slow special register. All lanes must be active.
template <class T>
WS_DEVICE T& held_shared_memory() {
  const u32 address = __shfl_sync(~0u, shared_address(&shared_memory<T>()), 0);
  return *static_cast<T*>(__cvta_shared_to_generic(address));
}

// clang-format off
// CUDA's own type of a size, which nvcc moves with one instruction.
template <int kBytes> struct Word { struct alignas(16) Type { uint4 parts[kBytes / 16]; }; };
template <> struct Word<1> { using Type = u8; };
template <> struct Word<2> { using Type = u16; };
template <> struct Word<4> { using Type = u32; };
template <> struct Word<8> { using Type = uint2; };
template <> struct Word<16> { using Type = uint4; };
// clang-format on
template <class T>
using WordOf = typename Word<sizeof(T)>::Type;

enum class Cache { kKeep, kReadOnce, kCoherent };

// Only global memory takes a choice of cache.
template <class T, Cache kCache = Cache::kKeep>
WS_DEVICE T load(const void* address) {
  const auto* word = static_cast<const WordOf<T>*>(address);
  if constexpr (kCache == Cache::kReadOnce) return bit_cast<T>(__ldcs(word));
  else if constexpr (kCache == Cache::kCoherent) return bit_cast<T>(__ldcg(word));
  else return bit_cast<T>(*word);
}

template <class T>
WS_DEVICE void store(void* address, T value) {
  *static_cast<WordOf<T>*>(address) = bit_cast<WordOf<T>>(value);
}

// A predicated store to global memory. With a branch, the compiler would sink into it all that
// leads to the store, and several stores would wait for that in turn.
WS_YIELDS WS_DEVICE void store_if(bool wanted, void* global, u32x2 value) {
  asm volatile("{ .reg .pred wanted;\n"
               "  setp.ne.u32 wanted, %0, 0;\n"
               "  @wanted st.global.v2.u32 [%1], {%2, %3}; }"
               :
               : "r"(u32(wanted)), "l"(global), "r"(value.x), "r"(value.y)
               : "memory");
}

WS_YIELDS WS_DEVICE void store_if(bool wanted, void* global, u32x4 value) {
  asm volatile("{ .reg .pred wanted;\n"
               "  setp.ne.u32 wanted, %0, 0;\n"
               "  @wanted st.global.v4.u32 [%1], {%2, %3, %4, %5}; }"
               :
               : "r"(u32(wanted)), "l"(global), "r"(value.x), "r"(value.y), "r"(value.z),
                 "r"(value.w)
               : "memory");
}

template <class T>
WS_DEVICE T load_invariant(const T* address) {
  return __ldg(address);
}

// An ordinary load, since a non-coherent one could be hoisted above `wait_for_previous_launch`.
template <class T>
WS_DEVICE T load_uniform(const T* address) {
  return *address;
}

WS_DEVICE u32 add_to_shared(u32& word, u32 value) { return atomicAdd(&word, value); }
WS_DEVICE void set_in_shared(u32& word, u32 bits) { atomicOr(&word, bits); }

// Starts bringing a line into L2.
WS_DEVICE void prefetch(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" : : "l"(global));
}

// The same for a run of bytes. Its address and its size are multiples of 16.
WS_DEVICE void prefetch_bulk(const void* global, u32 bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" : : "l"(global), "r"(bytes));
}

// Unlike on gfx950, only an access's first byte is checked against the end, so an access must lie
// wholly inside or wholly outside.
class Buffer {
 public:
  WS_DEVICE Buffer(const void* base, u32 bytes) : base_((u8*)base), bytes_(bytes) {}

  // For an access that is known to be inside.
  WS_DEVICE u8* address(u32 offset) const { return base_ + offset; }

  template <class T, Cache kCache = Cache::kKeep>
  WS_DEVICE T load(u32 offset, u32 step = 0) const {
    offset += step;
    return offset < bytes_ ? ws::load<T, kCache>(address(offset)) : T(0);
  }

  WS_DEVICE u32x4 load_words(u32 offset) const {
    if (offset >= bytes_) return 0;
    if (u64(address(offset)) % 16 == 0 && bytes_ - offset >= 16) {
      return ws::load<u32x4>(address(offset));
    }
    return {load<u32>(offset), load<u32>(offset + 4), load<u32>(offset + 8),
            load<u32>(offset + 12)};
  }

  // The policy is ignored: every store reaches the one L2 that all multiprocessors share.
  template <Cache = Cache::kKeep, class T>
  WS_DEVICE void store(u32 offset, T value) const {
    if (offset < bytes_) ws::store(base_ + offset, value);
  }

 private:
  u8* base_;
  u32 bytes_;
};

// Starts a cp.async of 16 bytes, a *chunk*. Unlike on gfx950, each lane gives its own address in
// LDS.
WS_DEVICE void copy_chunk_to_shared(void* shared, const void* global) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;"
               :
               : "r"(shared_address(shared)), "l"(global)
               : "memory");
}

// The same, but unless the source `exists` it writes zeros and reads nothing. L2 fetches the 256
// bytes around the source.
WS_DEVICE void copy_chunk_or_zeros(void* shared, const void* global, bool exists) {
  asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;"
               :
               : "r"(shared_address(shared)), "l"(global), "r"(exists ? 16 : 0)
               : "memory");
}

// The same, predicated on `wanted`. With a branch, the compiler would sink the address arithmetic
// into it.
WS_DEVICE void copy_chunk_if(bool wanted, void* shared, const void* global) {
  asm volatile("{ .reg .pred wanted;\n"
               "  setp.ne.u32 wanted, %2, 0;\n"
               "  @wanted cp.async.cg.shared.global.L2::128B [%0], [%1], 16; }"
               :
               : "r"(shared_address(shared)), "l"(global), "r"(u32(wanted))
               : "memory");
}

WS_DEVICE void copy_word_to_shared(void* shared, const void* global) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;"
               :
               : "r"(shared_address(shared)), "l"(global)
               : "memory");
}

// The same, but unless the source `exists` it writes zeros and reads nothing.
WS_DEVICE void copy_word_or_zeros(void* shared, const void* global, bool exists) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;"
               :
               : "r"(shared_address(shared)), "l"(global), "r"(exists ? 4 : 0)
               : "memory");
}

// As `copy_chunk_to_shared`, but with no L2 prefetch, and with a choice of eviction policy.
template <Cache kCache>
WS_DEVICE void stream_chunk_to_shared(void* shared, const void* global) {
  u64 policy;
  if constexpr (kCache == Cache::kReadOnce) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  } else {
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  }
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;"
               :
               : "r"(shared_address(shared)), "l"(global), "l"(policy)
               : "memory");
}

}  // namespace ws
