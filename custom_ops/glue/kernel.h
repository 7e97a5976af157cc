// Registers a CPU kernel written as a class:
//
//   struct Kernel {
//     static constexpr const char* kName = "name_in_errors";
//     explicit Kernel(const Attributes&);
//     void Compute(const Context&) const;
//   };
#pragma once

#include <exception>
#include <new>
#include <string>

#include "glue/tensor.h"

namespace flowext {

class Attributes {
 public:
  explicit Attributes(TF_OpKernelConstruction* construction) : construction_(construction) {}
  int64_t Int(const char* name) const;
  float Float(const char* name) const;
  std::string String(const char* name) const;
  int Threads() const;

 private:
  TF_OpKernelConstruction* construction_;
};

class Context {
 public:
  explicit Context(TF_OpKernelContext* context) : context_(context) {}
  TF_OpKernelContext* get() const { return context_; }

  Tensor Input(int index, const char* name) const;
  // Takes over the buffer of input `reusable`, if that is released and nothing else reads it.
  Tensor Output(int index, const Shape& shape, int reusable = -1) const;

 private:
  TF_OpKernelContext* context_;
};

// Runs `body`, and reports whatever it throws through `fail`: no exception may reach TensorFlow.
template <typename Where, typename Body>
void Guarded(const char* name, Where* where, void (*fail)(Where*, TF_Status*), Body body) {
  Error error{TF_OK, ""};
  try {
    return body();
  } catch (const Error& thrown) {
    error = thrown;
  } catch (const std::bad_alloc&) {
    error = {TF_RESOURCE_EXHAUSTED, "out of memory"};
  } catch (const std::exception& thrown) {
    error = {TF_INTERNAL, thrown.what()};
  }
  const Status status;
  TF_SetStatus(status, error.code, Join(name, ": ", error.message).c_str());
  fail(where, status);
}

template <typename Kernel>
bool RegisterKernel(const char* op) {
  const auto create = [](TF_OpKernelConstruction* construction) -> void* {
    Kernel* kernel = nullptr;
    Guarded(Kernel::kName, construction, TF_OpKernelConstruction_Failure,
            [&] { kernel = new Kernel(Attributes(construction)); });
    return kernel;
  };
  const auto compute = [](void* kernel, TF_OpKernelContext* context) {
    Guarded(Kernel::kName, context, TF_OpKernelContext_Failure,
            [&] { static_cast<const Kernel*>(kernel)->Compute(Context(context)); });
  };
  const auto destroy = [](void* kernel) { delete static_cast<Kernel*>(kernel); };
  const Status status;
  TF_RegisterKernelBuilder(op, TF_NewKernelBuilder(op, "CPU", create, compute, destroy), status);
  return TF_GetCode(status) == TF_OK;
}

}  // namespace flowext
