#include "cpu/margin_softmax.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "cpu/dispatch.h"
#include "cpu/memory.h"
#include "cpu/thread_pool.h"

namespace flowext {
namespace {

constexpr int64_t kMostBytesOfKeptLogits = int64_t{1} << 30;

// The inputs with their rows in nearly ascending order, by one pass of a counting sort. Neighbours
// share page-table entries, whose misses cost a step in a virtual machine a sixth of its time.
class OrderedInputs : public HeadInputs {
 public:
  explicit OrderedInputs(const HeadInputs& given) : HeadInputs(given) {
    if (!given.rows || classes == 0) return;
    const int64_t largest = *std::max_element(given.rows, given.rows + classes);
    int shift = 0;
    while ((largest >> shift) > classes / 4) ++shift;
    std::vector<int64_t> next((largest >> shift) + 2), places(classes);
    for (int64_t j = 0; j < classes; ++j) ++next[(given.rows[j] >> shift) + 1];
    std::partial_sum(next.begin(), next.end(), next.begin());
    order_.resize(classes);
    rows_.resize(classes);
    for (int64_t j = 0; j < classes; ++j) {
      const int64_t place = places[j] = next[given.rows[j] >> shift]++;
      order_[place] = j;
      rows_[place] = given.rows[j];
    }
    targets_.assign(given.targets, given.targets + batch);
    for (int64_t& target : targets_) target = target < 0 ? target : places[target];
    rows = rows_.data();
    targets = targets_.data();
  }
  OrderedInputs(const OrderedInputs&) = delete;

  const int64_t* order() const { return order_.empty() ? nullptr : order_.data(); }

 private:
  std::vector<int64_t> order_, rows_, targets_;
};

// Cuts the classes into parts, and holds what both passes need to run them.
//
// Each part has its own accumulators, merged in order afterwards. So threads can take parts as
// they come free, and the result still does not depend on which took which.
template <typename T>
class Schedule {
 public:
  Schedule(const HeadInputs& inputs, int threads)
      : in(inputs),
        simd(ActiveKernels()),
        panel(simd.panel_bytes / sizeof(T)),
        padded_batch(RoundUp(in.batch, panel)),
        padded_features(RoundUp(in.features, panel)),
        tile_stride(Skewed(padded_features)),
        logit_stride(Skewed(padded_batch)),
        tiles(CeilDiv(in.classes, kTileClasses)),
        seats(static_cast<int>(std::clamp<int64_t>(Work() / kWorkWorthAThread, 1, threads))),
        parts(seats == 1 ? 1 : std::min(tiles, std::clamp<int64_t>(tiles / 8, seats, 8 * seats))),
        batch_panels_(padded_batch * in.features),
        centers_(seats * kTileClasses * tile_stride),
        logits_(seats * kTileClasses * logit_stride) {
    batch_panels_.Zero();
    const T* x = static_cast<const T*>(in.embeddings);
    for (int64_t i = 0; i < in.batch; ++i) {
      T* column = batch_panels_.get() + i / panel * in.features * panel + i % panel;
      for (int64_t d = 0; d < in.features; ++d) column[d * panel] = x[i * in.features + d];
    }
  }

  HeadPart<T> Part(int64_t part, int seat) const {
    return {&in,
            in.order(),
            FirstClass(part),
            FirstClass(part + 1),
            padded_batch,
            padded_features,
            tile_stride,
            logit_stride,
            batch_panels_.get(),
            centers_.get() + seat * kTileClasses * tile_stride,
            logits_.get() + seat * kTileClasses * logit_stride};
  }

  const OrderedInputs in;
  const SimdKernels& simd;
  const int64_t panel, padded_batch, padded_features, tile_stride, logit_stride, tiles;
  const int seats;
  const int64_t parts;

 private:
  static constexpr int64_t kWorkWorthAThread = 1 << 20;

  // An odd number of cache lines, so that a column of a tile spreads over all the cache's sets.
  static int64_t Skewed(int64_t size) {
    constexpr int64_t kLine = 64 / sizeof(T);
    return (CeilDiv(size, kLine) | 1) * kLine;
  }

  // Where each thread takes several parts, they shrink, so that the threads finish together.
  int64_t FirstClass(int64_t part) const {
    const int64_t left = parts - part;
    const int64_t tile = parts < 4 * seats ? tiles * part / parts
                                           : tiles - tiles * left * left / (parts * parts);
    return std::min(in.classes, tile * kTileClasses);
  }

  int64_t Work() const { return padded_batch * (padded_features + 16) * in.classes; }

