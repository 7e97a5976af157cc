// The optimizers' updates of the centers: the twins of `updates/rules.py` and `variants.py`.
#pragma once

#include "cpu/simd/center_tile.h"
#include "cpu/simd/philox.h"

namespace flowext::FLOWEXT_ISA {

// A few centers' gradients, for some of their features: `product[j] - radial[j] * center`.
template <typename T>
struct GradientBlock {
  const T* product;  // A panel, or one row of any width.
  const T* radial;
  const T* const* centers;
  const int64_t* places;  // Where each row starts in the destination and in the slots.
  int64_t begin, end;     // Rows.
  int64_t feature, width;
};

// A rounding says how centers and slots are stored. It may draw on a random word for each element.
template <typename Format>
struct NearestRounding {
  using Centers = Format;
  using Slots = Plain<typename Format::Compute>;
  static uint32_t Word(uint32_t) { return 0; }
  template <typename To, typename T>
  static auto Round(T value, uint32_t) { return To::Narrow(value); }
};

// Rounds up with a probability of the fraction that is cut off, so that small updates add up.
struct StochasticRounding {
  using Centers = BFloat16;
  using Slots = BFloat16;

  // A bijection, so a uniform counter gives a uniform word. Philox would take longer than the update.
  static uint32_t Word(uint32_t counter) {
    counter *= 0x9e3779b1;
    counter = (counter ^ counter >> 15) * 0x85ebca6b;
    return counter ^ counter >> 16;
  }

  template <typename>
  static uint16_t Round(float value, uint32_t word) {
    const uint32_t bits = BitCast<uint32_t>(value);
    return (value != value ? bits | 0x400000 : bits + (word & 0xffff)) >> 16;
  }
};

// Returns or applies the gradients, as `args.action` says.
template <typename Rounding, typename T>
void FinishBlock(const HeadBackwardArgs& args, uint32_t key, const GradientBlock<T>& block) {
  using Centers = typename Rounding::Centers;
  using Slots = typename Rounding::Slots;
  auto* const destination = static_cast<typename Centers::Stored*>(args.destination);
  // Stores `result(place, weight, gradient, random word)` for each element.
  const auto store = [&, b = block](auto result) {
    const auto rows = [&](int64_t width) __attribute__((always_inline)) {
      for (int64_t j = b.begin; j < b.end; ++j) {
        const T *const center = b.centers[j] + b.feature, *const product = b.product + j * kPanel<T>;
        const T radial = b.radial[j];
        const int64_t at = b.places[j] + b.feature;
        uint32_t counter = key + static_cast<uint32_t>(at);
#pragma GCC ivdep
#pragma GCC unroll 2
        for (int64_t d = 0; d < width; ++d, ++counter) {
          const T w = center[d];
          const uint32_t word = Rounding::Word(counter);
          const T value = result(at + d, w, product[d] - radial * w, word);
          destination[at + d] = Rounding::template Round<Centers>(value, word);
        }
      }
    };
    b.width == kPanel<T> ? rows(kPanel<T>) : rows(b.width);
  };
  if (args.action == CenterAction::kReturn) {
    return store([](int64_t, T, T g, uint32_t) { return g; });
  }

  const T* const hyper = static_cast<const T*>(args.hyper);
  const T scale = hyper[kGradientScale], l1 = hyper[kL1], l2 = hyper[kL2], rate = hyper[kRate];
  const T decay = rate * hyper[kDecay], beta1 = hyper[kBeta1], beta2 = hyper[kBeta2];
  const T epsilon = hyper[kEpsilon];
  auto* const first = static_cast<typename Slots::Stored*>(args.slots[0]);
  auto* const second = static_cast<typename Slots::Stored*>(args.slots[1]);
  // Sets a slot to `beta * slot + addend`, and returns that unrounded.
  const auto advance = [](auto& slot, T beta, T addend, uint32_t word) {
    const T value = beta * Slots::Widen(slot) + addend;
    slot = Rounding::template Round<Slots>(value, word >> 16);
    return value;
  };
  const auto update = [&](auto step) {
    store([=](int64_t at, T w, T gradient, uint32_t word) {
      const T g = scale * gradient + l2 * w + (w > 0 ? l1 : w < 0 ? -l1 : 0);
      return w + (step(at, g, word) - decay * w);
    });
  };
  if (args.action == CenterAction::kSgd) {
    update([=](int64_t, T g, uint32_t) { return -rate * g; });
  } else if (args.action == CenterAction::kMomentum) {
    update([=](int64_t at, T g, uint32_t word) { return advance(first[at], beta1, -rate * g, word); });
  } else if (args.action == CenterAction::kNesterov) {
    update([=](int64_t at, T g, uint32_t word) {
      return beta1 * advance(first[at], beta1, -rate * g, word) - rate * g;
    });
  } else {
    update([=](int64_t at, T g, uint32_t word) {
      const T mean = advance(first[at], beta1, (1 - beta1) * g, word);
      const T square = advance(second[at], beta2, (1 - beta2) * g * g, word * 0xc2b2ae35);
      return -rate * mean / (Sqrt(square) + epsilon);
    });
  }
}

// Sends the centers' gradients where a backward pass's action says.
template <typename T>
class CenterWriter {
 public:
  CenterWriter(const HeadRows& in, const HeadBackwardArgs& args) : in_(in), args_(args) {
    WithFormatComputedIn<T>(in.storage, [&](auto format) {
      finish_ = FinishBlock<NearestRounding<decltype(format)>, T>;
    });
    if constexpr (sizeof(T) == sizeof(float)) {
      if (!args.rounding) return;
      uint32_t words[Philox::kWordsAtOnce + 3];
      key_ = *Philox(*args.rounding).Draw(0, 1, words);
      finish_ = FinishBlock<StochasticRounding, T>;
    }
  }

  int64_t PlaceOf(int64_t row) const {
    return returns() ? CallersRow(in_, row) * in_.features : StoredPlace(in_, row);
  }

  void Write(const GradientBlock<T>& block) const { finish_(args_, key_, block); }

  // Adds to `list` what is written for the rows in [begin, end), besides the centers themselves.
  template <typename List>
  void AddWritten(List& list, int64_t begin, int64_t end) const {
    const int64_t stored_bytes = in_.features * SizeOf(in_.storage);
    if (returns()) list.Add(args_.destination, stored_bytes, in_.order, begin, end);
    for (void* slot : args_.slots) {
      list.Add(slot, args_.rounding ? stored_bytes : in_.features * sizeof(T), in_.rows, begin, end);
    }
  }

 private:
  bool returns() const { return args_.action == CenterAction::kReturn; }

  const HeadRows& in_;
  const HeadBackwardArgs& args_;
  void (*finish_)(const HeadBackwardArgs&, uint32_t, const GradientBlock<T>&);
  uint32_t key_ = 0;
};

}  // namespace flowext::FLOWEXT_ISA
