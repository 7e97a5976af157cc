// Launching, and the groups of threads that work together.
//
// Every kernel strides over its work, so it is right for any number of blocks.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <cmath>

#include "cpu/dtype.h"

namespace flowext::gpu {

constexpr int kWarp = 32, kBlock = 256;
// Enough to fill any device many times over, and far below the limit on a grid.
constexpr int64_t kMostBlocks = 1 << 15;

// Queues `kernel` with about `threads` threads, and does not wait for it.
template <typename... Parameters, typename... Arguments>
cudaError_t Launch(void (*kernel)(Parameters...), int64_t threads, cudaStream_t stream,
                   Arguments... arguments) {
  if (threads == 0) return cudaSuccess;  // An empty grid is an error.
  const int64_t blocks = CeilDiv(threads, kBlock);
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(blocks < kMostBlocks ? blocks : kMostBlocks));
  config.blockDim = dim3(kBlock);
  config.stream = stream;
  return cudaLaunchKernelEx(&config, kernel, arguments...);
}

__device__ inline int64_t ThreadIndex() { return int64_t{blockIdx.x} * kBlock + threadIdx.x; }
__device__ inline int64_t ThreadCount() { return int64_t{gridDim.x} * kBlock; }

__device__ inline int64_t Clamp(int64_t value, int64_t low, int64_t high) {
  return value < low ? low : value > high ? high : value;
}

// The size of the team for a row of `length` elements.
inline int TeamSizeFor(int64_t length) { return length <= 1024 ? kWarp : kBlock; }

// A warp or a whole block, which takes the items `first`, `first + stride`, ...
//
// All of a team's threads must reach each reduction together, and all get the same bits from it.
struct Team {
  __device__ explicit Team(int threads)
      : size(threads),
        rank(threadIdx.x % threads),
        first(int64_t{blockIdx.x} * (kBlock / threads) + threadIdx.x / threads),
        stride(int64_t{gridDim.x} * (kBlock / threads)) {}

  template <typename T>
  __device__ T Sum(T value) const {
    return Reduce(value, [](T a, T b) { return a + b; });
  }

  // Ignores NaN.
  __device__ float Max(float value) const {
    return Reduce(value, [](float a, float b) { return fmaxf(a, b); });
  }

  __device__ uint64_t Max(uint64_t value) const {
    return Reduce(value, [](uint64_t a, uint64_t b) { return a > b ? a : b; });
  }

  const int size, rank;
  const int64_t first, stride;

 private:
  template <typename T, typename Combine>
  __device__ T Reduce(T value, Combine combine) const {
#pragma unroll
    for (int distance = kWarp / 2; distance > 0; distance /= 2) {
      value = combine(value, __shfl_xor_sync(0xffffffffu, value, distance));
    }
    if (size == kWarp) return value;
    __shared__ T of_warp[kBlock / kWarp];
    if (rank % kWarp == 0) of_warp[rank / kWarp] = value;
    __syncthreads();  // Every warp has written.
    value = of_warp[0];
#pragma unroll
    for (int warp = 1; warp < kBlock / kWarp; ++warp) value = combine(value, of_warp[warp]);
    __syncthreads();  // Every warp has read, so the next reduction may write.
    return value;
  }
};

}  // namespace flowext::gpu
