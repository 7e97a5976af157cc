#include "cuda/launchers.h"
#include "cuda/packs.cuh"

namespace flowext::gpu {
namespace {

// In float64, as on the CPU: there is one cell to a row, and acos is ill-conditioned near its ends.
__device__ double MarginValue(double cosine, double m1, double m2, double m3) {
  if (m1 == 1 && m2 == 0) return cosine - m3;
  return cos(m1 * acos(cosine < -1 ? -1.0 : cosine > 1 ? 1.0 : cosine) + m2) - m3;
}

__device__ double MarginSlope(double cosine, double m1, double m2) {
  if (m1 == 1 && m2 == 0) return 1;
  if (cosine <= -1 || cosine >= 1) return 0;
  return m1 * sin(m1 * acos(cosine) + m2) / sqrt((1 - cosine) * (1 + cosine));
}

// `out` already holds a copy of its source. A warp takes a row, in case all of it must be filled.
template <typename S>
__global__ void __launch_bounds__(kBlock) MarginKernel(MarginArgs args) {
  const Team team(kWarp);
  const float* const margins = static_cast<const float*>(args.margins);
  for (int64_t i = team.first; i < args.batch; i += team.stride) {
    S* const out = static_cast<S*>(args.out) + i * args.classes;
    const int64_t label = args.labels[i];
    if (label < -1 || label >= args.classes) {
      const S mark = Narrow<S>(args.gradient ? 0.0f : NAN);
      for (int64_t j = team.rank; j < args.classes; j += kWarp) out[j] = mark;
    } else if (label >= 0 && team.rank == 0) {
      const double cosine = Widen(static_cast<const S*>(args.cosines)[i * args.classes + label]);
      const double m1 = margins[i], m2 = margins[args.batch + i], m3 = margins[2 * args.batch + i];
      const double result = args.gradient ? Widen(out[label]) * MarginSlope(cosine, m1, m2)
                                          : MarginValue(cosine, m1, m2, m3);
      out[label] = Narrow<S>(static_cast<float>(result));
    }
  }
}

}  // namespace

cudaError_t CombinedMarginLoss(const MarginArgs& args, cudaStream_t stream) {
  return WithStorage(args.dtype, [&](auto stored) {
    const size_t bytes = args.batch * args.classes * sizeof(stored);
    if (bytes == 0) return cudaSuccess;
    const void* const source = args.gradient ? args.gradient : args.cosines;
    if (source != args.out) {
      const cudaError_t error =
          cudaMemcpyAsync(args.out, source, bytes, cudaMemcpyDeviceToDevice, stream);
      if (error != cudaSuccess) return error;
    }
    return Launch(MarginKernel<decltype(stored)>, args.batch * kWarp, stream, args);
  });
}

}  // namespace flowext::gpu
