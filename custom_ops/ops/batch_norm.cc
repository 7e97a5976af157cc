#include "cpu/batch_norm.h"

#include <cmath>

#include "glue/kernel.h"

namespace flowext {
namespace {

constexpr int kListInput = 6;

Batch2D AsBatch(const Tensor& x) {
  const Shape& shape = x.shape();
  if (shape.size() < 2) Reject("x must have rank 2 or more, got shape ", ToString(shape));
  return {x.dtype(), shape.back() ? x.size() / shape.back() : 0, shape.back(), x.data()};
}

const void* PerChannel(const Tensor& vector, const Batch2D& batch) {
  return vector.RequireShape({batch.channels}).RequireType(ComputeType(batch.dtype)).data();
}

// The inputs that the forward and the backward op start with. Like every pointer to an input,
// these stay valid while the op runs, and leave TensorFlow free to reuse the buffer.
NormInputs ReadInputs(const Context& context) {
  const Batch2D batch = AsBatch(context.Input(0, "x"));
  const double epsilon = *context.Input(4, "epsilon").RequireShape({}).data<double>();
  if (!(epsilon >= 0 && std::isfinite(epsilon))) {
    Reject("epsilon must be in [0, inf), got ", epsilon);
  }
  return {batch, PerChannel(context.Input(1, "mean"), batch),
          PerChannel(context.Input(2, "variance"), batch),
          PerChannel(context.Input(3, "gamma"), batch), epsilon};
}

bool HasListed(const Attributes& attributes, const char* name) {
  const int64_t count = attributes.Int("N");
  if (count > 1) Reject(name, " must hold at most one tensor, got ", count);
  return count == 1;
}

struct MomentsKernel {
  static constexpr const char* kName = "batch_norm";
  const int threads;

  explicit MomentsKernel(const Attributes& attributes) : threads(attributes.Threads()) {}

  void Compute(const Context& context) const {
    const Batch2D batch = AsBatch(context.Input(0, "x"));
    const Tensor mean = context.Output(0, {batch.channels});
    const Tensor variance = context.Output(1, {batch.channels});
    mean.RequireType(ComputeType(batch.dtype));
    BatchMoments(batch, mean.data(), variance.data(), threads);
  }
};

struct NormKernel {
  static constexpr const char* kName = "batch_norm";
  const bool adds, relu;
  const int threads;

  explicit NormKernel(const Attributes& attributes)
      : adds(HasListed(attributes, "addends")),
        relu(attributes.Int("relu")),
        threads(attributes.Threads()) {}

  void Compute(const Context& context) const {
    const NormInputs inputs = ReadInputs(context);
    const Shape shape = context.Input(0, "x").shape();
    const void* beta = PerChannel(context.Input(5, "beta"), inputs);
    const void* addend =
        adds ? context.Input(kListInput, "addend").RequireShape(shape).data() : nullptr;
    const Tensor y = context.Output(0, shape, /*reusable=*/adds ? kListInput : 0);
    BatchNorm(inputs, beta, addend, relu, y.data(), threads);
  }
};

struct NormGradKernel {
  static constexpr const char* kName = "batch_norm";
  const bool relu, for_addend;
  const int threads;

  explicit NormGradKernel(const Attributes& attributes)
      : relu(HasListed(attributes, "results")),
        for_addend(attributes.Int("for_addend")),
        threads(attributes.Threads()) {
    if (for_addend && !relu) Reject("for_addend needs results: without ReLU, use the gradient");
  }

  void Compute(const Context& context) const {
    constexpr int kGradient = 5;
    const NormInputs inputs = ReadInputs(context);
    const Shape shape = context.Input(0, "x").shape();
    const void* gradient = context.Input(kGradient, "gradient").RequireShape(shape).data();
    const void* y = relu ? context.Input(kListInput, "y").RequireShape(shape).data() : nullptr;
    const Tensor d_x = context.Output(0, shape, /*reusable=*/for_addend ? 0 : kGradient);
    const Tensor d_gamma = context.Output(1, {inputs.channels});
    const Tensor d_beta = context.Output(2, {inputs.channels});
    const Tensor d_addend =
        for_addend ? context.Output(3, shape, /*reusable=*/kGradient) : context.Output(3, {0});
    BatchNormGrad(
        inputs, y, gradient,
        {d_x.data(), for_addend ? d_addend.data() : nullptr, d_gamma.data(), d_beta.data()},
        threads);
  }
};

const bool registered = RegisterKernel<MomentsKernel>("FlowextBatchMoments") &&
                        RegisterKernel<NormKernel>("FlowextBatchNorm") &&
                        RegisterKernel<NormGradKernel>("FlowextBatchNormGrad");

}  // namespace
}  // namespace flowext
