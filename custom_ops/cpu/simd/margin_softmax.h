// The exact head's work on one part of the classes, a tile at a time.
#pragma once

#include "cpu/simd/center_tile.h"
#include "cpu/simd/logit_column.h"
#include "cpu/simd/row_update.h"

namespace flowext::FLOWEXT_ISA {

// Offers the examples from `first` on the column's logits that could be among their largest.
template <typename T>
void OfferNearest(const HeadForwardPart<T>& part, const TileSpan& tile, const Column<T>& column,
                  const Changes<T>& changes, int64_t first) {
  const HeadRows& in = *part.inputs;
  for (int64_t j = 0; j < tile.size; ++j) {
    const Vector<T> z = changes.Value(column[j]);
    ForEachBit(BitsOf(z >= Load(part.floors + first)), [&](int lane) {
      if (first + lane >= in.batch) return;
      const int64_t index = CallersRow(in, tile.begin + j) / in.sub_centers;
      part.floors[first + lane] = static_cast<T>(Offer(*part.nearest, first + lane, z[lane], index));
    });
  }
}

// Adds a column to the part's sums. It leaves the logit of each class's nearest sub-center.
template <typename T>
void ReduceColumn(const HeadForwardPart<T>& part, const TileSpan& tile, const Column<T>& column,
                  int64_t first) {
  const HeadRows& in = *part.inputs;
  T* const target = static_cast<T*>(part.outputs->target);
  T* places[kLanes<T>];
  const int64_t end = Min(in.batch, first + kLanes<T>);
  column.BlankAllButNearest(in.sub_centers);
  tile.ForEachOf(in.targets, first, end, [&](int64_t i, int64_t j) {
    T& logit = column.At(column.NearestRow(j, i - first, in.sub_centers), i - first);
    places[i - first] = &logit;
    target[i] = logit;
    logit = kBlank<T>;
  });
  if (part.thresholds) column.AddToRanks(part.thresholds + first, part.ranks + first);
  const Changes<T> changes(part, first);
  Summary<T> summary = column.Summarize(changes, part.outputs->total);
  if (part.nearest && BitsOf(summary.top >= Load(part.floors + first))) {
    OfferNearest(part, tile, column, changes, first);
  }
  summary.Add({Load(part.maximum + first), Load(part.sum + first), Load(part.total + first)});
  Store(part.maximum + first, summary.top);
  Store(part.sum + first, summary.sum);
  Store(part.total + first, summary.total);
  tile.ForEachOf(in.targets, first, end, [&](int64_t i, int64_t) { *places[i - first] = target[i]; });
}

template <typename T>
void ForwardPart(const HeadForwardPart<T>& part) {
  T* const kept = static_cast<T*>(part.outputs->logits);
  const int64_t stride = kept ? part.padded_batch : part.logit_stride;
  for (int64_t i = 0; i < part.padded_batch; ++i) {
    part.maximum[i] = kBlank<T>;
    part.sum[i] = part.total[i] = 0;
  }
  for (int64_t first = part.begin; first < part.end; first += part.inputs->tile_rows) {
    CenterTile<T> tile(part, first);
    T* const logits = kept ? kept + first * stride : part.logits;
    PrefetchList next = tile.Next(kept);
    tile.Multiply(logits, stride, next);
    for (int64_t i = 0; i < part.padded_batch; i += kLanes<T>) {
      ReduceColumn<T>(part, tile, {logits + i, stride, tile.size}, i);
    }
  }
}

template <typename T>
class GradientTile : public CenterTile<T> {
 public:
  using CenterTile<T>::begin, CenterTile<T>::size, CenterTile<T>::centers;

  GradientTile(const HeadBackwardPart<T>& part, int64_t first)
      : CenterTile<T>(part, first), part_(part) {}

