// The optimizers' updates of the centers: the twins of `updates/rules.py` and `variants.py`.
#pragma once

#include "cpu/margin_softmax.h"
#include "cpu/simd/matmul.h"

namespace flowext::FLOWEXT_ISA {

// A few centers' gradients, for one panel's features: `product[j] - radial[j] * center`.
template <typename T>
struct GradientBlock {
  const T* product;  // A panel.
  const T* radial;
  const T* const* centers;
  const int64_t* places;  // Where each row starts in the destination and in the slots.
  int64_t begin, end;     // Rows.
  int64_t feature, width;
};

// Returns or applies the gradients, as `args.action` says.
template <typename Format, typename T>
void FinishBlock(const HeadBackwardArgs& args, const GradientBlock<T>& block) {
  auto* const destination = static_cast<typename Format::Stored*>(args.destination);
  // Stores `result(place, weight, gradient)` for each element.
  const auto store = [&, b = block](auto result) {
    const auto rows = [&](int64_t width) __attribute__((always_inline)) {
      for (int64_t j = b.begin; j < b.end; ++j) {
        const T *const center = b.centers[j] + b.feature, *const product = b.product + j * kPanel<T>;
        const T radial = b.radial[j];
        const int64_t at = b.places[j] + b.feature;
#pragma GCC ivdep
#pragma GCC unroll 2
        for (int64_t d = 0; d < width; ++d) {
          const T w = center[d];
          destination[at + d] = Format::Narrow(result(at + d, w, product[d] - radial * w));
        }
      }
    };
    b.width == kPanel<T> ? rows(kPanel<T>) : rows(b.width);
  };
  if (args.action == CenterAction::kReturn) return store([](int64_t, T, T g) { return g; });

  const T* const hyper = static_cast<const T*>(args.hyper);
  const T scale = hyper[kGradientScale], l1 = hyper[kL1], l2 = hyper[kL2], rate = hyper[kRate];
  const T decay = rate * hyper[kDecay], beta1 = hyper[kBeta1], beta2 = hyper[kBeta2];
  const T epsilon = hyper[kEpsilon];
  T *const first = static_cast<T*>(args.slots[0]), *const second = static_cast<T*>(args.slots[1]);
  const auto update = [&](auto step) {
    store([=](int64_t at, T w, T gradient) {
      const T g = scale * gradient + l2 * w + (w > 0 ? l1 : w < 0 ? -l1 : 0);
      return w + (step(at, g) - decay * w);
    });
  };
  if (args.action == CenterAction::kSgd) {
    update([=](int64_t, T g) { return -rate * g; });
  } else if (args.action == CenterAction::kMomentum) {
    update([=](int64_t at, T g) { return first[at] = beta1 * first[at] - rate * g; });
  } else if (args.action == CenterAction::kNesterov) {
    update([=](int64_t at, T g) {
      const T velocity = first[at] = beta1 * first[at] - rate * g;
      return beta1 * velocity - rate * g;
    });
  } else {
    update([=](int64_t at, T g) {
      const T mean = first[at] = beta1 * first[at] + (1 - beta1) * g;
      const T square = second[at] = beta2 * second[at] + (1 - beta2) * g * g;
      return -rate * mean / (Sqrt(square) + epsilon);
    });
  }
}

}  // namespace flowext::FLOWEXT_ISA
