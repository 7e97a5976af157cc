#include "cuda/launchers.h"
#include "cuda/packs.cuh"

namespace flowext::gpu {
namespace {

// Packs run over the flat tensor, so rows of any length get whole vectors.
template <typename S>
__global__ void __launch_bounds__(kBlock) TrilKernel(TrilArgs args) {
  constexpr int N = kWidest<S>;
  const float scale = Widen(*static_cast<const S*>(args.scale));
  const S fill = *static_cast<const S*>(args.fill);
  const int64_t size = args.matrices * args.rows * args.columns;
  for (int64_t at = ThreadIndex() * N; at < size; at += ThreadCount() * N) {
    const int64_t row = at / args.columns;
    int64_t i = row % args.rows, j = at - row * args.columns;
    unsigned kept = 0;
    if (j + N <= args.columns) {
      kept = Inside<N>(j, i + args.diagonal + 1);
    } else {
#pragma unroll
      for (int k = 0; k < N; ++k) {
        kept |= unsigned{j <= i + args.diagonal} << k;
        if (++j < args.columns) continue;
        j = 0;
        if (++i == args.rows) i = 0;
      }
    }
    Pack<S, N> pack{};
    if (kept != 0) pack = Load<N>(static_cast<const S*>(args.x), at, size);
#pragma unroll
    for (int k = 0; k < N; ++k) {
      const S scaled = Narrow<S>(scale * Widen(pack.at[k]));
      pack.at[k] = Has(kept, k) ? scaled : fill;
    }
    Store(static_cast<S*>(args.y), at, size, pack);
  }
}

}  // namespace

cudaError_t FusedScaleTril(const TrilArgs& args, cudaStream_t stream) {
  TrilArgs bounded = args;
  bounded.diagonal = std::clamp(args.diagonal, -args.rows, args.columns);
  const int64_t size = args.matrices * args.rows * args.columns;
  return WithStorage(args.dtype, [&](auto stored) {
    using S = decltype(stored);
    return Launch(TrilKernel<S>, CeilDiv(size, kWidest<S>), stream, bounded);
  });
}

}  // namespace flowext::gpu
