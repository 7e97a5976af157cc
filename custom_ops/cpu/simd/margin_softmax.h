// The head's work on one part of the classes, a tile at a time. Logits are held with one row for
// each class, so that vectors run along the batch and the softmax needs no horizontal sums.
//
// The centers are read where they lie and never normalised: their inverse norms scale the logits
// and the logits' gradients instead.
#pragma once

#include "cpu/margin_softmax_part.h"
#include "cpu/simd/matmul.h"
#include "cpu/simd/row_update.h"

namespace flowext::FLOWEXT_ISA {

template <typename T>
class Tile {
 public:
  // Finds the centers of the tile that starts at class `first`, and takes their norms.
  Tile(const HeadPart<T>& part, int64_t first)
      : begin(first), size(Min(kTileClasses, part.end - first)), part_(part), in_(*part.inputs) {
    WithFormatComputedIn<T>(in_.storage, [&](auto format) { Gather<decltype(format)>(); });
  }

  // Writes the logits to rows `stride` apart.
  void Multiply(T* logits, int64_t stride, PrefetchList& ahead) {
    Product<T, Rows<T>> product({centers_, 0}, size, in_.features, part_.padded_batch / kPanel<T>,
                                ahead);
    for (int64_t i = 0; i < part_.padded_batch; i += kPanel<T>) {
      product.Times(part_.batch_panels + i * in_.features, panel_, false, [&](auto j, auto end) {
        for (; j < end; ++j) {
          for (int v = 0; v < kPanel<T>; v += kLanes<T>) {
            Store(logits + j * stride + i + v, Load(panel_ + j * kPanel<T> + v) * inverse_norm_[j]);
          }
        }
      });
    }
  }

  // The next tile's centers, and its rows of the `kept` logits if there are any.
  PrefetchList Next(const T* kept) const {
    const int64_t first = begin + size, end = Min(part_.end, first + kTileClasses);
    PrefetchList list;
    list.Add(in_.centers, in_.features * SizeOf(in_.storage), in_.rows, first, end);
    list.Add(kept, part_.padded_batch * sizeof(T), nullptr, first, end);
    return list;
  }

  // Calls `visit(example, class within the tile)` for each target in the tile.
  template <typename Visit>
  void ForEachTarget(Visit visit) const {
    for (int64_t i = 0; i < in_.batch; ++i) {
      const int64_t j = in_.targets[i] - begin;
      if (j >= 0 && j < size) visit(i, j);
    }
  }

  // Adds to each example's rank the other logits that are not below its threshold.
  void AddToRanks(const HeadForwardPart<T>& part, const T* logits, int64_t stride) const {
    for (int64_t i = 0; i < part.padded_batch; i += kLanes<T>) {
      const Vector<T> threshold = Load(part.thresholds + i);
      decltype(threshold < threshold) below{};  // A true comparison is -1.
      for (int64_t j = 0; j < size; ++j) below -= Load(logits + j * stride + i) < threshold;
      for (int lane = 0; lane < kLanes<T>; ++lane) part.ranks[i + lane] += size - below[lane];
    }
    ForEachTarget([&](int64_t i, int64_t j) {
      part.ranks[i] -= !(logits[j * stride + i] < part.thresholds[i]);
    });
  }

  // Leaves in `part.logits` the gradients of the products with the raw centers.
  void Differentiate(const HeadBackwardPart<T>& part, const T* logits, int64_t stride) {
    T* const d_logits = part.logits;
    for (int64_t j = 0; j < size; ++j) {
      const T* const z = logits + j * stride;
      T* const d = d_logits + j * part.logit_stride;
      for (int64_t i = 0; i < part.padded_batch; i += kLanes<T>) {
        const Vector<T> share = Exp<T>(Load(z + i) - Load(part.others + i));
        Store(d + i, share * Load(part.d_others + i) * inverse_norm_[j]);
      }
    }
    ForEachTarget([&](int64_t i, int64_t j) {
      const T d_target = static_cast<const T*>(part.args->d_target)[i];
      d_logits[j * part.logit_stride + i] = d_target * inverse_norm_[j];
    });
    // Normalising removes the part of a center's gradient that lies along the center, and the
    // logits are the embeddings' parts along it. A short center is divided by a constant.
    for (int64_t j = 0; j < size; ++j) {
      const T along = Dot(logits + j * stride, d_logits + j * part.logit_stride, part.padded_batch);
      radial_[j] = is_short_[j] ? 0 : along * inverse_norm_[j];
    }
  }

