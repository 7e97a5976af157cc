// What one task of the batch-norm kernels works on.
#pragma once

#include "cpu/dtype.h"

namespace flowext {

// `count` lines of `width` elements, from the flat index `start` on. A line is one or more whole
// rows, and the vectors that the kernels get repeat to its width.
struct Lines {
  DType dtype;
  int64_t start, count, width;
};

// `center`, `slope`, `shift` and `tilt` have the compute type.
struct NormKernels {
  // Adds up d and d * d, for d = x - center.
  void (*moment_sums)(const Lines&, const void* x, const double* center, double* first,
                      double* second);
  // y = (x - center) * slope + shift + addend.
  void (*normalize)(const Lines&, const void* x, const void* center, const void* slope,
                    const void* shift, const void* addend, bool relu, void* y);
  // Adds up g and g * (x - center). With a `y`, g is dy where that is positive, and is stored.
  void (*gradient_sums)(const Lines&, const void* dy, const void* y, const void* x,
                        const void* center, void* g, double* first, double* second);
  // dx = (g - shift - (x - center) * tilt) * slope.
  void (*input_gradient)(const Lines&, const void* g, const void* x, const void* center,
                         const void* slope, const void* shift, const void* tilt, void* dx);
};

}  // namespace flowext
