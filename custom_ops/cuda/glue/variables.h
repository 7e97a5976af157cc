// In-place access to resource variables.
#pragma once

#include <algorithm>
#include <deque>

#include "cuda/glue/kernel.h"
// After `kernel.h`, which configures Eigen.
#include "tensorflow/core/framework/resource_mgr.h"
#include "tensorflow/core/framework/resource_var.h"

namespace flowext::gpu {

// Locks the op's first `count` inputs. It may be dropped once the launch is queued: whatever takes
// a lock next queues its own work behind that.
class LockedVariables {
 public:
  LockedVariables(const Context& context, int count) : context_(context), variables_(count) {
    std::vector<tensorflow::mutex*> mutexes;
    for (int i = 0; i < count; ++i) {
      const View handle = context.Input(i, "each variable").RequireShape({});
      Check(tensorflow::LookupResource(context.get(), *handle.data<tensorflow::ResourceHandle>(),
                                       &variables_[i]));
      if (std::count(mutexes.begin(), mutexes.end(), variables_[i]->mu())) {
        Reject("variable ", i, " repeats an earlier one");
      }
      mutexes.push_back(variables_[i]->mu());
    }
    // In the order that TensorFlow's own optimizers take them.
    std::sort(mutexes.begin(), mutexes.end());
    for (tensorflow::mutex* mutex : mutexes) locks_.emplace_back(*mutex);
  }

  // A variable's buffer, which it gets a copy of first if a reader still holds it.
  View Get(int index, const char* name) const {
    tensorflow::Tensor& value = *variables_[index]->tensor();
    if (!value.IsInitialized()) Reject(name, " must be initialised");
    if (value.NumElements() > 0 && !value.RefCountIsOne()) {
      tensorflow::Tensor copy;
      Check(context_.get()->allocate_temp(value.dtype(), value.shape(), &copy));
      Launched(cudaMemcpyAsync(copy.data(), value.data(), value.TotalBytes(),
                               cudaMemcpyDeviceToDevice, context_.stream()));
      value = copy;
    }
    return {value, name};
  }

 private:
  const Context context_;
  std::vector<tensorflow::core::RefCountPtr<tensorflow::Var>> variables_;
  std::deque<tensorflow::mutex_lock> locks_;
};

}  // namespace flowext::gpu
