// Stored numbers, and vector loads and stores that are safe at any address and at a row's ends.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "cuda/threads.cuh"

namespace flowext::gpu {

// Plain bits, so that a pack of them is copied as one vector.
struct Float16 {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

__device__ inline float Widen(float value) { return value; }
__device__ inline float Widen(Float16 value) { return __half2float(__ushort_as_half(value.bits)); }
__device__ inline float Widen(BFloat16 value) {
  return __bfloat162float(__ushort_as_bfloat16(value.bits));
}

template <typename S>
__device__ inline S Narrow(float value) {
  return value;
}
template <>
__device__ inline Float16 Narrow<Float16>(float value) {
  return {__half_as_ushort(__float2half_rn(value))};
}
template <>
__device__ inline BFloat16 Narrow<BFloat16>(float value) {
  return {__bfloat16_as_ushort(__float2bfloat16_rn(value))};
}

// Calls `launch(S{})` for the type S that stores `dtype`.
template <typename Launcher>
cudaError_t WithStorage(DType dtype, Launcher launch) {
  if (dtype == DType::kFloat32) return launch(float{});
  if (dtype == DType::kFloat16) return launch(Float16{});
  if (dtype == DType::kBFloat16) return launch(BFloat16{});
  return cudaErrorInvalidValue;
}

// As `WithStorage`, for a `dtype` that is float32 or else `kShort`, which `Short` stores.
template <typename Short, DType kShort, typename Launcher>
cudaError_t WithFloatOr(DType dtype, Launcher launch) {
  if (dtype == DType::kFloat32) return launch(float{});
  return dtype == kShort ? launch(Short{}) : cudaErrorInvalidValue;
}

// The elements in the widest load, which is 16 bytes.
template <typename S>
constexpr int kWidest = 16 / sizeof(S);

template <typename S, int N>
struct alignas(N * sizeof(S)) Pack {
  S at[N];
};

// Bit k says whether `j + k` is in [0, size).
template <int N>
__device__ inline unsigned Inside(int64_t j, int64_t size) {
  const int begin = static_cast<int>(Clamp(-j, 0, N));
  const int end = static_cast<int>(Clamp(size - j, 0, N));
  return ((1u << end) - 1) & ~((1u << begin) - 1);
}

__device__ inline bool Has(unsigned bits, int k) { return (bits >> k & 1) != 0; }

template <int N, typename S>
__device__ inline bool IsVector(const S* row, int64_t j, int64_t size) {
  return j >= 0 && j + N <= size && reinterpret_cast<uintptr_t>(row + j) % (N * sizeof(S)) == 0;
}

// `row[j]` onwards, with zeros for what lies outside [0, size).
template <int N, typename S>
__device__ inline Pack<S, N> Load(const S* row, int64_t j, int64_t size) {
  if (IsVector<N>(row, j, size)) return *reinterpret_cast<const Pack<S, N>*>(row + j);
  const unsigned inside = Inside<N>(j, size);
  Pack<S, N> pack{};
#pragma unroll
  for (int k = 0; k < N; ++k) {
    if (Has(inside, k)) pack.at[k] = row[j + k];
  }
  return pack;
}

// Writes nothing outside [0, size).
template <int N, typename S>
__device__ inline void Store(S* row, int64_t j, int64_t size, const Pack<S, N>& pack) {
  if (IsVector<N>(row, j, size)) {
    *reinterpret_cast<Pack<S, N>*>(row + j) = pack;
    return;
  }
  const unsigned inside = Inside<N>(j, size);
#pragma unroll
  for (int k = 0; k < N; ++k) {
    if (Has(inside, k)) row[j + k] = pack.at[k];
  }
}

template <int N, typename S>
__device__ inline Pack<float, N> LoadFloats(const S* row, int64_t j, int64_t size) {
  const Pack<S, N> pack = Load<N>(row, j, size);
  Pack<float, N> floats;
#pragma unroll
  for (int k = 0; k < N; ++k) floats.at[k] = Widen(pack.at[k]);
  return floats;
}

// Rounds to nearest.
template <int N, typename S>
__device__ inline void StoreFloats(S* row, int64_t j, int64_t size, const Pack<float, N>& floats) {
  Pack<S, N> pack;
#pragma unroll
  for (int k = 0; k < N; ++k) pack.at[k] = Narrow<S>(floats.at[k]);
  Store(row, j, size, pack);
}

// Calls `visit(j)` for this thread's share of the packs that cover `row[0, size)`.
//
// The packs lie on the vectors of memory wherever the row starts, so the first `j` may be negative.
// Whatever `size` is, one `row` gives an element to the same thread: that makes work in place safe.
template <int N, typename S, typename Visit>
__device__ inline void ForEachPack(const Team& team, const S* row, int64_t size, Visit visit) {
  const int skew = static_cast<int>(reinterpret_cast<uintptr_t>(row) / sizeof(S) % N);
  for (int64_t j = team.rank * N - skew; j < size; j += team.size * N) visit(j);
}

// Zero where the CPU kernels' exponential is, because a weight of zero stops a gradient.
__device__ inline float Exp(float x) { return x < -87.0f ? 0.0f : expf(x); }

}  // namespace flowext::gpu
