// Products of vectors rounded to small integers, in 32-bit sums that no input can overflow.
#pragma once

#include "cpu/fast_head_part.h"
#include "cpu/simd/matmul.h"

namespace flowext::FLOWEXT_ISA {

using Words = Vector<int32_t>;

// An instruction takes a word of `Element`s from a center and one from each example, and adds their
// dot products to `sums`. The center's elements are stored with `kOffset` added. They are written
// in assembly, so that the rest of a build runs on processors that lack them.
#if defined(__x86_64__) && FLOWEXT_VECTOR_BYTES > 16

// Not `vpmaddubsw`, whose 16-bit sums saturate.
struct PlainInstruction {
  using Element = int16_t;
  static constexpr int kOffset = 0;
  static void Add(Words& sums, Words center, Words examples) {
    Words products;
    asm("vpmaddwd %2, %3, %1\n\tvpaddd %1, %0, %0"
        : "+v"(sums), "=&v"(products)
        : "v"(center), "v"(examples));
  }
};

#if FLOWEXT_VECTOR_BYTES == 64 || __has_include(<avxvnniintrin.h>)
struct DotInstruction {
  using Element = int8_t;
  static constexpr int kOffset = 128;
  static void Add(Words& sums, Words center, Words examples) {
#if FLOWEXT_VECTOR_BYTES == 64
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(center), "v"(examples));
#else
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(center), "x"(examples));
#endif
  }
};
#else
using DotInstruction = PlainInstruction;  // The toolchain is older than AVX-VNNI.
#endif

#elif defined(__aarch64__) && FLOWEXT_VECTOR_REGISTERS >= 32
using PlainInstruction = void;

struct DotInstruction {
  using Element = int8_t;
  static constexpr int kOffset = 0;
  static void Add(Words& sums, Words center, Words examples) {
    asm(".arch armv8.2-a+dotprod\n\tsdot %0.4s, %1.16b, %2.16b"
        : "+w"(sums)
        : "w"(center), "w"(examples));
  }
};
#else
using PlainInstruction = void;
using DotInstruction = void;
#endif

// Adding this rounds a float to an integer, and leaves that integer in the mantissa's low bits.
constexpr float kRounder = 0x1.8p23f;

// `features * levels^2` is below 2^31, and so is every dot product.
template <typename Instruction>
int32_t Levels(int64_t features) {
  constexpr double kLargest = sizeof(typename Instruction::Element) == 1 ? 127 : 32767;
  return static_cast<int32_t>(Min(kLargest, Sqrt(double{INT32_MAX} / features)));
}

// Rounds a vector to multiples of a step, which it returns. That is not finite if an element is not.
template <typename Element>
float Quantize(const float* __restrict values, int64_t size, float levels, int offset, void* words) {
  typedef Element __attribute__((may_alias)) Stored;
  Stored* __restrict const integers = static_cast<Stored*>(words);
  int32_t largest = 0;  // The bits of magnitudes are in the order of their values.
  for (int64_t d = 0; d < size; ++d) largest = Max(largest, BitCast<int32_t>(values[d]) & INT32_MAX);
  const float step = BitCast<float>(largest) / levels, inverse = step > 1e-30f ? 1 / step : 0;
  const float shift = kRounder + offset;
  for (int64_t d = 0; d < size; ++d) {
    integers[d] = static_cast<Element>(BitCast<int32_t>(values[d] * inverse + shift));
  }
  return step;
}

// `scratch` holds a vector's words, as zeros.
template <typename Instruction>
void QuantizeBatch(const HeadInputs& in, const IntegerBatch& batch, int32_t* scratch) {
  typedef typename Instruction::Element __attribute__((may_alias)) Element;
  constexpr int64_t kWidth = kPanel<float>;
  const float levels = Levels<Instruction>(in.features);
  for (int64_t i = 0; i < in.batch; ++i) {
    const float* const x = static_cast<const float*>(in.embeddings) + i * in.features;
    batch.steps[i] = Quantize<typename Instruction::Element>(x, in.features, levels, 0, scratch);
    int32_t sum = 0;
    for (int64_t d = 0; d < in.features; ++d) sum += reinterpret_cast<const Element*>(scratch)[d];
    batch.offsets[i] = -Instruction::kOffset * sum;
    int32_t* const column = batch.panels + i / kWidth * batch.words * kWidth + i % kWidth;
    for (int64_t k = 0; k < batch.words; ++k) column[k * kWidth] = scratch[k];
  }
}

// The logits of kPanelRows centers for the panel of examples from `first` on, as a panel.
// `scales` turn each center's integers into those of its unit vector.
template <typename Instruction>
__attribute__((noinline)) void IntegerKernel(const IntegerBatch& batch, int64_t first,
                                             const int32_t* centers, const float* scales,
                                             float* logits, PrefetchCursor* cursor) {
  constexpr int kHalf = kLanes<int32_t>;
  const int64_t words = batch.words;
  const int32_t* examples = batch.panels + first * words;
  Words sums[kPanelRows][kPanelVectors];
#pragma GCC unroll 8
  for (int j = 0; j < kPanelRows; ++j) {
    sums[j][0] = Load(batch.offsets + first);
    sums[j][1] = Load(batch.offsets + first + kHalf);
  }
  PrefetchCursor ahead = *cursor;
  for (int64_t k = 0; k < words; ++k, examples += 2 * kHalf) {
    ahead.Advance();
    const Words left = Load(examples), right = Load(examples + kHalf);
#pragma GCC unroll 8
    for (int j = 0; j < kPanelRows; ++j) {
      const Words center = Splat(centers[j * words + k]);
      Instruction::Add(sums[j][0], center, left);
      Instruction::Add(sums[j][1], center, right);
    }
  }
  *cursor = ahead;
#pragma GCC unroll 8
  for (int j = 0; j < kPanelRows; ++j) {
#pragma GCC unroll 2
    for (int v = 0; v < kPanelVectors; ++v, logits += kHalf) {
      const Vector<float> scale = Load(batch.steps + first + v * kHalf) * scales[j];
      Store(logits, __builtin_convertvector(sums[j][v], Vector<float>) * scale);
    }
  }
}

}  // namespace flowext::FLOWEXT_ISA
