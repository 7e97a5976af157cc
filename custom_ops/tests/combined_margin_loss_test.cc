#include "cpu/combined_margin_loss.h"

#include <algorithm>
#include <cmath>

#include "tests/harness.h"

namespace flowext::testing {
namespace {

void Check(DType dtype, int64_t batch, int64_t classes, bool backward, bool in_place, int threads) {
  Case(dtype, batch, classes, backward, in_place, threads);
  const Array cosines = Array::Uniform(dtype, batch * classes, -0.95, 0.95);
  const Array gradient = Array::Uniform(dtype, batch * classes, -1, 1);
  const Array margins = Array::Uniform(ComputeType(dtype), 3 * batch, 0.2, 1.4);
  const Array labels(DType::kInt64, batch);
  const Array& source = backward ? gradient : cosines;
  Values expected = source.values();
  for (int64_t i = 0; i < batch; ++i) {
    const int64_t label = i == batch - 1 ? classes - 1 : RandomIndex(-1, classes);
    labels.Set(i, label);
    if (label < 0) continue;
    const int64_t cell = i * classes + label;
    if (i % 5 == 1) cosines.Set(cell, RandomIndex(-6, 7) / 4.0);  // At and beyond 1 and -1.
    if (i % 3 == 2) margins.Set(i, 1), margins.Set(batch + i, 0);
    const double m1 = margins[i], m2 = margins[batch + i], m3 = margins[2 * batch + i];
    const double cosine = cosines[cell], angle = std::acos(std::clamp(cosine, -1.0, 1.0));
    double value = std::cos(m1 * angle + m2) - m3;
    double slope = std::abs(cosine) < 1 ? m1 * std::sin(m1 * angle + m2) / std::sin(angle) : 0;
    if (m1 == 1 && m2 == 0) value = cosine - m3, slope = 1;
    expected[cell] = backward ? gradient[cell] * slope : value;
  }
  const Array fresh(dtype, in_place ? 0 : batch * classes);
  const Array& out = in_place ? source : fresh;
  CombinedMarginLoss({dtype, batch, classes, labels.data<int64_t>(), margins.data(), cosines.data(),
                      backward ? gradient.data() : nullptr, out.data()},
                     threads);
  CHECK_CLOSE(out, expected);
}

TEST(MarginAtEveryTypeAndSize) {
  for (const DType dtype : kFloats) {
    for (const int64_t classes : {1, 2, 15, 16, 17, 33, 65, 257}) {
      for (const int64_t batch : {1, 3, 33}) {
        for (int mode = 0; mode < 4; ++mode) Check(dtype, batch, classes, mode & 1, mode & 2, 1);
      }
    }
  }
}

TEST(MarginOnThreadsFromSeveralCallers) {
  Concurrently([] {
    Check(DType::kFloat64, 67, 3001, RandomIndex(0, 2), false, 3);
    Check(DType::kFloat32, 3001, 5, RandomIndex(0, 2), true, 3);
  });
}

}  // namespace
}  // namespace flowext::testing
