// Chooses among the builds of `simd/kernels.cc`, one for each instruction set.
#pragma once

#include "cpu/batch_norm_part.h"
#include "cpu/causal_softmax.h"
#include "cpu/combined_margin_loss.h"
#include "cpu/fast_head_part.h"
#include "cpu/fused_scale_tril.h"
#include "cpu/margin_softmax_part.h"

namespace flowext {

template <typename T>
struct HeadKernels {
  void (*forward)(const HeadForwardPart<T>&);
  void (*backward)(const HeadBackwardPart<T>&);
};

struct SimdKernels {
  const char* name;
  int64_t panel_bytes;
  void (*tril_rows)(const TrilArgs&, int64_t begin, int64_t end);
  void (*causal_rows)(const CausalArgs&, const CausalScratch&, int64_t begin, int64_t end);
  void (*margin_rows)(const MarginArgs&, int64_t begin, int64_t end);
  void (*ranks_to_classes)(const int64_t* negatives_below, int64_t num_positives, int64_t* ranks,
                           int64_t count);
  HeadKernels<float> head_float;
  HeadKernels<double> head_double;
  FastKernels fast;
  NormKernels norm;
};

template <typename T>
static const HeadKernels<T>& HeadKernelsFor(const SimdKernels& simd) {
  if constexpr (sizeof(T) == sizeof(float)) {
    return simd.head_float;
  } else {
    return simd.head_double;
  }
}

// The best build that this processor runs, unless `flowext_select_isa` chose another.
const SimdKernels& ActiveKernels();

}  // namespace flowext

#define FLOWEXT_EXPORT extern "C" __attribute__((visibility("default")))

// The name of the `index`th best instruction set that this processor has, or null past the last.
FLOWEXT_EXPORT const char* flowext_supported_isa(int index);
FLOWEXT_EXPORT const char* flowext_active_isa();
// Returns false if the processor lacks it. No kernel may be running meanwhile.
FLOWEXT_EXPORT bool flowext_select_isa(const char* name);
