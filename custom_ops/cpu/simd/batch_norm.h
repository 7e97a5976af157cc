#pragma once

#include "cpu/batch_norm_part.h"
#include "cpu/simd/storage.h"

// An output may be an input, element for element. A test for overlap would pick the scalar loop.
#if defined(__clang__)
#define FLOWEXT_INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define FLOWEXT_INDEPENDENT _Pragma("GCC ivdep")
#endif

namespace flowext::FLOWEXT_ISA {

template <int n>
struct Count {
  static constexpr int kValue = n;
};

// Calls `visit(Count<n>, start)` for groups of lines, so that a sum is loaded once for several.
template <typename Visit>
inline void InGroups(const Lines& lines, Visit visit) {
  int64_t line = 0;
  for (; line + 4 <= lines.count; line += 4) visit(Count<4>{}, lines.start + line * lines.width);
  for (; line < lines.count; ++line) visit(Count<1>{}, lines.start + line * lines.width);
}

template <typename Visit>
inline void WithFlag(bool flag, Visit visit) {
  flag ? visit(Count<1>{}) : visit(Count<0>{});
}

template <typename Format, int kLines, typename S = typename Format::Stored>
void AddMoments(int64_t width, const S* x, const double* center, double* first, double* second) {
  FLOWEXT_INDEPENDENT
  for (int64_t j = 0; j < width; ++j) {
    double sum = first[j], squares = second[j];
    for (int i = 0; i < kLines; ++i) {
      const double d = Format::Widen(x[i * width + j]) - center[j];
      sum += d;
      squares += d * d;
    }
    first[j] = sum;
    second[j] = squares;
  }
}

inline void MomentSums(const Lines& lines, const void* x, const double* center, double* first,
                       double* second) {
  WithFormat(lines.dtype, [&](auto format) {
    using Format = decltype(format);
    InGroups(lines, [&](auto count, int64_t at) {
      AddMoments<Format, decltype(count)::kValue>(
          lines.width, static_cast<const typename Format::Stored*>(x) + at, center, first, second);
    });
  });
}

template <typename Format, bool kAdds, typename S, typename T>
void NormalizeLines(const Lines lines, const S* x, const T* center, const T* slope, const T* shift,
                    const S* addend, T floor, S* y) {
  for (int64_t line = 0, at = lines.start; line < lines.count; ++line, at += lines.width) {
    FLOWEXT_INDEPENDENT
    for (int64_t j = 0; j < lines.width; ++j) {
      T value = (Format::Widen(x[at + j]) - center[j]) * slope[j] + shift[j];
      if constexpr (kAdds) value += Format::Widen(addend[at + j]);
      y[at + j] = Format::Narrow(Max(value, floor));  // In this order, NaN stays.
    }
  }
}

inline void Normalize(const Lines& lines, const void* x, const void* center, const void* slope,
                      const void* shift, const void* addend, bool relu, void* y) {
  WithFormat(lines.dtype, [&](auto format) {
    using S = typename decltype(format)::Stored;
    using T = typename decltype(format)::Compute;
    WithFlag(addend, [&](auto adds) {
      NormalizeLines<decltype(format), decltype(adds)::kValue>(
          lines, static_cast<const S*>(x), static_cast<const T*>(center),
          static_cast<const T*>(slope), static_cast<const T*>(shift), static_cast<const S*>(addend),
          static_cast<T>(relu ? 0 : -__builtin_inf()), static_cast<S*>(y));
    });
  });
}

template <typename Format, int kLines, bool kMasks, typename S, typename T>
void AddGradients(int64_t start, int64_t width, const S* dy, const S* y, const S* x,
                  const T* center, S* g, double* first, double* second) {
  FLOWEXT_INDEPENDENT
  for (int64_t j = 0; j < width; ++j) {
    T sum = 0, products = 0;
#pragma GCC unroll 4
    for (int i = 0; i < kLines; ++i) {
      const int64_t at = start + i * width + j;
      S passed = dy[at];
      if constexpr (kMasks) g[at] = passed = Format::Widen(y[at]) > 0 ? passed : S{0};
      sum += Format::Widen(passed);
      products += Format::Widen(passed) * (Format::Widen(x[at]) - center[j]);
    }
    first[j] += sum;
    second[j] += products;
  }
}

inline void GradientSums(const Lines& lines, const void* dy, const void* y, const void* x,
                         const void* center, void* g, double* first, double* second) {
  WithFormat(lines.dtype, [&](auto format) {
    using S = typename decltype(format)::Stored;
    using T = typename decltype(format)::Compute;
    WithFlag(y, [&](auto masks) {
      InGroups(lines, [&](auto count, int64_t at) {
        AddGradients<decltype(format), decltype(count)::kValue, decltype(masks)::kValue>(
            at, lines.width, static_cast<const S*>(dy), static_cast<const S*>(y),
            static_cast<const S*>(x), static_cast<const T*>(center), static_cast<S*>(g), first,
            second);
      });
    });
  });
}

template <typename Format, typename S, typename T>
void InputGradientLines(const Lines lines, const S* g, const S* x, const T* center, const T* slope,
                        const T* shift, const T* tilt, S* dx) {
  for (int64_t line = 0, at = lines.start; line < lines.count; ++line, at += lines.width) {
    FLOWEXT_INDEPENDENT
    for (int64_t j = 0; j < lines.width; ++j) {
      const T centered = Format::Widen(x[at + j]) - center[j];
      const T own = Format::Widen(g[at + j]) - shift[j] - centered * tilt[j];
      dx[at + j] = Format::Narrow(own * slope[j]);
    }
  }
}

inline void InputGradient(const Lines& lines, const void* g, const void* x, const void* center,
                          const void* slope, const void* shift, const void* tilt, void* dx) {
  WithFormat(lines.dtype, [&](auto format) {
    using S = typename decltype(format)::Stored;
    using T = typename decltype(format)::Compute;
    InputGradientLines<decltype(format)>(
        lines, static_cast<const S*>(g), static_cast<const S*>(x), static_cast<const T*>(center),
        static_cast<const T*>(slope), static_cast<const T*>(shift), static_cast<const T*>(tilt),
        static_cast<S*>(dx));
  });
}

}  // namespace flowext::FLOWEXT_ISA