  Scratch<T> batch_panels_, centers_, logits_;
};

template <typename T>
void Forward(const HeadInputs& in, const HeadOutputs& out, int threads) {
  const Schedule<T> plan(in, threads);
  const Scratch<T> maxima(plan.parts * plan.padded_batch), sums(plan.parts * plan.padded_batch);
  std::fill_n(static_cast<T*>(out.target), in.batch, T{0});
  std::vector<T> thresholds(plan.padded_batch);
  std::vector<int64_t> ranks(plan.parts * plan.padded_batch);
  if (out.ranks) std::copy_n(static_cast<const T*>(out.thresholds), in.batch, thresholds.data());
  ParallelFor(plan.parts, plan.seats, [&](int64_t part, int seat) {
    const int64_t at = part * plan.padded_batch;
    HeadKernelsFor<T>(plan.simd).forward(
        {plan.Part(part, seat), &out, maxima.get() + at, sums.get() + at,
         out.ranks ? thresholds.data() : nullptr, ranks.data() + at});
  });
  for (int64_t i = 0; i < in.batch; ++i) {
    const int64_t end = plan.parts * plan.padded_batch;
    double top = static_cast<T>(kNoLogit), sum = 0;
    for (int64_t at = i; at < end; at += plan.padded_batch) {
      top = std::max<double>(top, maxima.get()[at]);
    }
    for (int64_t at = i; at < end; at += plan.padded_batch) {
      sum += sums.get()[at] * std::exp(maxima.get()[at] - top);
    }
    static_cast<T*>(out.others)[i] = static_cast<T>(sum == 0 ? kNoLogit : top + std::log(sum));
    if (!out.ranks) continue;
    out.ranks[i] = 0;
    for (int64_t at = i; at < end; at += plan.padded_batch) out.ranks[i] += ranks[at];
  }
}

template <typename T>
void Backward(const HeadInputs& in, const HeadBackwardArgs& args, int threads) {
  const Schedule<T> plan(in, threads);
  const int64_t panel = plan.panel, share = in.batch * plan.padded_features;
  // Calls `visit(place in panels, place in a row-major matrix, length)` on example i's pieces.
  const auto for_each_piece = [&](int64_t i, auto visit) {
    for (int64_t d = 0; d < in.features; d += panel) {
      visit(d * in.batch + i * panel, i * in.features + d, std::min(panel, in.features - d));
    }
  };

  Scratch<T> feature_panels(share), padded(2 * plan.padded_batch);
  const Scratch<T> shares(plan.parts * share);
  const Scratch<T> logits_again(plan.seats * kTileClasses * plan.logit_stride);
  feature_panels.Zero();
  for (int64_t i = 0; i < in.batch; ++i) {
    for_each_piece(i, [&](int64_t packed, int64_t plain, int64_t length) {
      std::copy_n(static_cast<const T*>(in.embeddings) + plain, length,
                  feature_panels.get() + packed);
    });
  }
  padded.Zero();
  T* const others = padded.get();
  T* const d_others = others + plan.padded_batch;
  std::copy_n(static_cast<const T*>(args.others), in.batch, others);
  std::copy_n(static_cast<const T*>(args.d_others), in.batch, d_others);

  ParallelFor(plan.parts, plan.seats, [&](int64_t part, int seat) {
    HeadKernelsFor<T>(plan.simd).backward(
        {plan.Part(part, seat), &args, feature_panels.get(), others, d_others,
         logits_again.get() + seat * kTileClasses * plan.logit_stride,
         shares.get() + part * share});
  });

  const int64_t bytes_per_example = plan.parts * plan.padded_features * sizeof(T);
  ParallelRanges(in.batch, bytes_per_example, plan.seats, [&](int64_t begin, int64_t end) {
    T* const total = static_cast<T*>(args.d_embeddings);
    std::fill(total + begin * in.features, total + end * in.features, T{0});
    for (int64_t part = 0; part < plan.parts; ++part) {
      const T* const source = shares.get() + part * share;
      for (int64_t i = begin; i < end; ++i) {
        for_each_piece(i, [&](int64_t packed, int64_t plain, int64_t length) {
          for (int64_t d = 0; d < length; ++d) total[plain + d] += source[packed + d];
        });
      }
    }
  });
}

}  // namespace

int64_t LogitsToKeep(const HeadInputs& in) {
  const int64_t size = SizeOf(ComputeType(in.storage));
  const int64_t padded_batch = RoundUp(in.batch, ActiveKernels().panel_bytes / size);
  const bool fits = padded_batch == 0 || in.classes <= kMostBytesOfKeptLogits / size / padded_batch;
  return fits ? in.classes * padded_batch : 0;
}

void HeadForward(const HeadInputs& inputs, const HeadOutputs& outputs, int threads) {
  if (inputs.batch == 0 && inputs.classes == 0) return;  // No array then bounds `features`.
  (inputs.storage == DType::kFloat64 ? Forward<double> : Forward<float>)(inputs, outputs, threads);
}

void HeadBackward(const HeadInputs& inputs, const HeadBackwardArgs& args, int threads) {
  if (inputs.batch == 0 && inputs.classes == 0) return;
  (inputs.storage == DType::kFloat64 ? Backward<double> : Backward<float>)(inputs, args, threads);
}

}  // namespace flowext
