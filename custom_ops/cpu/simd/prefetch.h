// Brings scattered rows into cache from inside a matrix product's innermost loop. Asked for in
// bursts, the lines would fill the processor's miss queue and stall the arithmetic.
#pragma once

#include "cpu/margin_softmax_part.h"
#include "cpu/simd/storage.h"

namespace flowext::FLOWEXT_ISA {

// Addresses are integers, because a cursor runs past the end of its span.
struct Span {
  uintptr_t begin, end;
};

// Walks through a list of spans. It is small enough to live in registers.
struct PrefetchCursor {
  uintptr_t at, end, step;
  const Span* next;

  void Advance() {
    __builtin_prefetch(reinterpret_cast<const void*>(at), 0, 2);
    at += step;
    if (__builtin_expect(at >= end, false)) {
      at = next->begin;
      end = next->end;
      // An empty span ends the list. The cursor then rests on it.
      if (at == end) step = 0, ++end;
      ++next;
    }
  }
};

class PrefetchList {
 public:
  // Adds rows[begin:end] of `matrix`, or begin:end if `rows` is null. A null matrix adds nothing.
  // There is room for two calls, of a tile each.
  PrefetchList& Add(const void* matrix, int64_t row_bytes, const int64_t* rows, int64_t begin,
                    int64_t end) {
    if (!matrix || begin >= end || row_bytes == 0) return *this;
    const auto add = [&](int64_t row, int64_t count) {
      const uintptr_t start = reinterpret_cast<uintptr_t>(matrix) + row * row_bytes;
      spans_[size_++] = {start & ~(kLine - 1), start + count * row_bytes};
    };
    if (!rows) add(begin, end - begin);
    for (int64_t j = begin; rows && j < end; ++j) add(rows[j], 1);
    bytes_ += (end - begin) * row_bytes;
    return *this;
  }

  // A cursor that covers the list in about `steps` advances, or as much of it as they can.
  PrefetchCursor SpreadOver(int64_t steps) {
    const uintptr_t rest = reinterpret_cast<uintptr_t>(spans_ + size_);
    spans_[size_] = {rest, rest};
    const int64_t step = CeilDiv(bytes_, Max<int64_t>(steps - steps / 16, 1));
    return {rest, rest, Min<uintptr_t>(step, kLine), spans_};
  }

 private:
  static constexpr uintptr_t kLine = 64;

  Span spans_[2 * kTileRows + 1];
  int64_t size_ = 0, bytes_ = 0;
};

}  // namespace flowext::FLOWEXT_ISA
