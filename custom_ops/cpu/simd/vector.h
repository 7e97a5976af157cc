// Vectors of the width that this build's instruction set has, on GCC's vector extensions.
#pragma once

#if defined(__x86_64__)
#include <immintrin.h>  // Its functions are always inlined, so the linker never sees one.
#endif

#include "cpu/simd/storage.h"

namespace flowext::FLOWEXT_ISA {

constexpr int kVectorBytes = FLOWEXT_VECTOR_BYTES;

template <typename T, int kBytes = kVectorBytes>
struct VectorOf {
  typedef T Type __attribute__((vector_size(kBytes)));
};
template <typename T>
using Vector = typename VectorOf<T>::Type;

template <typename T>
constexpr int kLanes = kVectorBytes / sizeof(T);

template <typename T>
inline Vector<T> Load(const T* source) {
  Vector<T> vector;
  __builtin_memcpy(&vector, source, sizeof(vector));
  return vector;
}

template <typename T>
inline void Store(T* destination, Vector<T> vector) {
  __builtin_memcpy(destination, &vector, sizeof(vector));
}

template <typename T>
inline Vector<T> Splat(T value) { return value - Vector<T>{}; }

template <typename T>
inline Vector<T> Abs(Vector<T> x) { return Max(x, -x); }

// A bit for each lane in which a comparison holds.
template <typename Mask>
inline uint32_t BitsOf(Mask mask) {
  if constexpr (sizeof(mask[0]) == 4) {
#if defined(__AVX512DQ__) && FLOWEXT_VECTOR_BYTES == 64
    return _mm512_movepi32_mask(__m512i(mask));
#elif defined(__AVX2__) && FLOWEXT_VECTOR_BYTES == 32
    return _mm256_movemask_ps(__m256(mask));
#endif
  }
  uint32_t bits = 0;
  for (unsigned lane = 0; lane < sizeof(mask) / sizeof(mask[0]); ++lane) bits |= mask[lane] & 1 << lane;
  return bits;
}

template <typename Visit>
inline void ForEachBit(uint64_t bits, Visit visit) {
  for (; bits; bits &= bits - 1) visit(__builtin_ctzll(bits));
}

inline float Sqrt(float value) { return __builtin_sqrtf(value); }
inline double Sqrt(double value) { return __builtin_sqrt(value); }

// Adds halves, so that the additions do not wait for each other.
template <typename T, int kBytes = kVectorBytes, typename V>
inline T SumOfLanes(V vector) {
  if constexpr (kBytes == 2 * sizeof(T)) {
    return vector[0] + vector[1];
  } else {
    typename VectorOf<T, kBytes / 2>::Type halves[2];
    __builtin_memcpy(halves, &vector, kBytes);
    return SumOfLanes<T, kBytes / 2>(halves[0] + halves[1]);
  }
}

template <typename T>
inline T Dot(const T* a, const T* b, int64_t size) {
  Vector<T> even{}, odd{};
  int64_t i = 0;
  for (; i + 2 * kLanes<T> <= size; i += 2 * kLanes<T>) {
    even += Load(a + i) * Load(b + i);
    odd += Load(a + i + kLanes<T>) * Load(b + i + kLanes<T>);
  }
  T total = SumOfLanes<T>(even + odd);
  for (; i < size; ++i) total += a[i] * b[i];
  return total;
}

template <typename T>
struct ExpConstants;
template <>
struct ExpConstants<float> {
  using Bits = uint32_t;
  static constexpr int kMantissaBits = 23, kBias = 127, kDegree = 7;
  static constexpr float kUnderflow = -87, kLn2High = 0x1.62e4p-1f, kLn2Low = 0x1.7f7d1cp-20f;
};
template <>
struct ExpConstants<double> {
  using Bits = uint64_t;
  static constexpr int kMantissaBits = 52, kBias = 1023, kDegree = 13;
  static constexpr double kUnderflow = -708, kLn2High = 0x1.62e42feep-1,
                          kLn2Low = 0x1.a39ef35793c76p-33;
};

// 1/k! + r/(k+1)! + ..., by Horner's rule.
template <typename T, int k = 0, int64_t k_factorial = 1>
inline Vector<T> ExpSeries(Vector<T> r) {
  constexpr T kCoefficient = static_cast<T>(1.0 / k_factorial);
  if constexpr (k == ExpConstants<T>::kDegree) {
    return Splat(kCoefficient);
  } else {
    return kCoefficient + r * ExpSeries<T, k + 1, k_factorial*(k + 1)>(r);
  }
}

// exp(x) = 2^n exp(r), for x that does not overflow. NaN stays NaN.
template <typename T>
inline Vector<T> Exp(Vector<T> x) {
  using C = ExpConstants<T>;
  using Bits = Vector<typename C::Bits>;
  // Adding this rounds to an integer, and leaves that integer in the mantissa's low bits.
  constexpr T kRounder = static_cast<T>(typename C::Bits{3} << (C::kMantissaBits - 1));
  const Vector<T> rounded = x * static_cast<T>(1.4426950408889634) + kRounder;
  const Vector<T> n = rounded - kRounder;
  const Vector<T> r = x - n * C::kLn2High - n * C::kLn2Low;
  const Bits power = (BitCast<Bits>(rounded) + C::kBias) << C::kMantissaBits;
  return x < C::kUnderflow ? Vector<T>{} : ExpSeries<T>(r) * BitCast<Vector<T>>(power);
}

}  // namespace flowext::FLOWEXT_ISA