  // Leaves in `part.logits` the gradients of the products with the raw centers.
  void Differentiate(const Column<T>& logits) {
    const HeadBackwardArgs& args = *part_.args;
    const Column<T> d{part_.logits, part_.logit_stride, size};
    for (int64_t j = 0; j < size; ++j) {
      for (int64_t i = 0; i < part_.padded_batch; i += kLanes<T>) {
        const Vector<T> d_logit = SoftmaxGradient<T>(part_, part_, i).At(Load(&logits.At(j, i)));
        Store(&d.At(j, i), d_logit * centers[j].inverse_norm);
      }
    }
    this->ForEachOf(in_.nearest_rows, 0, in_.batch * in_.nearest, [&](int64_t k, int64_t first) {
      const int64_t i = k / in_.nearest, j = logits.NearestRow(first, i, in_.sub_centers);
      const int64_t lane = i % kLanes<T>;
      const T slope = Changes<T>(part_, i - lane).Slope(Splat(logits.At(j, i)))[lane];
      d.At(j, i) += static_cast<const T*>(args.d_nearest)[k] * slope * centers[j].inverse_norm;
    });
    this->ForEachOf(in_.targets, 0, in_.batch, [&](int64_t i, int64_t first) {
      const int64_t j = logits.NearestRow(first, i, in_.sub_centers);
      d.At(j, i) = static_cast<const T*>(args.d_target)[i] * centers[j].inverse_norm;
    });
    // Normalising removes the part of a center's gradient that lies along the center, and the
    // logits are the embeddings' parts along it. A short center is divided by a constant.
    for (int64_t j = 0; j < size; ++j) {
      const T along = Dot(logits.logits + j * logits.stride, d.logits + j * d.stride, part_.padded_batch);
      radial_[j] = centers[j].is_short ? 0 : along * centers[j].inverse_norm;
    }
  }

  void AddToEmbeddings(PrefetchList& ahead) {
    Product<T, Transposed<T>> product({part_.logits, part_.logit_stride}, in_.batch, size,
                                      part_.padded_features / kPanel<T>, ahead);
    for (int64_t d = 0; d < in_.features; d += kPanel<T>) {
      Pack(d);
      product.Times(panel_, part_.d_embeddings + d * in_.batch, true, [](auto, auto) {});
    }
  }

  // Returns or applies each block of the centers' gradient as it leaves the registers.
  void FinishCenters(const CenterWriter<T>& writer, PrefetchList& ahead) {
    const T* d_logits[kTileRows];
    int64_t places[kTileRows];
    for (int64_t j = 0; j < size; ++j) {
      d_logits[j] = part_.logits + j * part_.logit_stride;
      places[j] = writer.PlaceOf(begin + j);
    }
    Product<T, Rows<T>> product({d_logits, 0}, size, in_.batch, part_.padded_features / kPanel<T>,
                                ahead);
    for (int64_t d = 0; d < in_.features; d += kPanel<T>) {
      const int64_t width = Min<int64_t>(kPanel<T>, in_.features - d);
      product.Times(part_.feature_panels + d * in_.batch, panel_, false, [&](auto j, auto end) {
        writer.Write({panel_, radial_, values_, places, j, end, d, width});
      });
    }
  }

 private:
  using CenterTile<T>::in_, CenterTile<T>::panel_, CenterTile<T>::values_;

  // Copies the centers' features from `first` on into the panel.
  void Pack(int64_t first) {
    const int64_t width = in_.features - first;
    for (int64_t j = 0; j < size; ++j) {
      const T* const source = values_[j] + first;
      T* const row = panel_ + j * kPanel<T>;
      if (width >= kPanel<T>) {
        for (int v = 0; v < kPanel<T>; v += kLanes<T>) Store(row + v, Load(source + v));
      } else {
        for (int64_t d = 0; d < kPanel<T>; ++d) row[d] = d < width ? source[d] : 0;
      }
    }
  }

  const HeadBackwardPart<T>& part_;
  T radial_[kTileRows];
};

template <typename T>
void BackwardPart(const HeadBackwardPart<T>& part) {
  const HeadRows& in = *part.inputs;
  const HeadBackwardArgs& args = *part.args;
  const CenterWriter<T> writer(in, args);
  T* const kept = static_cast<T*>(const_cast<void*>(args.logits));
  __builtin_memset(part.d_embeddings, 0, in.batch * part.padded_features * sizeof(T));

  for (int64_t first = part.begin; first < part.end; first += in.tile_rows) {
    GradientTile<T> tile(part, first);
    if (kept) {
      tile.Differentiate({kept + first * part.padded_batch, part.padded_batch, tile.size});
    } else {
      PrefetchList nothing;
      tile.Multiply(part.logits_again, part.logit_stride, nothing);
      for (int64_t i = 0; i < part.padded_batch; i += kLanes<T>) {
        Column<T>{part.logits_again + i, part.logit_stride, tile.size}.BlankAllButNearest(in.sub_centers);
      }
      tile.Differentiate({part.logits_again, part.logit_stride, tile.size});
    }
    PrefetchList next = tile.Next(kept);
    if (args.action == CenterAction::kNothing) {
      tile.AddToEmbeddings(next);
      continue;
    }
    PrefetchList written;
    writer.AddWritten(written, first, first + tile.size);
    tile.AddToEmbeddings(written);
    tile.FinishCenters(writer, next);
  }
}

}  // namespace flowext::FLOWEXT_ISA
