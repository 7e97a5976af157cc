// Hides the glue's header of this name, so that the emulated kernels are registered for the CPU.
#pragma once

#include <cuda_runtime.h>

#include "tensorflow/core/framework/op_kernel.h"

namespace flowext::gpu {

constexpr const char* kDevice = "CPU";

inline cudaStream_t StreamOf(tensorflow::OpKernelContext*) { return nullptr; }

}  // namespace flowext::gpu
