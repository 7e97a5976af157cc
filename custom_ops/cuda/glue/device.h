// The device that the kernels are registered for, and its stream.
#pragma once

#include <cuda_runtime.h>

#define EIGEN_USE_GPU
#include "tensorflow/core/framework/op_kernel.h"

namespace flowext::gpu {

constexpr const char* kDevice = "GPU";

// TensorFlow has made the device's context current by the time a kernel computes.
inline cudaStream_t StreamOf(tensorflow::OpKernelContext* context) {
  return context->eigen_gpu_device().stream();
}

}  // namespace flowext::gpu
