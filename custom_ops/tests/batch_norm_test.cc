#include "cpu/batch_norm.h"

#include <cmath>

#include "tests/harness.h"

namespace flowext::testing {
namespace {

constexpr double kEpsilon = 0.01;

// The mean over the rows of `at(cell, channel)`.
template <typename At>
Values ColumnMeans(int64_t rows, int64_t channels, At at) {
  Values means(channels);
  for (int64_t i = 0; i < rows * channels; ++i) means[i % channels] += at(i, i % channels) / rows;
  return means;
}

void Check(DType dtype, int64_t rows, int64_t channels, bool adds, bool relu, int threads) {
  Case(dtype, rows, channels, adds, relu, threads);
  const DType wide = ComputeType(dtype);
  const int64_t size = rows * channels;
  const Array x = Array::Uniform(dtype, size, 1, 3), addend = Array::Uniform(dtype, size, -1, 1);
  const Array gamma = Array::Uniform(wide, channels, -1, 1);
  const Array beta = Array::Uniform(wide, channels, -1, 1);

  const Array mean(wide, channels), variance(wide, channels);
  const Batch2D batch{dtype, rows, channels, x.data()};
  BatchMoments(batch, mean.data(), variance.data(), threads);
  const Values center = ColumnMeans(rows, channels, [&](auto i, auto) { return x[i]; });
  const Values spread =
      ColumnMeans(rows, channels, [&](auto i, auto c) { return std::pow(x[i] - center[c], 2); });
  CHECK_CLOSE(mean, center);
  CHECK_CLOSE(variance, spread);

  const auto inverse = [&](int64_t c) { return 1 / std::sqrt(spread[c] + kEpsilon); };
  const auto unit = [&](int64_t i, int64_t c) { return (x[i] - center[c]) * inverse(c); };
  const NormInputs inputs{batch, mean.data(), variance.data(), gamma.data(), kEpsilon};
  const Array y(dtype, size);
  BatchNorm(inputs, beta.data(), adds ? addend.data() : nullptr, relu, y.data(), threads);
  Values expected(size);
  for (int64_t i = 0; i < size; ++i) {
    const int64_t c = i % channels;
    expected[i] = unit(i, c) * gamma[c] + beta[c] + (adds ? addend[i] : 0);
    if (relu && expected[i] < 0) expected[i] = 0;
  }
  CHECK_WITHIN(y, expected, Tolerance(dtype), 1);

  const Array gradient = Array::Uniform(dtype, size, -1, 1), d_x(dtype, size);
  const Array d_addend(dtype, adds && relu ? size : 0);
  const Array d_gamma(wide, channels), d_beta(wide, channels);
  BatchNormGrad(inputs, relu ? y.data() : nullptr, gradient.data(),
                {d_x.data(), d_addend.data(), d_gamma.data(), d_beta.data()}, threads);
  Values passed = gradient.values();
  for (int64_t i = 0; relu && i < size; ++i) passed[i] = y[i] > 0 ? passed[i] : 0;
  Values shift = ColumnMeans(rows, channels, [&](auto i, auto) { return passed[i]; });
  Values tilt = ColumnMeans(rows, channels, [&](auto i, auto c) { return passed[i] * unit(i, c); });
  for (int64_t i = 0; i < size; ++i) {
    const int64_t c = i % channels;
    expected[i] = (passed[i] - shift[c] - unit(i, c) * tilt[c]) * gamma[c] * inverse(c);
  }
  for (int64_t c = 0; c < channels; ++c) shift[c] *= rows, tilt[c] *= rows;
  CHECK_WITHIN(d_x, expected, Tolerance(dtype), 1);
  CHECK_WITHIN(d_beta, shift, Tolerance(wide), 1);
  CHECK_WITHIN(d_gamma, tilt, Tolerance(wide), 1);
  if (adds && relu) CHECK_EQUAL(d_addend, passed);
}

TEST(BatchNormAtEveryTypeAndSize) {
  for (const DType dtype : kFloats) {
    for (const int64_t channels : {1, 3, 16, 33, 129}) {
      for (const int64_t rows : {1, 2, 47, 130}) {
        for (int mode = 0; mode < 4; ++mode) Check(dtype, rows, channels, mode & 1, mode & 2, 1);
      }
    }
  }
}

TEST(BatchNormOnThreadsFromSeveralCallers) {
  Concurrently([] { Check(DType::kFloat32, 4001, 37, RandomIndex(0, 2), RandomIndex(0, 2), 3); });
}

}  // namespace
}  // namespace flowext::testing
