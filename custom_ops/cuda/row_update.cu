// The optimizers' updates of the centers: the twins of `cpu/simd/row_update.h`.
//
// A warp takes a center. Its row, its gradient and its slots cross the memory bus once each way.
#include <type_traits>

#include "cuda/centers.cuh"
#include "cuda/philox.cuh"

namespace flowext::gpu {
namespace {

struct Rule {
  __device__ Rule(CenterAction action, const float* hyper)
      : action(action),
        scale(hyper[kGradientScale]),
        l1(hyper[kL1]),
        l2(hyper[kL2]),
        rate(hyper[kRate]),
        decay(rate * hyper[kDecay]),
        beta1(hyper[kBeta1]),
        beta2(hyper[kBeta2]),
        epsilon(hyper[kEpsilon]) {}

  __device__ void Apply(float gradient, float& w, float& first, float& second) const {
    const float g = scale * gradient + l2 * w + (w > 0 ? l1 : w < 0 ? -l1 : 0);
    float step = -rate * g;
    if (action == CenterAction::kAdam) {
      first = beta1 * first + (1 - beta1) * g;
      second = beta2 * second + (1 - beta2) * g * g;
      step = -rate * first / (sqrtf(second) + epsilon);
    } else if (action != CenterAction::kSgd) {
      first = beta1 * first + step;
      step = action == CenterAction::kNesterov ? beta1 * first + step : first;
    }
    w += step - decay * w;
  }

  CenterAction action;
  float scale, l1, l2, rate, decay, beta1, beta2, epsilon;
};

// A bfloat16 neighbour of `value`: the farther from zero as often as `value` is near it.
__device__ inline float RoundStochastically(float value, uint32_t noise) {
  const uint32_t bits = __float_as_uint(value), exponent = 0x7f800000;
  if ((bits & exponent) == exponent) return value;  // A carry could make a NaN infinite, or 0.
  return __uint_as_float((bits + (noise & 0xffff)) & 0xffff0000);
}

template <typename S, typename Slot, typename G>
__global__ void __launch_bounds__(kBlock)
    UpdateKernel(CenterArgs args, const G* d_units, UpdateArgs update) {
  const Team warp(kWarp);
  const Rule rule(update.action, update.hyper);
  const bool has_first = update.action != CenterAction::kSgd;
  const bool has_second = update.action == CenterAction::kAdam;
  const int64_t features = args.features;
  for (int64_t j = warp.first; j < args.classes * args.sub_centers; j += warp.stride) {
    const Center<S> center(args, j);
    if (!center.exists) continue;
    const CenterGradient<S, G> gradient(args, warp, center, d_units + j * features);
    const auto slot = [&](void* all) { return static_cast<Slot*>(all) + center.offset; };
    ForEachFeatures(warp, features, [&](int64_t d) {
      Features w = center.At(d), first{}, second{};
      if (has_first) first = LoadFloats<kFeatures>(slot(update.slots[0]), d, features);
      if (has_second) second = LoadFloats<kFeatures>(slot(update.slots[1]), d, features);
      const Features g = gradient.At(d, w);
#pragma unroll
      for (int k = 0; k < kFeatures; ++k) rule.Apply(g.at[k], w.at[k], first.at[k], second.at[k]);

      if (std::is_same_v<S, BFloat16> && update.words) {
        // The counter is the pack's place in the table, so no order or chunking of rows changes it.
        const Philox noise(update.words[0], update.words[1], center.offset + d);
#pragma unroll
        for (int k = 0; k < kFeatures; ++k) {
          // A word's two halves and their sum are independent in pairs.
          const uint32_t low = noise.at[k], high = low >> 16;
          w.at[k] = RoundStochastically(w.at[k], low);
          if (!std::is_same_v<Slot, BFloat16>) continue;
          first.at[k] = RoundStochastically(first.at[k], high);
          second.at[k] = RoundStochastically(second.at[k], low + high);
        }
      }
      StoreFloats(static_cast<S*>(update.centers) + center.offset, d, features, w);
      if (has_first) StoreFloats(slot(update.slots[0]), d, features, first);
      if (has_second) StoreFloats(slot(update.slots[1]), d, features, second);
    });
  }
}

}  // namespace

cudaError_t UpdateCenters(const CenterArgs& args, const UnitGradients& d_units,
                          const UpdateArgs& update, cudaStream_t stream) {
  const auto launch = [&](auto stored, auto slot) {
    return WithGradients(d_units, [&](auto gradient) {
      using G = decltype(gradient);
      return Launch(UpdateKernel<decltype(stored), decltype(slot), G>,
                    args.classes * args.sub_centers * kWarp, stream, args,
                    static_cast<const G*>(d_units.values), update);
    });
  };
  if (update.slot_dtype == DType::kFloat32) {
    return WithStorage(args.dtype, [&](auto stored) { return launch(stored, float{}); });
  }
  const bool is_short = update.slot_dtype == DType::kBFloat16 && args.dtype == DType::kBFloat16;
  return is_short ? launch(BFloat16{}, BFloat16{}) : cudaErrorInvalidValue;
}

}  // namespace flowext::gpu
