// The CUDA kernels. They know nothing of TensorFlow, and compute what those in `cpu/` do.
//
// Every pointer is to device memory, scalars included, and needs only its element's alignment.
// `dtype` is float32, float16 or bfloat16. A launcher queues its work on `stream` and returns: it
// never waits for the device, so it cannot report bad data. Each says what that gives instead.
// All give the same bits on every run with the same inputs at the same alignment.
#pragma once

#include <cuda_runtime.h>

#include "cpu/combined_margin_loss.h"
#include "cpu/fused_scale_tril.h"

namespace flowext::gpu {

cudaError_t FusedScaleTril(const TrilArgs& args, cudaStream_t stream);

// A label outside [-1, classes) fills its row with NaN, or its gradient's row with zeros.
cudaError_t CombinedMarginLoss(const MarginArgs& args, cudaStream_t stream);

struct CausalArgs {
  DType dtype;
  int64_t matrices, rows, columns, diagonal;
  const float* scale;
  const float* fill;
  float rate;             // In [0, 1]: a rate just below 1 may round to it.
  float boost;            // 1 / (1 - rate), from before that rounding.
  const uint64_t* words;  // The random stream's key and call.
  uint64_t start;         // The word of that stream which decides on the first element.
  const void* x;
  const void* gradient;  // Null in the forward pass.
  void* out;             // May be `x` or `gradient`.
};

cudaError_t CausalSoftmax(const CausalArgs& args, cudaStream_t stream);

struct SampleArgs {
  int64_t num_sample, batch;
  const int64_t* num_classes;
  const int64_t* labels;
  const int64_t* random_bits;  // (num_sample).
  int64_t* mapped;             // (batch).
  int64_t* sampled;            // (num_sample).
  int64_t* scratch;            // SampleScratchSize() elements.
};

int64_t SampleScratchSize(int64_t batch, int64_t num_sample);
// A label that is out of range, or that the sample has no room for, maps to `num_sample`. With
// fewer classes than `num_sample`, every label but -1 does, and `sampled` is all -1.
cudaError_t PartialFcSample(const SampleArgs& args, cudaStream_t stream);

// The head of `cpu/margin_softmax.h`, less its matrix products:
//
//   units = UnitCenters(centers, rows)          d_logits = ClassScoresGrad(logits, ...)
//   logits = embeddings . units'                d_embeddings = d_logits . units
//   others, target = ClassScores(logits)        d_units = d_logits' . embeddings
//                                               d_centers = UnitCentersGrad(centers, rows, d_units)

struct CenterArgs {
  DType dtype;
  int64_t stored, features, classes;
  const void* centers;  // (stored, features) of `dtype`.
  const int64_t* rows;  // (classes). One outside [0, stored) gives a row of NaN.
  float epsilon;        // As in `HeadInputs`.
};

// `units`, `d_units` and `d_centers` are (classes, features). The last is of `dtype`, and in
// float32 it may be `d_units`.
cudaError_t UnitCenters(const CenterArgs& args, float* units, cudaStream_t stream);
cudaError_t UnitCentersGrad(const CenterArgs& args, const float* d_units, void* d_centers,
                            cudaStream_t stream);

struct ScoreArgs {
  int64_t batch, classes;
  const float* logits;     // (batch, classes).
  const int64_t* targets;  // (batch). One outside [0, classes) is no target.
};

// Each is (batch), and means what it does in `HeadOutputs`.
struct ScoreOutputs {
  float* others;
  float* target;
  const float* thresholds = nullptr;
  int64_t* ranks = nullptr;
};

int64_t ScoreScratchSize(int64_t batch, int64_t classes);
cudaError_t ClassScores(const ScoreArgs& args, const ScoreOutputs& outputs, float* scratch,
                        cudaStream_t stream);
// `others` may come from more classes than these. `d_logits` may be `logits`.
cudaError_t ClassScoresGrad(const ScoreArgs& args, const float* others, const float* d_others,
                            const float* d_target, float* d_logits, cudaStream_t stream);

}  // namespace flowext::gpu
