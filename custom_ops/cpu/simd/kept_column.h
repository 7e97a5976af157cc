// A column of the fast head's kept logits, which are 16-bit multiples of a step for each example.
#pragma once

#include "cpu/simd/integer_product.h"
#include "cpu/simd/logit_column.h"

namespace flowext::FLOWEXT_ISA {

class KeptColumn {
 public:
  static constexpr int kWidth = kLanes<float>;

  // The tile that starts at `row`, for the vector of examples from `first` on.
  KeptColumn(const HeadPart<float>& part, const FastBatch& batch, int64_t row, int64_t first)
      : kept_(batch.kept + (row / part.inputs->tile_rows * part.padded_batch + first) * kTileRows),
        step_(Load(batch.logit_steps + first)) {}

  Vector<float> operator[](int64_t row) const {
    Shorts shorts;
    __builtin_memcpy(&shorts, kept_ + row * kWidth, sizeof(shorts));
    return Logits(__builtin_convertvector(Widened(shorts), Vector<float>));
  }

  // Columns are visited in the order in which they lie. The address may be past the last one.
  void PrefetchNextColumn(int64_t row) const {
    const uintptr_t bytes = (kTileRows + row) * kWidth * sizeof(int16_t);
    __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(kept_) + bytes));
  }

  // Keeps `column`, and rounds it to what was kept, so that both passes see the same logits.
  // Returns NaN for each example that had a logit that is not finite, and 0 for the others.
  Vector<float> Keep(const Column<float>& column) const {
    const Vector<float> inverse = step_ > 1e-30f ? 1 / step_ : Vector<float>{};
    Vector<float> poison{};
    for (int64_t j = 0; j < column.size; ++j) {
      PrefetchNextColumn(j);
      const Vector<float> z = column[j];
      poison = z - z == 0 ? poison : z - z;
      const Vector<float> steps = Min(Max(Splat(-kLargest), z * inverse), Splat(kLargest));
      const Vector<float> rounded = (z == kBlank<float> ? Splat(kNone) : steps) + kRounder;
      const Shorts shorts = __builtin_convertvector(BitCast<Words>(rounded), Shorts);
      __builtin_memcpy(kept_ + j * kWidth, &shorts, sizeof(shorts));
      Store(&column.At(j, 0), Logits(rounded - kRounder));
    }
    return poison;
  }

 private:
  using Shorts = VectorOf<int16_t, kVectorBytes / 2>::Type;
  static constexpr float kLargest = INT16_MAX, kNone = INT16_MIN;

  // GCC would widen each half by itself.
  static Words Widened(Shorts shorts) {
#if defined(__AVX512F__) && FLOWEXT_VECTOR_BYTES == 64
    return Words(_mm512_maskz_cvtepi16_epi32(0xffff, __m256i(shorts)));
#elif defined(__AVX2__) && FLOWEXT_VECTOR_BYTES == 32
    return Words(_mm256_cvtepi16_epi32(__m128i(shorts)));
#else
    return __builtin_convertvector(shorts, Words);
#endif
  }

  Vector<float> Logits(Vector<float> steps) const {
    return steps == kNone ? Splat(kBlank<float>) : steps * step_;
  }

  int16_t* const kept_;
  const Vector<float> step_;
};

}  // namespace flowext::FLOWEXT_ISA
