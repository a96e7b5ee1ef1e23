// How functions and variables are declared for the device.
#pragma once

#define WS_DEVICE __device__ __forceinline__
// For a name that a user's kernel may already define: a template yields to their function.
#define WS_YIELDS template <int = 0>
#define WS_SHARED __shared__
#define WS_CONSTANT __device__ constexpr
// The launcher finds kernels by name, and nvcc 13 hides them by default.
#define WS_KERNEL(threads) \
  extern "C" __attribute__((visibility("default"))) __global__ void __launch_bounds__(threads, 1)
