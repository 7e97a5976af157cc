// The class-tiled part of the margin-softmax head.
//
// With logits z[i][j] = embeddings[i] . normalise(centers[rows[j]]), the forward pass reduces each
// example to two numbers: its target's logit, and the log-sum-exp of all its other logits. The
// margin and the loss are functions of those two alone, so one kernel serves every margin, and
// shards of the classes combine by exchanging them.
#pragma once

#include "cpu/dtype.h"

namespace flowext {

// Without an epsilon, a center whose squared norm is at most this has no direction, and is left as
// it is. The twin of `EPSILON` in `kernels/normalize.py`.
constexpr double kZeroSquare = 1e-12;

// Arrays typed `void` hold the compute type of `storage`, unless they are said to hold `storage`.
struct HeadInputs {
  DType storage;
  int64_t batch, features, classes;
  const void* embeddings;  // (batch, features), already normalised and scaled.
  const void* centers;     // (any, features) of `storage`.
  const int64_t* rows;     // (classes): the rows of `centers` in use. Null for 0, 1, 2, ...
  const int64_t* targets;  // (batch): an index into `rows`, or -1 for none.
  float epsilon;           // Unless it is 0, a center is divided by sqrt(max(its square, epsilon)).
};

struct HeadOutputs {
  void* others;  // (batch): the log-sum-exp.
  void* target;  // (batch): the target's logit, or 0.
  void* logits;  // LogitsToKeep() elements for the backward pass, or null.
  // Both (batch), or both null. A rank counts the other logits that are not below the example's
  // threshold, so a NaN on either side counts.
  const void* thresholds = nullptr;
  int64_t* ranks = nullptr;
};

// What the backward pass does with each center's gradient.
enum class CenterAction : int { kNothing, kReturn, kSgd, kMomentum, kNesterov, kAdam };

// The order of the update's hyperparameters: the twin of `Hyper` in `head/scores/native.py`.
enum Hyper : int { kGradientScale, kL1, kL2, kRate, kDecay, kBeta1, kBeta2, kEpsilon, kHyperCount };

struct HeadBackwardArgs {
  const void* others;  // From the forward pass, like `logits`.
  const void* logits;  // Null to compute them again.
  const void* d_others;
  const void* d_target;
  void* d_embeddings;  // (batch, features).
  CenterAction action;
  void* destination;  // `storage`. kReturn: (classes, features). An update: `centers` itself.
  void* slots[2];     // An update's state, shaped like `centers`.
  const void* hyper;
};

// The number of logits that the forward pass should keep: all of them, padded, or none where that
// would take too much memory and a fourth matrix product is the better price.
int64_t LogitsToKeep(const HeadInputs& inputs);

// Both give the same bits on every run with the same inputs, threads and instruction set.
void HeadForward(const HeadInputs& inputs, const HeadOutputs& outputs, int threads);
// An update needs `rows` to be distinct.
void HeadBackward(const HeadInputs& inputs, const HeadBackwardArgs& args, int threads);

}  // namespace flowext
