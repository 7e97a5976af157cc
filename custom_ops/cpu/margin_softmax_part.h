// What the head's driver hands to the SIMD code: a run of class tiles, and memory to work in.
#pragma once

#include "cpu/margin_softmax.h"

namespace flowext {

// Classes in a tile: a multiple of every micro-kernel's height, and few enough for a tile of
// 512 features to stay in the second-level cache.
constexpr int64_t kTileClasses = 96;

// Stands for "no logit". Being finite, it keeps differences of two of them from being NaN.
constexpr double kNoLogit = -1e30;

// A "panel" is a strip of a matrix, one micro-kernel wide, stored contiguously.
template <typename T>
struct HeadPart {
  const HeadInputs* inputs;
  const int64_t* order;  // Where each class stands in the caller's rows. Null if it has not moved.
  int64_t begin, end;    // Classes.
  int64_t padded_batch, padded_features;
  int64_t tile_stride, logit_stride;  // Of the scratch tiles below.
  const T* batch_panels;              // The embeddings' transpose, in panels.
  T* centers;                         // Scratch for half types: (kTileClasses, tile_stride).
  T* logits;                          // Scratch: (kTileClasses, logit_stride).
};

template <typename T>
struct HeadForwardPart : HeadPart<T> {
  const HeadOutputs* outputs;
  T* maximum;  // (padded_batch): this part's largest logit,
  T* sum;      // and its sum of exp(logit - maximum).
  const T* thresholds;  // (padded_batch), or null for no ranks.
  int64_t* ranks;       // (padded_batch): this part's share of them, which starts at zero.
};

template <typename T>
struct HeadBackwardPart : HeadPart<T> {
  const HeadBackwardArgs* args;
  const T* feature_panels;  // The embeddings, in panels.
  const T* others;          // (padded_batch), like `d_others`.
  const T* d_others;
  T* logits_again;  // Scratch like `logits`, for when the forward pass kept none.
  T* d_embeddings;  // This part's share, in panels.
};

}  // namespace flowext
