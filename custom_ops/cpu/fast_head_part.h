// What the fast head's driver hands to the SIMD code.
#pragma once

#include "cpu/margin_softmax_part.h"

namespace flowext {

// tau. It bounds the root mean square of the sampling's relative error by 1.6%.
constexpr float kLeastSureShare = 0x1p-12f;
// The logarithm of 1/256. A class with a larger share of the softmax is scored again in float32.
constexpr float kLogRescoredShare = -5.545f;
// The most that one integer step of a feature, of a center or of an embedding, may move a logit.
// The rounding's deviation is then 0.09. Coarser vectors are multiplied in float32.
constexpr float kCoarsestStep = 0.31f;
// A kept logit counts this many steps to the length of its embedding.
constexpr float kLogitSteps = 32000;

// A "column" is one tile's logits for one vector of examples. The kept logits lie column by column,
// each as (kTileRows, lanes), in the order of (tile, vector).
struct FastBatch {
  int16_t* kept;
  const float* logit_steps;  // (padded_batch): what 1 stands for in `kept`.
};

// The embeddings as integers.
struct IntegerBatch {
  int64_t words;     // The 32-bit words that hold one vector's features.
  int32_t* panels;   // Their transpose, in panels of (words, panel).
  float* steps;      // (padded_batch): what 1 stands for there.
  int32_t* offsets;  // (padded_batch): what makes up for centers that are stored unsigned.
};

struct FastForwardPart : HeadPart<float>, HeadTallies<float>, FastBatch {
  IntegerBatch integers;
  float longest;             // The largest length of an embedding.
  int32_t* integer_centers;  // Scratch: (kTileRows, words).
  float* summaries;          // A `Summary` for each column, in the order of (vector, tile).
};

// A gradient by one example's logit for one center.
struct GradientEntry {
  int32_t example;
  float weight;
};

// One that is never dropped, in a list for its center.
struct SureEntry : GradientEntry {
  bool is_target;
  const SureEntry* next;
};

// Sums over an example's gradient by the other classes' logits.
enum Mass : int { kWholeMass, kKeptMass, kKeptMagnitude, kMassCount };

struct FastBackwardPart : HeadPart<float>, HeadUpstream<float>, FastBatch {
  int64_t index;            // Among the parts.
  GradientEntry* entries;   // Scratch: (kTileRows, logit_stride).
  SureEntry* sure_entries;  // Scratch: (batch, 1 + nearest).
  uint32_t* random_words;   // Scratch: (padded_batch + kSpareWords).
  // This part's shares, without the targets'. Those go straight to `args->d_embeddings`.
  float* d_embeddings;  // (batch, padded_features).
  double* masses;       // (kMassCount, padded_batch), from zero.

  static constexpr int64_t kSpareWords = 128;
};

struct FastKernels {
  int integer_bytes;  // 0 if the instruction set has no fast kernel.
  // The largest integer in a vector of so many features.
  int32_t (*levels)(int64_t features);
  void (*quantize_batch)(const HeadInputs&, const IntegerBatch&, int32_t* scratch);
  void (*score)(const FastForwardPart&);
  // For the vector of examples from `first` on, over all the tiles.
  void (*rescore)(const FastForwardPart&, int64_t first);
  void (*backward)(const FastBackwardPart&);
};

}  // namespace flowext
