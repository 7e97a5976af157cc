// Arrays on both sides, and the comparison of what the device and the CPU made of them.
#pragma once

#include <string>
#include <vector>

#include "cuda/launchers.h"

namespace flowext::check {

constexpr DType kFloats[] = {DType::kFloat32, DType::kFloat16, DType::kBFloat16};
constexpr int kCpuThreads = 1;

const char* NameOf(DType dtype);
std::string Format(const char* format, ...) __attribute__((format(printf, 1, 2)));
// Ends the program unless `error` is success.
void Require(cudaError_t error, const char* doing);
// The one stream of all the work. Like TensorFlow's, it is not the default stream.
cudaStream_t Stream();
// From one seeded generator.
uint64_t RandomBits();
float Uniform(float low, float high);

// A host array of floats or of int64.
class Array {
 public:
  Array(DType dtype, int64_t size) : dtype(dtype), size(size), bytes_(size * SizeOf(dtype) + 1) {}
  static Array Random(DType dtype, int64_t size, float low, float high);
  static Array Of(DType dtype, const std::vector<float>& values);
  static Array Integers(const std::vector<int64_t>& values);

  double Get(int64_t index) const;
  void Set(int64_t index, float value);
  template <typename T = void>
  T* data() { return static_cast<T*>(static_cast<void*>(bytes_.data())); }
  template <typename T = void>
  const T* data() const { return static_cast<const T*>(static_cast<const void*>(bytes_.data())); }

  DType dtype;
  int64_t size;

 private:
  std::vector<char> bytes_;
};

// A device array between two fences of NaN: a stray read spoils a result, and a stray write shows.
class Device {
 public:
  // It starts `shift` elements past an aligned address.
  Device(DType dtype, int64_t size, int shift = 0);
  explicit Device(const Array& values, int shift = 0);
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  ~Device();

  void Write(const Array& values, int64_t first);
  Array Read(int64_t first, int64_t count) const;
  Array Read() const { return Read(0, size); }
  template <typename T = void>
  T* data() const { return static_cast<T*>(static_cast<void*>(data_)); }

  const DType dtype;
  const int64_t size;

 private:
  char* allocation_;
  char* data_;
};

// Starts a case. Whatever fails until the next one is reported under this name.
void Begin(const std::string& name);
// The error may be a last place of the dtype, plus `slack` times the largest expected value among
// the `run` elements that an element lies in. NaN must meet NaN. A slack of 0 asks for equality.
void Expect(const char* what, const Array& actual, const Array& expected, double slack,
            int64_t run = INT64_MAX);
void Fail(const std::string& message);
int Cases();
int Failures();

struct Options {
  bool small;       // Sizes for a slow device or an emulation.
  bool has_memory;  // Whether arrays of more than 2^31 elements fit.
};

void CheckTril(const Options& options);
void CheckMargin(const Options& options);
void CheckCausal(const Options& options);
void CheckSample(const Options& options);
void CheckHead(const Options& options);
void CheckScores(const Options& options);
void CheckUpdate(const Options& options);
void PrintTimings(const Options& options);

}  // namespace flowext::check
