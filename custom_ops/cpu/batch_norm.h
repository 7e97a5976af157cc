// relu(batch_norm(x) + addend) for a matrix with a column for each channel, and its gradients.
//
// Matrices hold `dtype`, and vectors have an element of `ComputeType(dtype)` for each channel.
// Sums are taken in double precision, in an order that depends only on the shape.
#pragma once

#include "cpu/dtype.h"

namespace flowext {

struct Batch2D {
  DType dtype;
  int64_t rows, channels;
  const void* x;
};

// `x` with its own moments. The variance is the biased one.
struct NormInputs : Batch2D {
  const void *mean, *variance, *gamma;
  double epsilon;
};

struct NormGradients {
  void* x;       // With an `addend` it may be the input, and without one the incoming gradient.
  void* addend;  // Null if not wanted, and always without ReLU. It may be the incoming gradient.
  void *gamma, *beta;
};

// Without rows, both are NaN.
void BatchMoments(const Batch2D& batch, void* mean, void* variance, int threads);

// `addend` may be null, and `y` may be `x` or `addend`.
void BatchNorm(const NormInputs& inputs, const void* beta, const void* addend, bool relu, void* y,
               int threads);

// `y` is the result of `BatchNorm` if that applied ReLU, and else null. The gradient of `x`
// includes what passes through its moments.
void BatchNormGrad(const NormInputs& inputs, const void* y, const void* gradient,
                   const NormGradients& d, int threads);

}  // namespace flowext
