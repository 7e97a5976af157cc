// The head's stages between its matrix products.
#include "cpu/margin_softmax.h"
#include "cuda/launchers.h"
#include "cuda/packs.cuh"

namespace flowext::gpu {
namespace {

// Every stage has a float32 side, and this is a whole vector of those.
constexpr int N = kWidest<float>;
using Floats = Pack<float, N>;

// A warp's center. The twin of `_inverse_norms` in `head/scores/composite.py`.
template <typename S>
struct Center {
  __device__ Center(const CenterArgs& args, const Team& team, int64_t index) {
    const int64_t row = args.rows[index];
    const bool exists = row >= 0 && row < args.stored;
    values = static_cast<const S*>(args.centers) + (exists ? row * args.features : 0);
    size = exists ? args.features : 0;
    float square = 0;
    for (int64_t d = team.rank * N; d < size; d += kWarp * N) {
      const Pack<S, N> pack = Load<N>(values, d, size);
#pragma unroll
      for (int k = 0; k < N; ++k) square += Widen(pack.at[k]) * Widen(pack.at[k]);
    }
    square = team.Sum(square);
    const float epsilon = args.epsilon, short_square = epsilon > 0 ? epsilon : 1;
    is_short = epsilon > 0 ? square < epsilon : square <= static_cast<float>(kZeroSquare);
    inverse_norm = exists ? 1 / sqrtf(is_short ? short_square : square) : NAN;
  }

  __device__ Floats Unit(int64_t d) const {
    const Pack<S, N> pack = Load<N>(values, d, size);
    Floats unit;
#pragma unroll
    for (int k = 0; k < N; ++k) unit.at[k] = Widen(pack.at[k]) * inverse_norm;
    return unit;
  }

  const S* values;
  int64_t size;  // 0 for a row that does not exist, so that nothing is read.
  bool is_short;
  float inverse_norm;
};

template <typename S>
__global__ void __launch_bounds__(kBlock) UnitKernel(CenterArgs args, float* units) {
  const Team team(kWarp);
  for (int64_t j = team.first; j < args.classes; j += team.stride) {
    const Center<S> center(args, team, j);
    for (int64_t d = team.rank * N; d < args.features; d += kWarp * N) {
      Store(units + j * args.features, d, args.features, center.Unit(d));
    }
  }
}

template <typename S>
__global__ void __launch_bounds__(kBlock)
    UnitGradKernel(CenterArgs args, const float* d_units, S* d_centers) {
  const Team team(kWarp);
  const int64_t features = args.features;
  for (int64_t j = team.first; j < args.classes; j += team.stride) {
    const Center<S> center(args, team, j);
    float along = 0;
    for (int64_t d = team.rank * N; d < features; d += kWarp * N) {
      const Floats unit = center.Unit(d), d_unit = Load<N>(d_units + j * features, d, features);
#pragma unroll
      for (int k = 0; k < N; ++k) along += unit.at[k] * d_unit.at[k];
    }
    along = team.Sum(along);
    if (center.is_short) along = 0;
    for (int64_t d = team.rank * N; d < features; d += kWarp * N) {
      const Floats unit = center.Unit(d), d_unit = Load<N>(d_units + j * features, d, features);
      Pack<S, N> result;
#pragma unroll
      for (int k = 0; k < N; ++k) {
        result.at[k] = Narrow<S>((d_unit.at[k] - along * unit.at[k]) * center.inverse_norm);
      }
      Store(d_centers + j * features, d, features, result);
    }
  }
}

// Stands for "no logit". Being finite, it keeps differences of two of them from being NaN.
constexpr float kNoLogit = -1e30f;
// A batch has too few rows to fill a device, so each row is cut into segments.
constexpr int64_t kSegmentClasses = 4096;

struct Segment {
  __device__ Segment(const ScoreArgs& args, int64_t segments, int64_t index)
      : example(index / segments) {
    const int64_t begin = (index - example * segments) * kSegmentClasses;
    offset = example * args.classes + begin;
    size = Clamp(args.classes - begin, 0, kSegmentClasses);
    target = Clamp(args.targets[example], -1, args.classes) - begin;
  }

  // The cells of the pack at `j` that belong to other classes than the example's.
  __device__ unsigned Others(int64_t j) const {
    return Inside<N>(j, size) & ~Inside<N>(j - target, 1);
  }

