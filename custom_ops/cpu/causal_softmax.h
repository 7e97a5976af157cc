// Softmax over the last axis of a scaled lower triangle, then dropout.
//
// The backward pass computes the probabilities and the dropout mask again, a row at a time. So the
// forward pass keeps nothing but its input.
#pragma once

#include "cpu/dtype.h"
#include "cpu/random_stream.h"

namespace flowext {

struct CausalArgs {
  DType dtype;
  int64_t matrices, rows, columns, diagonal;
  const void* scale;  // One element of the compute type, like `fill`.
  const void* fill;
  double rate;  // In [0, 1).
  RandomStream stream;
  uint64_t start;  // The word of `stream` that decides on the first element.
  const void* x;
  const void* gradient;  // Null in the forward pass.
  void* out;             // May be `x` or `gradient`.
};

// Each row of a thread's scratch memory has room for this many elements more than `columns`, so
// that loops may end on a whole group of vectors.
constexpr int64_t kCausalSlack = 256;

// Three rows that one thread has to itself. The first two hold the compute type.
struct CausalScratch {
  void* weights;
  void* products;
  uint32_t* words;
};

void CausalSoftmax(const CausalArgs& args, int threads);

}  // namespace flowext
