#include "cpu/fused_scale_tril.h"

#include <cmath>

#include "tests/harness.h"

namespace flowext::testing {
namespace {

void Check(const Array& x, int64_t rows, int64_t columns, int64_t diagonal, double factor,
           bool in_place, int threads) {
  const DType dtype = x.dtype();
  Case(dtype, x.size(), rows, columns, diagonal, factor, in_place, threads);
  const Array scale(dtype, Values{factor}), fill(dtype, Values{-7});
  Values expected = x.values();
  for (int64_t at = 0; at < x.size(); ++at) {
    const bool kept = at % columns - at / columns % rows <= diagonal;
    expected[at] = kept ? scale[0] * expected[at] : fill[0];
  }
  const Array y = in_place ? x : Array(dtype, x.size());
  FusedScaleTril({dtype, x.size() / (rows * columns), rows, columns, diagonal, scale.data(),
                  fill.data(), in_place ? y.data() : x.data(), y.data()},
                 threads);
  // One product, rounded once.
  CHECK_EQUAL(y, Array(dtype, expected).values());
}

TEST(TrilAtEveryTypeSizeAndDiagonal) {
  for (const DType dtype : {DType::kFloat32, DType::kFloat64, DType::kFloat16, DType::kBFloat16,
                            DType::kInt8, DType::kUInt8, DType::kInt16, DType::kInt32,
                            DType::kInt64}) {
    for (const int64_t columns : {1, 2, 7, 15, 16, 17, 31, 32, 33, 63, 64, 65, 129}) {
      for (const int64_t diagonal : {INT64_MIN, int64_t{-2}, int64_t{0}, columns - 3, INT64_MAX}) {
        const int64_t rows = RandomIndex(1, 20);
        const Array x = Array::Uniform(dtype, RandomIndex(1, 4) * rows * columns, -120, 120);
        Check(x, rows, columns, diagonal, -3.3, RandomIndex(0, 2), 1);
      }
    }
  }
}

TEST(TrilRoundsEveryHalfValue) {
  for (const DType dtype : {DType::kFloat16, DType::kBFloat16}) {
    const Array x(dtype, 1 << 16);
    for (int64_t bits = 0; bits < x.size(); ++bits) {
      x.data<uint16_t>()[bits] = bits;
      // The kernels flush float32's denormals to zero.
      if (std::abs(x[bits]) < 0x1p-124) x.Set(bits, 0);
    }
    for (const double factor : {1.0, 0.375, 1.5}) Check(x, 1, x.size(), INT64_MAX, factor, false, 1);
  }
}

TEST(TrilOnThreadsFromSeveralCallers) {
  Concurrently([] {
    const Array x = Array::Uniform(DType::kFloat64, 7 * 131 * 257, -1, 1);
    Check(x, 131, 257, 5, 0.5, RandomIndex(0, 2), 3);
  });
}

}  // namespace
}  // namespace flowext::testing