  void AddToEmbeddings(const HeadBackwardPart<T>& part, PrefetchList& ahead) {
    Product<T, Transposed<T>> product({part.logits, part.logit_stride}, in_.batch, size,
                                      part.padded_features / kPanel<T>, ahead);
    for (int64_t d = 0; d < in_.features; d += kPanel<T>) {
      Pack(d);
      product.Times(panel_, part.d_embeddings + d * in_.batch, true, [](auto, auto) {});
    }
  }

  // Returns or applies each block of the centers' gradient as it leaves the registers.
  void FinishCenters(const HeadBackwardPart<T>& part, PrefetchList& ahead) {
    const HeadBackwardArgs& args = *part.args;
    void (*finish)(const HeadBackwardArgs&, const GradientBlock<T>&) = nullptr;
    WithFormatComputedIn<T>(in_.storage, [&](auto f) { finish = FinishBlock<decltype(f), T>; });
    const T* d_logits[kTileClasses];
    int64_t places[kTileClasses];
    for (int64_t j = 0; j < size; ++j) {
      d_logits[j] = part.logits + j * part.logit_stride;
      places[j] = (args.action == CenterAction::kReturn ? Index(j) : Row(j)) * in_.features;
    }
    Product<T, Rows<T>> product({d_logits, 0}, size, in_.batch, part.padded_features / kPanel<T>,
                                ahead);
    for (int64_t d = 0; d < in_.features; d += kPanel<T>) {
      const int64_t width = Min<int64_t>(kPanel<T>, in_.features - d);
      product.Times(part.feature_panels + d * in_.batch, panel_, false, [&](auto j, auto end) {
        finish(args, {panel_, radial_, centers_, places, j, end, d, width});
      });
    }
  }

  const int64_t begin, size;

 private:
  int64_t Index(int64_t j) const { return part_.order ? part_.order[begin + j] : begin + j; }
  int64_t Row(int64_t j) const { return in_.rows ? in_.rows[begin + j] : begin + j; }

  // The twin of `_inverse_norms` in `head/scores/composite.py`.
  template <typename Format>
  void Gather() {
    using S = typename Format::Stored;
    const int64_t features = in_.features;
    for (int64_t j = 0; j < size; ++j) {
      const S* const source = static_cast<const S*>(in_.centers) + Row(j) * features;
      if constexpr (sizeof(S) == sizeof(T)) {
        centers_[j] = source;
      } else {
        T* __restrict const row = part_.centers + j * part_.tile_stride;
        for (int64_t d = 0; d < features; ++d) row[d] = Format::Widen(source[d]);
        centers_[j] = row;
      }
      inverse_norm_[j] = Dot(centers_[j], centers_[j], features);
    }
    const T epsilon = in_.epsilon, short_square = epsilon > 0 ? epsilon : 1;
    for (int64_t j = 0; j < size; ++j) {
      const T square = inverse_norm_[j];
      is_short_[j] = epsilon > 0 ? square < epsilon : square <= static_cast<T>(kZeroSquare);
      inverse_norm_[j] = 1 / Sqrt(is_short_[j] ? short_square : square);
    }
  }

