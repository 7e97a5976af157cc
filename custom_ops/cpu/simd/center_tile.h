// A tile of centers, and their logits in full precision. Logits are held with one row for each
// center, so that vectors run along the batch and the softmax needs no horizontal sums.
//
// The centers are read where they lie and never normalised: their inverse norms scale the logits
// and the logits' gradients instead.
#pragma once

#include "cpu/margin_softmax_part.h"
#include "cpu/simd/matmul.h"

namespace flowext::FLOWEXT_ISA {

// Where the center at `row` starts among the stored ones, and among the caller's rows in use.
inline int64_t StoredPlace(const HeadRows& in, int64_t row) {
  return (in.rows ? in.rows[row] : row) * in.features;
}
inline int64_t CallersRow(const HeadRows& in, int64_t row) { return in.order ? in.order[row] : row; }

template <typename T>
struct Center {
  const T* values;
  T inverse_norm;
  bool is_short;  // Whether it is divided by a constant.

  T Logit(const HeadInputs& in, int64_t example) const {
    const T* const x = static_cast<const T*>(in.embeddings) + example * in.features;
    return Dot(values, x, in.features) * inverse_norm;
  }
};

// Half types are widened into `scratch`. The twin of `_inverse_norms` in `head/scores/composite.py`.
template <typename T>
Center<T> ReadCenter(const HeadRows& in, int64_t row, T* __restrict scratch) {
  const int64_t features = in.features;
  const T* values = scratch;
  WithFormatComputedIn<T>(in.storage, [&](auto format) {
    using S = typename decltype(format)::Stored;
    const S* const source = static_cast<const S*>(in.centers) + StoredPlace(in, row);
    if constexpr (sizeof(S) == sizeof(T)) {
      values = source;
    } else {
      for (int64_t d = 0; d < features; ++d) scratch[d] = format.Widen(source[d]);
    }
  });
  const T square = Dot(values, values, features), epsilon = in.epsilon;
  const bool is_short = epsilon > 0 ? square < epsilon : square <= static_cast<T>(kZeroSquare);
  return {values, 1 / Sqrt(is_short ? (epsilon > 0 ? epsilon : 1) : square), is_short};
}

// The rows of one tile.
struct TileSpan {
  template <typename T>
  TileSpan(const HeadPart<T>& part, int64_t first)
      : begin(first), size(Min(part.inputs->tile_rows, part.end - first)) {}

  // Calls `visit(k, row within the tile)` for each `rows[k]` in the tile, for k in [first, end).
  template <typename Visit>
  void ForEachOf(const int64_t* rows, int64_t first, int64_t end, Visit visit) const {
    for (int64_t k = first; k < end; ++k) {
      const int64_t j = rows[k] - begin;
      if (j >= 0 && j < size) visit(k, j);
    }
  }

  const int64_t begin, size;
};

template <typename T>
class CenterTile : public TileSpan {
 public:
  CenterTile(const HeadPart<T>& part, int64_t first)
      : TileSpan(part, first), part_(part), in_(*part.inputs) {
    for (int64_t j = 0; j < size; ++j) {
      centers[j] = ReadCenter(in_, begin + j, part.centers + j * part.tile_stride);
      values_[j] = centers[j].values;
    }
  }

  // Writes the logits to rows `stride` apart.
  void Multiply(T* logits, int64_t stride, PrefetchList& ahead) {
    Product<T, Rows<T>> product({values_, 0}, size, in_.features, part_.padded_batch / kPanel<T>,
                                ahead);
    for (int64_t i = 0; i < part_.padded_batch; i += kPanel<T>) {
      product.Times(part_.batch_panels + i * in_.features, panel_, false, [&](auto j, auto end) {
        for (; j < end; ++j) {
          const T inverse_norm = centers[j].inverse_norm;
          for (int v = 0; v < kPanel<T>; v += kLanes<T>) {
            Store(logits + j * stride + i + v, Load(panel_ + j * kPanel<T> + v) * inverse_norm);
          }
        }
      });
    }
  }

  // The next tile's centers, and its rows of the `kept` logits if there are any.
  PrefetchList Next(const T* kept) const {
    const int64_t first = begin + size, end = Min(part_.end, first + in_.tile_rows);
    PrefetchList list;
    list.Add(in_.centers, in_.features * SizeOf(in_.storage), in_.rows, first, end);
    list.Add(kept, part_.padded_batch * sizeof(T), nullptr, first, end);
    return list;
  }

  Center<T> centers[kTileRows];

 protected:
  const HeadPart<T>& part_;
  const HeadRows& in_;
  const T* values_[kTileRows];
  alignas(64) T panel_[kTileRows * kPanel<T>];
};

}  // namespace flowext::FLOWEXT_ISA
