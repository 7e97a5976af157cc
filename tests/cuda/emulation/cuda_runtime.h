// Stands in for CUDA's header, so that a C++ compiler builds the real `.cu` files for the CPU.
//
// It has only what they use. `emulator.cc` says how threads run, and what that can reveal.
#pragma once

#include <math.h>

#include <cstddef>
#include <cstdint>
#include <cstring>

#define CUDART_VERSION 0
#define __global__
#define __device__
#define __launch_bounds__(threads)
#define __shared__ static  // One block runs at a time.

struct dim3 {
  dim3(unsigned x = 1) : x(x) {}
  unsigned x;
};
extern dim3 threadIdx, blockIdx, gridDim;

enum cudaError_t {
  cudaSuccess,
  cudaErrorInvalidValue,
  cudaErrorMemoryAllocation,
  cudaErrorInvalidConfiguration,
  cudaErrorNoKernelImageForDevice,
};
enum cudaMemcpyKind { cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost, cudaMemcpyDeviceToDevice };
constexpr unsigned cudaStreamNonBlocking = 1;
using cudaStream_t = struct EmulatedStream*;
using cudaEvent_t = double*;

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};
struct cudaDeviceProp {
  const char* name;
  int major, minor;
};

namespace emulator {
cudaError_t Run(const cudaLaunchConfig_t& config, void (*body)(const void*), const void* closure);
void Barrier(int line);
uint64_t Shuffle(unsigned mask, uint64_t bits, int distance);
void Yield();
}  // namespace emulator

template <typename... Parameters, typename... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments... arguments) {
  const auto call = [&] { kernel(arguments...); };
  const auto body = [](const void* closure) { (*static_cast<decltype(&call)>(closure))(); };
  return emulator::Run(*config, body, &call);
}

inline void __syncthreads(int line = __builtin_LINE()) { emulator::Barrier(line); }

template <typename T>
T __shfl_xor_sync(unsigned mask, T value, int distance) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof(T));
  bits = emulator::Shuffle(mask, bits, distance);
  std::memcpy(&value, &bits, sizeof(T));
  return value;
}

// Other threads get a turn before each atomic operation.
inline unsigned long long atomicCAS(unsigned long long* cell, unsigned long long expected,
                                    unsigned long long value) {
  emulator::Yield();
  const unsigned long long old = *cell;
  if (old == expected) *cell = value;
  return old;
}

inline unsigned long long atomicMin(unsigned long long* cell, unsigned long long value) {
  emulator::Yield();
  const unsigned long long old = *cell;
  if (value < old) *cell = value;
  return old;
}

inline float __fmul_rn(float a, float b) {
  const volatile float product = a * b;
  return product;
}

inline unsigned __float_as_uint(float value) {
  unsigned bits;
  return std::memcpy(&bits, &value, sizeof(bits)), bits;
}

inline float __uint_as_float(unsigned bits) {
  float value;
  return std::memcpy(&value, &bits, sizeof(bits)), value;
}

const char* cudaGetErrorString(cudaError_t error);
cudaError_t cudaMalloc(void** memory, size_t bytes);
cudaError_t cudaFree(void* memory);
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t);

inline cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                                   cudaStream_t) {
  return std::memcpy(to, from, bytes), cudaSuccess;
}
inline cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t) {
  return std::memset(to, value, bytes), cudaSuccess;
}
inline cudaError_t cudaGetDeviceCount(int* count) { return *count = 1, cudaSuccess; }
inline cudaError_t cudaDriverGetVersion(int* version) { return *version = 0, cudaSuccess; }
inline cudaError_t cudaGetDeviceProperties(cudaDeviceProp* device, int) {
  return *device = {"An emulation on the CPU", 0, 0}, cudaSuccess;
}
inline cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  return *free = *total = size_t{16} << 30, cudaSuccess;  // Of pages that are mapped on first use.
}
inline cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) {
  return *stream = nullptr, cudaSuccess;
}
inline cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaSuccess; }
inline cudaError_t cudaEventCreate(cudaEvent_t* event) { return *event = new double, cudaSuccess; }
inline cudaError_t cudaEventDestroy(cudaEvent_t event) { return delete event, cudaSuccess; }
inline cudaError_t cudaEventSynchronize(cudaEvent_t) { return cudaSuccess; }
inline cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t stop) {
  return *milliseconds = static_cast<float>(*stop - *start), cudaSuccess;
}
