#include "glue/kernel.h"

#include <algorithm>
#include <atomic>

#include "cpu/memory.h"

namespace {
std::atomic<int> default_threads{1};
}

// For ops whose `threads` attribute is 0.
extern "C" __attribute__((visibility("default"))) void flowext_set_default_threads(int count) {
  default_threads = count;
}

namespace flowext {

int64_t Attributes::Int(const char* name) const {
  const Status status;
  int64_t value = 0;
  TF_OpKernelConstruction_GetAttrInt64(construction_, name, &value, status);
  status.Check();
  return value;
}

float Attributes::Float(const char* name) const {
  const Status status;
  float value = 0;
  TF_OpKernelConstruction_GetAttrFloat(construction_, name, &value, status);
  status.Check();
  return value;
}

std::string Attributes::String(const char* name) const {
  const Status status;
  int32_t list_size = 0, length = 0;
  TF_OpKernelConstruction_GetAttrSize(construction_, name, &list_size, &length, status);
  status.Check();
  std::string value(length, '\0');
  TF_OpKernelConstruction_GetAttrString(construction_, name, value.data(), value.size(), status);
  status.Check();
  return value;
}

int Attributes::Threads() const {
  const int64_t asked = Int("threads");
  return static_cast<int>(std::clamp<int64_t>(asked ? asked : default_threads.load(), 1, 1024));
}

Tensor Context::Input(int index, const char* name) const {
  const Status status;
  TF_Tensor* tensor = nullptr;
  TF_GetInput(context_, index, &tensor, status);
  status.Check();
  return {tensor, name};
}

Tensor Context::Output(int index, const Shape& shape, int reusable) const {
  // TensorFlow aborts the process on a shape whose size overflows.
  int64_t bytes = 8;
  for (int64_t size : shape) {
    if (size < 0 || __builtin_mul_overflow(bytes, size, &bytes)) {
      Reject("cannot allocate a result of shape ", ToString(shape));
    }
  }
  const Status status;
  int reused = -1;
  TF_Tensor* tensor =
      TF_ForwardInputOrAllocateOutput(context_, &reusable, reusable >= 0, index, shape.data(),
                                      static_cast<int>(shape.size()), &reused, status);
  status.Check();
  Tensor output(tensor, "the result");
  if (reused < 0) PreferHugePages(output.data(), output.size() * SizeOf(output.dtype()));
  return output;
}

}  // namespace flowext
