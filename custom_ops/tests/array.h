// Arrays of any element type, read and written as doubles, and seeded random numbers.
#pragma once

#include <cstdint>
#include <vector>

#include "cpu/dtype.h"

namespace flowext::testing {

using Values = std::vector<double>;

constexpr DType kFloats[] = {DType::kFloat32, DType::kFloat64, DType::kFloat16, DType::kBFloat16};

const char* Name(DType dtype);
// The error allowed in a result of this type, as a share of the largest expected value.
double Tolerance(DType dtype);

// Each thread has its own generator.
void Seed(uint64_t seed);
uint64_t RandomWord();
int64_t RandomIndex(int64_t low, int64_t limit);

// It has no byte to spare, so AddressSanitizer sees any access past an end. Like a TensorFlow
// tensor, it is const and writable, and its `data()` is null when it is empty.
class Array {
 public:
  // For a result: NaN, or -1 for integers, until the kernel writes it.
  Array(DType dtype, int64_t size);
  // Floats round to nearest even, and integers wrap.
  Array(DType dtype, const Values& values);
  static Array Uniform(DType dtype, int64_t size, double low, double high);

  DType dtype() const { return dtype_; }
  int64_t size() const { return static_cast<int64_t>(bytes_.size()) / SizeOf(dtype_); }
  template <typename T = void>
  T* data() const { return bytes_.empty() ? nullptr : reinterpret_cast<T*>(bytes_.data()); }

  double operator[](int64_t index) const;
  void Set(int64_t index, double value) const;
  Values values() const;
  bool HasTheBitsOf(const Array& other) const { return bytes_ == other.bytes_; }

 private:
  DType dtype_;
  mutable std::vector<unsigned char> bytes_;
};

}  // namespace flowext::testing
