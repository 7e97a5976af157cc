#pragma once

#include "cpu/fused_scale_tril.h"
#include "cpu/simd/storage.h"

namespace flowext::FLOWEXT_ISA {

template <typename Format>
void TrilRowsOf(const TrilArgs& args, int64_t begin, int64_t end) {
  using S = typename Format::Stored;
  constexpr int64_t kRowsAhead = 2, kLongestPrefetch = 4096 / sizeof(S);
  const auto scale = Format::Widen(*static_cast<const S*>(args.scale));
  const S fill = *static_cast<const S*>(args.fill);
  const int64_t columns = args.columns;
  for (int64_t row = begin, i = begin % args.rows; row < end; ++row) {
    const S* x = static_cast<const S*>(args.x) + row * columns;
    S* y = static_cast<S*>(args.y) + row * columns;
    const int64_t kept = Min(Max<int64_t>(i + args.diagonal + 1, 0), columns);
    // The processor's own prefetcher loses a stream that skips the end of every row.
    if (row + kRowsAhead < end && kept <= kLongestPrefetch) {
      const S* const later = x + kRowsAhead * columns;
      for (int64_t j = 0; j < kept; j += 64 / sizeof(S)) __builtin_prefetch(later + j);
    }
    for (int64_t j = 0; j < kept; ++j) y[j] = Format::Narrow(scale * Format::Widen(x[j]));
    for (int64_t j = kept; j < columns; ++j) y[j] = fill;
    if (++i == args.rows) i = 0;
  }
}

inline void TrilRows(const TrilArgs& args, int64_t begin, int64_t end) {
  // Integers multiply as unsigned, which gives the same bits and may wrap.
  switch (args.dtype) {
    case DType::kInt8:
    case DType::kUInt8:
      return TrilRowsOf<Plain<uint8_t, uint32_t>>(args, begin, end);
    case DType::kInt16:
      return TrilRowsOf<Plain<uint16_t, uint32_t>>(args, begin, end);
    case DType::kInt32:
      return TrilRowsOf<Plain<uint32_t>>(args, begin, end);
    case DType::kInt64:
      return TrilRowsOf<Plain<uint64_t>>(args, begin, end);
    default:
      WithFormat(args.dtype, [&](auto format) { TrilRowsOf<decltype(format)>(args, begin, end); });
  }
}

}  // namespace flowext::FLOWEXT_ISA