  int64_t example, offset, size;
  int64_t target;  // Outside [0, size) if it is elsewhere.
};

// What each segment makes of its other logits.
struct SegmentScores {
  float* tops;   // The largest.
  float* sums;   // The sum of exp(logit - largest).
  float* ranks;  // The count of those not below the threshold, which is small enough to be exact.
};

__global__ void __launch_bounds__(kBlock)
    SegmentKernel(ScoreArgs args, int64_t segments, int team_size, const float* thresholds,
                  SegmentScores scores) {
  const Team team(team_size);
  for (int64_t index = team.first; index < args.batch * segments; index += team.stride) {
    const Segment segment(args, segments, index);
    const float* const logits = args.logits + segment.offset;
    const auto for_each_other = [&](auto visit) {
      ForEachPack<N>(team, logits, segment.size, [&](int64_t j) {
        const Floats pack = Load<N>(logits, j, segment.size);
        const unsigned others = segment.Others(j);
#pragma unroll
        for (int k = 0; k < N; ++k) {
          if (Has(others, k)) visit(pack.at[k]);
        }
      });
    };
    const float threshold = thresholds ? thresholds[segment.example] : 0.0f;
    float top = kNoLogit, sum = 0, rank = 0;
    for_each_other([&](float logit) {
      top = fmaxf(top, logit);
      rank += logit < threshold ? 0.0f : 1.0f;
    });
    if (thresholds) rank = team.Sum(rank);
    top = team.Max(top);
    for_each_other([&](float logit) { sum += Exp(logit - top); });
    sum = team.Sum(sum);
    if (team.rank == 0) {
      scores.tops[index] = top;
      scores.sums[index] = sum;
      if (thresholds) scores.ranks[index] = rank;
    }
  }
}

__global__ void __launch_bounds__(kBlock)
    MergeKernel(ScoreArgs args, int64_t segments, SegmentScores scores, ScoreOutputs out) {
  const Team team(kWarp);
  const float *const tops = scores.tops, *const sums = scores.sums;
  for (int64_t i = team.first; i < args.batch; i += team.stride) {
    const int64_t begin = i * segments + team.rank, end = (i + 1) * segments;
    float top = kNoLogit, sum = 0;
    for (int64_t at = begin; at < end; at += kWarp) top = fmaxf(top, tops[at]);
    top = team.Max(top);
    for (int64_t at = begin; at < end; at += kWarp) sum += sums[at] * Exp(tops[at] - top);
    sum = team.Sum(sum);
    if (out.ranks) {
      int64_t rank = 0;
      for (int64_t at = begin; at < end; at += kWarp) rank += static_cast<int>(scores.ranks[at]);
      rank = team.Sum(rank);
      if (team.rank == 0) out.ranks[i] = rank;
    }
    if (team.rank != 0) continue;
    const int64_t label = args.targets[i];
    const bool has_target = label >= 0 && label < args.classes;
    out.others[i] = sum == 0 ? kNoLogit : top + logf(sum);
    out.target[i] = has_target ? args.logits[i * args.classes + label] : 0.0f;
  }
}

__global__ void __launch_bounds__(kBlock)
    ScoreGradKernel(ScoreArgs args, int64_t segments, int team_size, const float* others,
                    const float* d_others, const float* d_target, float* d_logits) {
  const Team team(team_size);
  for (int64_t index = team.first; index < args.batch * segments; index += team.stride) {
    const Segment segment(args, segments, index);
    const float* const logits = args.logits + segment.offset;
    const int64_t i = segment.example;
    const float total = others[i], d_total = d_others[i], d_own = d_target[i];
    ForEachPack<N>(team, logits, segment.size, [&](int64_t j) {
      Floats pack = Load<N>(logits, j, segment.size);
      const unsigned is_other = segment.Others(j);
#pragma unroll
      for (int k = 0; k < N; ++k) {
        pack.at[k] = Has(is_other, k) ? Exp(pack.at[k] - total) * d_total : d_own;
      }
      Store(d_logits + segment.offset, j, segment.size, pack);
    });
  }
}

}  // namespace

cudaError_t UnitCenters(const CenterArgs& args, float* units, cudaStream_t stream) {
  return WithStorage(args.dtype, [&](auto stored) {
    return Launch(UnitKernel<decltype(stored)>, args.classes * kWarp, stream, args, units);
  });
}

cudaError_t UnitCentersGrad(const CenterArgs& args, const float* d_units, void* d_centers,
                            cudaStream_t stream) {
  return WithStorage(args.dtype, [&](auto stored) {
    using S = decltype(stored);
    return Launch(UnitGradKernel<S>, args.classes * kWarp, stream, args, d_units,
                  static_cast<S*>(d_centers));
  });
}

int64_t ScoreScratchSize(int64_t batch, int64_t classes) {
  return 3 * batch * CeilDiv(classes, kSegmentClasses);
}

cudaError_t ClassScores(const ScoreArgs& args, const ScoreOutputs& outputs, float* scratch,
                        cudaStream_t stream) {
  const int64_t segments = CeilDiv(args.classes, kSegmentClasses), count = args.batch * segments;
  const int team_size = TeamSizeFor(args.classes);
  const SegmentScores scores{scratch, scratch + count, scratch + 2 * count};
  const cudaError_t error = Launch(SegmentKernel, count * team_size, stream, args, segments,
                                   team_size, outputs.thresholds, scores);
  if (error != cudaSuccess) return error;
  return Launch(MergeKernel, args.batch * kWarp, stream, args, segments, scores, outputs);
}

cudaError_t ClassScoresGrad(const ScoreArgs& args, const float* others, const float* d_others,
                            const float* d_target, float* d_logits, cudaStream_t stream) {
  const int64_t segments = CeilDiv(args.classes, kSegmentClasses);
  const int team_size = TeamSizeFor(args.classes);
  return Launch(ScoreGradKernel, args.batch * segments * team_size, stream, args, segments,
                team_size, others, d_others, d_target, d_logits);
}

}  // namespace flowext::gpu
