#include "cuda/check/harness.h"

#include <algorithm>
#include <cmath>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "cpu/simd/storage.h"

namespace flowext::check {
namespace {

constexpr int64_t kFence = 256;  // Bytes.
constexpr int kPoison = 0xff;    // NaN in every float type.
// A larger array gets only its fences poisoned, so that its untouched pages cost nothing.
constexpr int64_t kMostBytesPoisoned = 1 << 28;

std::string current;
int cases = 0, failures = 0;

void Copy(void* to, const void* from, int64_t bytes, cudaMemcpyKind kind) {
  if (bytes > 0) Require(cudaMemcpyAsync(to, from, bytes, kind, Stream()), "copying");
  Require(cudaStreamSynchronize(Stream()), "waiting for the device");
}

}  // namespace

const char* NameOf(DType dtype) {
  if (dtype == DType::kInt64) return "int64";
  return dtype == DType::kFloat32 ? "float32" : dtype == DType::kFloat16 ? "float16" : "bfloat16";
}

std::string Format(const char* format, ...) {
  char text[512];
  va_list arguments;
  va_start(arguments, format);
  std::vsnprintf(text, sizeof(text), format, arguments);
  va_end(arguments);
  return text;
}

void Require(cudaError_t error, const char* doing) {
  if (error == cudaSuccess) return;
  std::printf("FAILED %s: CUDA error while %s: %s\n", current.c_str(), doing,
              cudaGetErrorString(error));
  std::exit(1);
}

cudaStream_t Stream() {
  static const cudaStream_t stream = [] {
    cudaStream_t made;
    Require(cudaStreamCreateWithFlags(&made, cudaStreamNonBlocking), "making a stream");
    return made;
  }();
  return stream;
}

uint64_t RandomBits() {  // SplitMix64.
  static uint64_t state = 0;
  uint64_t z = state += 0x9E3779B97F4A7C15;
  z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9;
  z = (z ^ z >> 27) * 0x94D049BB133111EB;
  return z ^ z >> 31;
}

float Uniform(float low, float high) {
  return low + (high - low) * (RandomBits() >> 40) * 0x1p-24f;
}

Array Array::Random(DType dtype, int64_t size, float low, float high) {
  Array array(dtype, size);
  for (int64_t i = 0; i < size; ++i) array.Set(i, Uniform(low, high));
  return array;
}

Array Array::Of(DType dtype, const std::vector<float>& values) {
  Array array(dtype, values.size());
  for (int64_t i = 0; i < array.size; ++i) array.Set(i, values[i]);
  return array;
}

Array Array::Integers(const std::vector<int64_t>& values) {
  Array array(DType::kInt64, values.size());
  std::copy(values.begin(), values.end(), array.data<int64_t>());
  return array;
}

double Array::Get(int64_t index) const {
  if (dtype == DType::kInt64) return static_cast<double>(data<int64_t>()[index]);
  if (dtype == DType::kFloat32) return data<float>()[index];
  const uint16_t bits = data<uint16_t>()[index];
  return dtype == DType::kFloat16 ? FLOWEXT_ISA::Float16::Widen(bits)
                                  : FLOWEXT_ISA::BFloat16::Widen(bits);
}

void Array::Set(int64_t index, float value) {
  if (dtype == DType::kFloat32) {
    data<float>()[index] = value;
  } else {
    data<uint16_t>()[index] = dtype == DType::kFloat16 ? FLOWEXT_ISA::Float16::Narrow(value)
                                                       : FLOWEXT_ISA::BFloat16::Narrow(value);
  }
}

Device::Device(DType dtype, int64_t size, int shift) : dtype(dtype), size(size) {
  const int64_t before = kFence + shift * SizeOf(dtype), bytes = size * SizeOf(dtype);
  void* memory;
  Require(cudaMalloc(&memory, before + bytes + kFence), "allocating");
  allocation_ = static_cast<char*>(memory);
  data_ = allocation_ + before;
  const int64_t leading = before + (bytes <= kMostBytesPoisoned ? bytes : 0);
  Require(cudaMemsetAsync(allocation_, kPoison, leading, Stream()), "filling");
  Require(cudaMemsetAsync(data_ + bytes, kPoison, kFence, Stream()), "filling");
}

Device::Device(const Array& values, int shift) : Device(values.dtype, values.size, shift) {
  Write(values, 0);
}

Device::~Device() {
  unsigned char fences[2 * kFence];
  Copy(fences, data_ - kFence, kFence, cudaMemcpyDeviceToHost);
  Copy(fences + kFence, data_ + size * SizeOf(dtype), kFence, cudaMemcpyDeviceToHost);
  if (std::count(fences, fences + 2 * kFence, kPoison) != 2 * kFence) {
    Fail("a kernel wrote outside an array");
  }
  Require(cudaFree(allocation_), "freeing");
}

void Device::Write(const Array& values, int64_t first) {
  Copy(data_ + first * SizeOf(dtype), values.data(), values.size * SizeOf(dtype),
       cudaMemcpyHostToDevice);
}

Array Device::Read(int64_t first, int64_t count) const {
  Array array(dtype, count);
  Copy(array.data(), data_ + first * SizeOf(dtype), count * SizeOf(dtype), cudaMemcpyDeviceToHost);
  return array;
}

void Begin(const std::string& name) {
  current = name;
  ++cases;
}

void Expect(const char* what, const Array& actual, const Array& expected, double slack,
            int64_t run) {
  const DType dtype = expected.dtype;
  const double last_place = slack == 0                  ? 0
                            : dtype == DType::kFloat16  ? 0x1p-10
                            : dtype == DType::kBFloat16 ? 0x1p-7
                                                        : 0x1p-23;
  const double tiny = slack == 0 ? 0 : dtype == DType::kFloat16 ? 0x1p-24 : 1e-35;
  double largest = 0;
  for (int64_t i = 0; i < expected.size; ++i) {
    if (i % run == 0) {
      largest = 0;
      for (int64_t k = i; k < expected.size && k - i < run; ++k) {
        if (std::isfinite(expected.Get(k))) largest = std::max(largest, std::abs(expected.Get(k)));
      }
    }
    const double a = actual.Get(i), e = expected.Get(i);
    const double allowed = last_place * std::abs(e) + slack * largest + tiny;
    const bool agrees = dtype == DType::kInt64
                            ? actual.data<int64_t>()[i] == expected.data<int64_t>()[i]
                        : std::isfinite(e) ? std::abs(a - e) <= allowed
                                           : a == e || (std::isnan(a) && std::isnan(e));
    if (!agrees) return Fail(Format("%s[%ld] is %.9g, and the CPU's is %.9g", what, i, a, e));
  }
}

void Fail(const std::string& message) {
  constexpr int kMostShown = 20;
  if (++failures <= kMostShown) std::printf("FAILED %s: %s\n", current.c_str(), message.c_str());
}

int Cases() { return cases; }
int Failures() { return failures; }

}  // namespace flowext::check
