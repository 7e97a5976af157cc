// Gathers and normalises the head's centers, and takes that step back.
#include "cuda/centers.cuh"

namespace flowext::gpu {
namespace {

template <typename S, typename U>
__global__ void __launch_bounds__(kBlock) UnitKernel(CenterArgs args, int64_t count, U* units) {
  const Team warp(kWarp);
  const int64_t features = args.features;
  for (int64_t j = warp.first; j < count; j += warp.stride) {
    U* const unit = units + j * features;
    if (j >= args.classes * args.sub_centers) {
      const Features zeros{};
      ForEachFeatures(warp, features, [&](int64_t d) { StoreFloats(unit, d, features, zeros); });
      continue;
    }
    const Center<S> center(args, j);
    float square = 0;
    ForEachFeatures(warp, features, [&](int64_t d) {
      const Features w = center.At(d);
#pragma unroll
      for (int k = 0; k < kFeatures; ++k) square += w.at[k] * w.at[k];
    });
    const Norm norm(warp.Sum(square), args.epsilon, center.exists);
    ForEachFeatures(warp, features, [&](int64_t d) {
      Features w = center.At(d);
#pragma unroll
      for (int k = 0; k < kFeatures; ++k) w.at[k] *= norm.inverse;
      StoreFloats(unit, d, features, w);
    });
  }
}

template <typename S, typename G>
__global__ void __launch_bounds__(kBlock)
    UnitGradKernel(CenterArgs args, const G* d_units, S* d_centers) {
  const Team warp(kWarp);
  const int64_t features = args.features;
  for (int64_t j = warp.first; j < args.classes * args.sub_centers; j += warp.stride) {
    const Center<S> center(args, j);
    const CenterGradient<S, G> gradient(args, warp, center, d_units + j * features);
    ForEachFeatures(warp, features, [&](int64_t d) {
      StoreFloats(d_centers + j * features, d, features, gradient.At(d, center.At(d)));
    });
  }
}

}  // namespace

cudaError_t UnitCenters(const CenterArgs& args, DType dtype, int64_t count, void* units,
                        cudaStream_t stream) {
  return WithStorage(args.dtype, [&](auto stored) {
    return WithStorage(dtype, [&](auto unit) {
      using U = decltype(unit);
      return Launch(UnitKernel<decltype(stored), U>, count * kWarp, stream, args, count,
                    static_cast<U*>(units));
    });
  });
}

cudaError_t UnitCentersGrad(const CenterArgs& args, const UnitGradients& d_units, void* d_centers,
                            cudaStream_t stream) {
  return WithStorage(args.dtype, [&](auto stored) {
    return WithGradients(d_units, [&](auto gradient) {
      using S = decltype(stored);
      using G = decltype(gradient);
      return Launch(UnitGradKernel<S, G>, args.classes * args.sub_centers * kWarp, stream, args,
                    static_cast<const G*>(d_units.values), static_cast<S*>(d_centers));
    });
  });
}

}  // namespace flowext::gpu
