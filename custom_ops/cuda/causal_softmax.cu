#include "cuda/launchers.h"
#include "cuda/packs.cuh"
#include "cuda/philox.cuh"

namespace flowext::gpu {
namespace {

// One team's row. It has `seen` cells on or below the diagonal; the masked rest share one weight.
//
// The row is read three times: for its largest logit, for its sums, and to write the result. Only
// the first should reach memory, and a row of any length needs no scratch space.
template <typename S>
class Row {
  static constexpr int N = kWidest<S>;
  using Floats = Pack<float, N>;

 public:
  __device__ Row(const CausalArgs& args, const Team& team, const Dropout& dropout, int64_t row)
      : team_(team),
        dropout_(dropout),
        columns_(args.columns),
        seen_(Clamp(row % args.rows + args.diagonal + 1, 0, args.columns)),
        first_word_(args.start + row * args.columns),
        x_(static_cast<const S*>(args.x) + row * args.columns),
        scale_(*args.scale),
        fill_(seen_ < columns_ ? *args.fill : -INFINITY),
        boost_(args.boost) {
    float top = fill_;
    ForEachPack<N>(team_, x_, seen_, [&](int64_t j) {
      const Floats logits = Logits(j);
#pragma unroll
      for (int k = 0; k < N; ++k) top = fmaxf(top, logits.at[k]);
    });
    top = team_.Max(top);
    // A row of nothing but -inf gets weights of zero, where -inf less itself would be NaN.
    top_ = top == -INFINITY ? 0.0f : top;
    masked_ = Exp(fill_ - top_);
  }

  __device__ void Forward(S* y) {
    float sum = 0;
    ForEachPack<N>(team_, x_, seen_, [&](int64_t j) { sum += Total(Weights(j, 0.0f)); });
    const float total = Normalizer(sum), factor = boost_ * Inverse(total);
    if (total != total && fill_ > -INFINITY) masked_ = total;  // Masked cells share a NaN.
    const int64_t live = masked_ == 0 ? seen_ : columns_;
    ForEachPack<N>(team_, x_, columns_, [&](int64_t j) {
      Pack<S, N> result{};
      if (j < live) {
        const Floats weights = Weights(j, masked_);
        const unsigned kept = Inside<N>(j, live) & dropout_.Keeps<N>(first_word_ + j);
#pragma unroll
        for (int k = 0; k < N; ++k) {
          result.at[k] = Narrow<S>(Has(kept, k) ? factor * weights.at[k] : 0.0f);
        }
      }
      Store(y, j, columns_, result);
    });
  }

  __device__ void Backward(const S* dy, S* dx) const {
    const int64_t live = masked_ == 0 || seen_ == 0 ? seen_ : columns_;
    float sum = 0, sum_of_products = 0;
    ForEachPack<N>(team_, x_, live, [&](int64_t j) {
      const Floats weights = Weights(j, masked_);
      const unsigned seen = Inside<N>(j, seen_);
#pragma unroll
      for (int k = 0; k < N; ++k) sum += Has(seen, k) ? weights.at[k] : 0.0f;
      sum_of_products += Total(Products(j, weights, dy));
    });
    const float inverse = Inverse(Normalizer(sum));
    const float mean = inverse * team_.Sum(sum_of_products), factor = scale_ * boost_ * inverse;
    ForEachPack<N>(team_, x_, columns_, [&](int64_t j) {
      Pack<S, N> result{};
      if (j < seen_) {
        const Floats weights = Weights(j, 0.0f), products = Products(j, weights, dy);
        const unsigned seen = Inside<N>(j, seen_);
#pragma unroll
        for (int k = 0; k < N; ++k) {
          const float slope = factor * (products.at[k] - mean * weights.at[k]);
          result.at[k] = Narrow<S>(Has(seen, k) ? slope : 0.0f);
        }
      }
      Store(dx, j, columns_, result);
    });
  }

 private:
  // -inf for the cells that are not seen.
  __device__ Floats Logits(int64_t j) const {
    const unsigned seen = Inside<N>(j, seen_);
    Pack<S, N> x{};
    if (seen != 0) x = Load<N>(x_, j, columns_);
    Floats logits;
#pragma unroll
    for (int k = 0; k < N; ++k) {
      // Fused with the subtraction of `top_`, a huge logit would differ from itself.
      logits.at[k] = Has(seen, k) ? __fmul_rn(scale_, Widen(x.at[k])) : -INFINITY;
    }
    return logits;
  }

  // With `masked` for the masked cells, and zeros outside the row.
  __device__ Floats Weights(int64_t j, float masked) const {
    const unsigned hidden = Inside<N>(j, columns_) & ~Inside<N>(j, seen_);
    Floats weights = Logits(j);
#pragma unroll
    for (int k = 0; k < N; ++k) weights.at[k] = Has(hidden, k) ? masked : Exp(weights.at[k] - top_);
    return weights;
  }

  __device__ Floats Products(int64_t j, const Floats& weights, const S* dy) const {
    const Pack<S, N> upstream = Load<N>(dy, j, columns_);
    const unsigned kept = dropout_.Keeps<N>(first_word_ + j);
    Floats products;
#pragma unroll
    for (int k = 0; k < N; ++k) {
      // A cell with no probability passes nothing back, even if its gradient is not finite.
      const bool counts = Has(kept, k) && weights.at[k] != 0;
      products.at[k] = counts ? weights.at[k] * Widen(upstream.at[k]) : 0.0f;
    }
    return products;
  }

  // The sum of all the weights, from this thread's sum of seen ones.
  __device__ float Normalizer(float sum) const {
    return team_.Sum(sum) + masked_ * static_cast<float>(columns_ - seen_);
  }

  __device__ static float Inverse(float total) { return total == 0 ? 0.0f : 1 / total; }

  __device__ static float Total(const Floats& values) {
    float total = 0;
#pragma unroll
    for (int k = 0; k < N; ++k) total += values.at[k];
    return total;
  }

  const Team team_;
  const Dropout dropout_;
  const int64_t columns_, seen_;
  const uint64_t first_word_;
  const S* const x_;
  const float scale_, fill_, boost_;
  float top_, masked_;
};

template <typename S, bool kBackward>
__global__ void __launch_bounds__(kBlock)
    CausalKernel(CausalArgs args, uint32_t threshold, int team_size) {
  const Team team(team_size);
  const Dropout dropout{args.words[0], args.words[1], threshold};
  for (int64_t i = team.first; i < args.matrices * args.rows; i += team.stride) {
    Row<S> row(args, team, dropout, i);
    S* const out = static_cast<S*>(args.out) + i * args.columns;
    if constexpr (kBackward) {
      row.Backward(static_cast<const S*>(args.gradient) + i * args.columns, out);
    } else {
      row.Forward(out);
    }
  }
}

}  // namespace

cudaError_t CausalSoftmax(const CausalArgs& args, cudaStream_t stream) {
  CausalArgs bounded = args;
  bounded.diagonal = std::clamp(args.diagonal, -args.rows, args.columns);
  const auto threshold = static_cast<uint32_t>(std::ceil(args.rate * 0x1p23f));
  const int team_size = TeamSizeFor(args.columns);
  const int64_t threads = args.columns == 0 ? 0 : args.matrices * args.rows * team_size;
  return WithStorage(args.dtype, [&](auto stored) {
    using S = decltype(stored);
    if (args.gradient) {
      return Launch(CausalKernel<S, true>, threads, stream, bounded, threshold, team_size);
    }
    return Launch(CausalKernel<S, false>, threads, stream, bounded, threshold, team_size);
  });
}

}  // namespace flowext::gpu
