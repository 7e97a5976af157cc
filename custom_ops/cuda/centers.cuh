// A center as the warp that works on it sees it, for `centers.cu` and `row_update.cu`.
#pragma once

#include "cuda/launchers.h"
#include "cuda/packs.cuh"

namespace flowext::gpu {

// The features that a thread takes at a time: a whole vector of float32.
constexpr int kFeatures = kWidest<float>;
using Features = Pack<float, kFeatures>;

// Calls `visit(d)` for the first feature of each of this thread's packs.
template <typename Visit>
__device__ inline void ForEachFeatures(const Team& warp, int64_t features, Visit visit) {
  for (int64_t d = warp.rank * kFeatures; d < features; d += kWarp * kFeatures) visit(d);
}

// Sub-center `index` among those in use.
template <typename S>
struct Center {
  __device__ Center(const CenterArgs& args, int64_t index) {
    const int64_t used = args.sub_centers == 1 ? index : index / args.sub_centers;
    const int64_t row = args.rows[used], sub_center = index - used * args.sub_centers;
    exists = row >= 0 && row < args.stored;
    offset = exists ? (row * args.sub_centers + sub_center) * args.features : 0;
    size = exists ? args.features : 0;
    values = static_cast<const S*>(args.centers) + offset;
  }

  __device__ Features At(int64_t d) const { return LoadFloats<kFeatures>(values, d, size); }

  bool exists;
  int64_t offset;
  int64_t size;  // 0 for a row that does not exist, so that nothing is read.
  const S* values;
};

// What normalises a center. The twin of `_inverse_norms` in `head/scores/composite.py`.
struct Norm {
  __device__ Norm(float square, float epsilon, bool exists)
      : is_short(epsilon > 0 ? square < epsilon : square <= static_cast<float>(kZeroSquare)) {
    const float short_square = epsilon > 0 ? epsilon : 1;
    inverse = exists ? 1 / sqrtf(is_short ? short_square : square) : NAN;
  }

  bool is_short;
  float inverse;
};

// A center's gradient, from its unit's. Making it reads both rows, so `At` finds them in cache.
template <typename S, typename G>
struct CenterGradient {
  __device__ CenterGradient(const CenterArgs& args, const Team& warp, const Center<S>& center,
                            const G* d_unit)
      : d_unit(d_unit), features(args.features) {
    float square = 0, dot = 0;
    ForEachFeatures(warp, features, [&](int64_t d) {
      const Features w = center.At(d), g = LoadFloats<kFeatures>(d_unit, d, features);
#pragma unroll
      for (int k = 0; k < kFeatures; ++k) square += w.at[k] * w.at[k], dot += w.at[k] * g.at[k];
    });
    const Norm norm(warp.Sum(square), args.epsilon, center.exists);
    dot = warp.Sum(dot);
    inverse_norm = norm.inverse;
    along = norm.is_short ? 0 : dot * norm.inverse;
  }

  // `w` is the center's pack at `d`.
  __device__ Features At(int64_t d, const Features& w) const {
    Features g = LoadFloats<kFeatures>(d_unit, d, features);
#pragma unroll
    for (int k = 0; k < kFeatures; ++k) {
      g.at[k] = (g.at[k] - along * (w.at[k] * inverse_norm)) * inverse_norm;
    }
    return g;
  }

  const G* d_unit;
  int64_t features;
  float inverse_norm, along;
};

// Calls `launch(G{})` for the type G that stores the gradients.
template <typename Launcher>
cudaError_t WithGradients(const UnitGradients& d_units, Launcher launch) {
  return WithFloatOr<BFloat16, DType::kBFloat16>(d_units.dtype, launch);
}

}  // namespace flowext::gpu
