// Built once for each instruction set, with FLOWEXT_ISA naming its namespace.
//
// Nothing in this folder may use an inline function or template from outside that namespace, the
// standard library's included: the linker keeps one copy of each, and it could be the AVX-512 one.
#include "cpu/dispatch.h"
#include "cpu/simd/batch_norm.h"
#include "cpu/simd/causal_softmax.h"
#include "cpu/simd/combined_margin_loss.h"
#include "cpu/simd/fast_backward.h"
#include "cpu/simd/fused_scale_tril.h"
#include "cpu/simd/margin_softmax.h"
#include "cpu/simd/partial_fc_sample.h"

#define FLOWEXT_QUOTE(name) #name
#define FLOWEXT_NAME(name) FLOWEXT_QUOTE(name)

namespace flowext::FLOWEXT_ISA {

template <typename Instruction>
constexpr FastKernels kFast = {sizeof(typename Instruction::Element), Levels<Instruction>,
                               QuantizeBatch<Instruction>, ScorePart<Instruction>, Rescore,
                               FastBackward};
template <>
constexpr FastKernels kFast<void> = {};

template <typename Instruction>
constexpr SimdKernels KernelsWith(const char* name) {
  return {
      name,
      kPanelVectors * kVectorBytes,
      TrilRows,
      CausalRows,
      MarginRows,
      RanksToClasses,
      {ForwardPart<float>, BackwardPart<float>},
      {ForwardPart<double>, BackwardPart<double>},
      kFast<Instruction>,
      {MomentSums, Normalize, GradientSums, InputGradient},
  };
}

extern const SimdKernels kKernels = KernelsWith<PlainInstruction>(FLOWEXT_NAME(FLOWEXT_ISA));
// For processors that also have an 8-bit dot product: VNNI, or NEON's.
extern const SimdKernels kDotKernels = KernelsWith<DotInstruction>(FLOWEXT_NAME(FLOWEXT_ISA) "_dot");

}  // namespace flowext::FLOWEXT_ISA