  // Copies the centers' features from `first` on into the panel.
  void Pack(int64_t first) {
    const int64_t width = in_.features - first;
    for (int64_t j = 0; j < size; ++j) {
      const T* const source = centers_[j] + first;
      T* const row = panel_ + j * kPanel<T>;
      if (width >= kPanel<T>) {
        for (int v = 0; v < kPanel<T>; v += kLanes<T>) Store(row + v, Load(source + v));
      } else {
        for (int64_t d = 0; d < kPanel<T>; ++d) row[d] = d < width ? source[d] : 0;
      }
    }
  }

  const HeadPart<T>& part_;
  const HeadInputs& in_;
  alignas(64) T panel_[kTileClasses * kPanel<T>];
  const T* centers_[kTileClasses];
  T inverse_norm_[kTileClasses], radial_[kTileClasses];
  bool is_short_[kTileClasses];
};

template <typename T>
void ForwardPart(const HeadForwardPart<T>& part) {
  T* const kept = static_cast<T*>(part.outputs->logits);
  T* const target = static_cast<T*>(part.outputs->target);
  const int64_t stride = kept ? part.padded_batch : part.logit_stride;
  for (int64_t i = 0; i < part.padded_batch; ++i) {
    part.maximum[i] = static_cast<T>(kNoLogit);
    part.sum[i] = 0;
  }
  for (int64_t first = part.begin; first < part.end; first += kTileClasses) {
    Tile<T> tile(part, first);
    T* const logits = kept ? kept + first * stride : part.logits;
    PrefetchList next = tile.Next(kept);
    tile.Multiply(logits, stride, next);
    if (part.thresholds) tile.AddToRanks(part, logits, stride);
    tile.ForEachTarget([&](int64_t i, int64_t j) {
      target[i] = logits[j * stride + i];
      logits[j * stride + i] = static_cast<T>(kNoLogit);
    });
    for (int64_t i = 0; i < part.padded_batch; i += kLanes<T>) {
      const Vector<T> earlier = Load(part.maximum + i);
      Vector<T> top = earlier, sum{};
      for (int64_t j = 0; j < tile.size; ++j) top = Max(top, Load(logits + j * stride + i));
      for (int64_t j = 0; j < tile.size; ++j) sum += Exp<T>(Load(logits + j * stride + i) - top);
      Store(part.maximum + i, top);
      Store(part.sum + i, Load(part.sum + i) * Exp<T>(earlier - top) + sum);
    }
    tile.ForEachTarget([&](int64_t i, int64_t j) { logits[j * stride + i] = target[i]; });
  }
}

template <typename T>
void BackwardPart(const HeadBackwardPart<T>& part) {
  const HeadInputs& in = *part.inputs;
  const HeadBackwardArgs& args = *part.args;
  const T* const kept = static_cast<const T*>(args.logits);
  __builtin_memset(part.d_embeddings, 0, in.batch * part.padded_features * sizeof(T));

  for (int64_t first = part.begin; first < part.end; first += kTileClasses) {
    Tile<T> tile(part, first);
    if (kept) {
      tile.Differentiate(part, kept + first * part.padded_batch, part.padded_batch);
    } else {
      PrefetchList nothing;
      tile.Multiply(part.logits_again, part.logit_stride, nothing);
      tile.Differentiate(part, part.logits_again, part.logit_stride);
    }
    PrefetchList next = tile.Next(kept);
    if (args.action == CenterAction::kNothing) {
      tile.AddToEmbeddings(part, next);
      continue;
    }
    PrefetchList written;
    const int64_t last = first + tile.size;
    if (args.action == CenterAction::kReturn) {
      written.Add(args.destination, in.features * SizeOf(in.storage), part.order, first, last);
    } else {
      for (void* slot : args.slots) written.Add(slot, in.features * sizeof(T), in.rows, first, last);
    }
    tile.AddToEmbeddings(part, written);
    tile.FinishCenters(part, next);
  }
}

}  // namespace flowext::FLOWEXT_ISA
