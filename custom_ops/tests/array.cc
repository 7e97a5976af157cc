#include "tests/array.h"

#include <algorithm>
#include <cmath>
#include <random>

namespace flowext::testing {
namespace {

thread_local std::mt19937_64 generator;

// A 16-bit float from its definition, by arithmetic: the kernels' conversions work on the bits.
struct Half {
  int fraction_bits, bias;

  int Infinity() const { return (2 * bias + 1) << fraction_bits; }

  double Decode(uint16_t bits) const {
    const int size = bits & 0x7fff, binade = std::max(size >> fraction_bits, 1);
    const int steps = size - ((binade - 1) << fraction_bits);
    double value = std::ldexp(steps, binade - bias - fraction_bits);
    if (size >= Infinity()) value = size == Infinity() ? INFINITY : NAN;
    return bits >> 15 ? -value : value;
  }

  uint16_t Encode(double value) const {
    if (std::isnan(value)) return 0x7fff;
    const int sign = std::signbit(value) ? 0x8000 : 0;
    if (std::isinf(value)) return sign | Infinity();
    const int binade = value == 0 ? 1 : std::max(std::ilogb(value) + bias, 1);
    const int steps = std::lrint(std::ldexp(std::abs(value), bias + fraction_bits - binade));
    return sign | std::min(((binade - 1) << fraction_bits) + steps, Infinity());
  }
};

Half HalfOf(DType dtype) { return dtype == DType::kFloat16 ? Half{10, 15} : Half{7, 127}; }

}  // namespace

const char* Name(DType dtype) {
  switch (dtype) {
    case DType::kFloat32: return "float32";
    case DType::kFloat64: return "float64";
    case DType::kFloat16: return "float16";
    case DType::kBFloat16: return "bfloat16";
    case DType::kInt8: return "int8";
    case DType::kUInt8: return "uint8";
    case DType::kInt16: return "int16";
    case DType::kInt32: return "int32";
    case DType::kInt64: return "int64";
  }
  return "?";
}

double Tolerance(DType dtype) {
  switch (dtype) {
    case DType::kFloat64: return 1e-11;
    case DType::kFloat32: return 2e-5;
    case DType::kFloat16: return 1e-3;
    case DType::kBFloat16: return 8e-3;
    default: return 0;
  }
}

void Seed(uint64_t seed) { generator.seed(seed); }
uint64_t RandomWord() { return generator(); }
int64_t RandomIndex(int64_t low, int64_t limit) { return low + generator() % (limit - low); }

Array::Array(DType dtype, int64_t size) : dtype_(dtype), bytes_(size * SizeOf(dtype), 0xff) {}

Array::Array(DType dtype, const Values& values) : Array(dtype, values.size()) {
  for (size_t i = 0; i < values.size(); ++i) Set(i, values[i]);
}

Array Array::Uniform(DType dtype, int64_t size, double low, double high) {
  Array array(dtype, size);
  for (int64_t i = 0; i < size; ++i) array.Set(i, low + (high - low) * (generator() * 0x1p-64));
  return array;
}

double Array::operator[](int64_t index) const {
  switch (dtype_) {
    case DType::kFloat32: return data<float>()[index];
    case DType::kFloat64: return data<double>()[index];
    case DType::kInt8: return data<int8_t>()[index];
    case DType::kUInt8: return data<uint8_t>()[index];
    case DType::kInt16: return data<int16_t>()[index];
    case DType::kInt32: return data<int32_t>()[index];
    case DType::kInt64: return data<int64_t>()[index];
    default: return HalfOf(dtype_).Decode(data<uint16_t>()[index]);
  }
}

void Array::Set(int64_t index, double value) const {
  switch (dtype_) {
    case DType::kFloat32: data<float>()[index] = value; break;
    case DType::kFloat64: data<double>()[index] = value; break;
    case DType::kInt8:
    case DType::kUInt8: data<uint8_t>()[index] = std::llrint(value); break;
    case DType::kInt16: data<uint16_t>()[index] = std::llrint(value); break;
    case DType::kInt32: data<uint32_t>()[index] = std::llrint(value); break;
    case DType::kInt64: data<uint64_t>()[index] = std::llrint(value); break;
    default: data<uint16_t>()[index] = HalfOf(dtype_).Encode(value);
  }
}

Values Array::values() const {
  Values all(size());
  for (size_t i = 0; i < all.size(); ++i) all[i] = (*this)[i];
  return all;
}

}  // namespace flowext::testing
