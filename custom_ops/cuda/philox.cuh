// Philox4x32-10 and dropout from it, with the words and the rule of `cpu/simd/philox.h`.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace flowext::gpu {

// Words `4 * counter` to `4 * counter + 3` of a stream.
struct Philox {
  __device__ Philox(uint64_t key, uint64_t call, uint64_t counter) {
    uint32_t a = Low(counter), b = High(counter), c = Low(call), d = High(call);
#pragma unroll
    for (uint32_t round = 0; round < 10; ++round) {
      const uint64_t left = uint64_t{a} * 0xD2511F53u, right = uint64_t{c} * 0xCD9E8D57u;
      a = High(right) ^ b ^ (Low(key) + round * 0x9E3779B9u);
      b = Low(right);
      c = High(left) ^ d ^ (High(key) + round * 0xBB67AE85u);
      d = Low(left);
    }
    at[0] = a, at[1] = b, at[2] = c, at[3] = d;
  }

  uint32_t at[4];

 private:
  __device__ static uint32_t Low(uint64_t value) { return static_cast<uint32_t>(value); }
  __device__ static uint32_t High(uint64_t value) { return static_cast<uint32_t>(value >> 32); }
};

struct Dropout {
  uint64_t key, call;
  uint32_t threshold;  // A cell is kept if its word's low 23 bits are at least this.

  // Bit k says whether word `first + k` of the stream keeps its cell. `first` may have wrapped
  // below zero, for a pack that starts before the tensor.
  template <int N>
  __device__ unsigned Keeps(uint64_t first) const {
    static_assert(N % 4 == 0 && N <= 16);
    if (threshold == 0) return ~0u;
    const int skipped = static_cast<int>(first % 4);
    unsigned bits = 0;
#pragma unroll
    for (int k = 0; k < N; k += 4) bits |= KeepsFour((first + k) / 4) << k;
    if (skipped != 0) bits |= KeepsFour((first + N) / 4) << N;
    return bits >> skipped;
  }

 private:
  __device__ unsigned KeepsFour(uint64_t counter) const {
    const Philox word(key, call, counter);
    return Keep(word.at[0]) | Keep(word.at[1]) << 1 | Keep(word.at[2]) << 2 | Keep(word.at[3]) << 3;
  }

  __device__ unsigned Keep(uint32_t word) const { return (word & 0x7fffff) >= threshold; }
};

}  // namespace flowext::gpu
