// Makes a TensorFlow kernel of a class like those in `ops/`:
//
//   struct Op {
//     static constexpr const char* kName = "name_in_errors";
//     explicit Op(const Attributes&);
//     void Compute(const Context&) const;
//   };
//
// Only shapes and attributes can be checked here. Values are on the device, and stay there.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cuda/glue/device.h"
// After `device.h`, which configures Eigen.
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "cpu/dtype.h"

namespace flowext::gpu {

using Shape = std::vector<int64_t>;

// Failures travel as a thrown `absl::Status`, which `Kernel` catches.
inline void Check(const absl::Status& status) {
  if (!status.ok()) throw status;
}

template <typename... Pieces>
[[noreturn]] void Reject(const Pieces&... pieces) {
  throw absl::InvalidArgumentError(absl::StrCat(pieces...));
}

// Takes what a launcher returned.
inline void Launched(cudaError_t error) {
  if (error == cudaSuccess) return;
  const char* const advice = error == cudaErrorNoKernelImageForDevice
                                 ? ". Run `tf-flowext build-cuda` on this machine"
                                 : "";
  throw absl::InternalError(
      absl::StrCat("the CUDA kernel did not start: ", cudaGetErrorString(error), advice));
}

// As Python writes a tuple.
inline std::string ToString(const Shape& shape) {
  return absl::StrCat("(", absl::StrJoin(shape, ", "), shape.size() == 1 ? ",)" : ")");
}

// It holds no reference to the buffer, which would keep an output from taking that over.
struct View {
  View(const tensorflow::Tensor& tensor, const char* name)
      : name(name),
        dtype(static_cast<DType>(tensor.dtype())),
        size(tensor.NumElements()),
        address(tensor.data()) {
    for (int axis = 0; axis < tensor.dims(); ++axis) shape.push_back(tensor.dim_size(axis));
  }

  template <typename T = void>
  T* data() const { return static_cast<T*>(address); }

  const View& RequireRank(size_t rank) const {
    if (shape.size() != rank) {
      Reject(name, " must have rank ", rank, ", got shape ", ToString(shape));
    }
    return *this;
  }

  const View& RequireShape(const Shape& wanted) const {
    if (shape != wanted) {
      Reject(name, " must have shape ", ToString(wanted), ", got ", ToString(shape));
    }
    return *this;
  }

  // An optional input: null if it is empty, and else of the shape `wanted`.
  template <typename T>
  T* Optional(const Shape& wanted) const {
    return size == 0 ? nullptr : RequireShape(wanted).template data<T>();
  }

  const char* name;
  DType dtype;
  int64_t size;
  void* address;
  Shape shape;
};

class Attributes {
 public:
  explicit Attributes(tensorflow::OpKernelConstruction* construction) : from_(construction) {}

  template <typename T>
  T Get(const char* name) const {
    T value{};
    Check(from_->GetAttr(name, &value));
    return value;
  }

 private:
  tensorflow::OpKernelConstruction* from_;
};

class Context {
 public:
  explicit Context(tensorflow::OpKernelContext* context) : context_(context) {}

  tensorflow::OpKernelContext* get() const { return context_; }
  cudaStream_t stream() const { return StreamOf(context_); }
  View Input(int index, const char* name) const { return {context_->input(index), name}; }

  // Takes over the buffer of input `reusable`, if nothing else reads it.
  View Output(int index, const Shape& shape, int reusable = -1) const {
    tensorflow::Tensor* tensor = nullptr;
    Check(reusable < 0 ? context_->allocate_output(index, Checked(shape), &tensor)
                       : context_->forward_input_or_allocate_output({reusable}, index,
                                                                    Checked(shape), &tensor));
    return {*tensor, "the result"};
  }

  // It may be dropped once the launch is queued: TensorFlow reuses memory in the stream's order.
  tensorflow::Tensor Scratch(DType dtype, int64_t size) const {
    tensorflow::Tensor tensor;
    const auto type = static_cast<tensorflow::DataType>(dtype);
    Check(context_->allocate_temp(type, Checked({size}), &tensor));
    return tensor;
  }

 private:
  // TensorFlow aborts the process on a shape whose size overflows.
  static tensorflow::TensorShape Checked(const Shape& shape) {
    tensorflow::TensorShape checked;
    Check(tensorflow::TensorShape::BuildTensorShape(shape, &checked));
    return checked;
  }

  tensorflow::OpKernelContext* context_;
};

template <typename Op>
class Kernel : public tensorflow::OpKernel {
 public:
  explicit Kernel(tensorflow::OpKernelConstruction* construction) : OpKernel(construction) {
    Guarded(construction, [&] { op_.emplace(Attributes(construction)); });
  }

  void Compute(tensorflow::OpKernelContext* context) override {
    Guarded(context, [&] { op_->Compute(Context(context)); });
  }

 private:
  template <typename Where, typename Body>
  static void Guarded(Where* where, Body body) {
    try {
      body();
    } catch (const absl::Status& status) {
      const std::string message = absl::StrCat(Op::kName, ": ", status.message());
      where->SetStatus(absl::Status(status.code(), message));
    }
  }

  std::optional<Op> op_;
};

}  // namespace flowext::gpu
