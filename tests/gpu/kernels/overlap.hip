// Two kernels for sm_90. The first reports whether the second ran before it gave up waiting.

#define KERNEL extern "C" __attribute__((visibility("default"))) __global__ void

KERNEL watch(volatile int* flags) {
  cudaTriggerProgrammaticLaunchCompletion();
  for (int naps = 0; naps < 100'000 && !flags[0]; ++naps) __nanosleep(1000);
  flags[1] = flags[0];
}

KERNEL signal_watcher(volatile int* flags) {
  flags[0] = 1;
  __threadfence();
  cudaGridDependencySynchronize();
}
