#include "cpu/batch_norm.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "cpu/dispatch.h"
#include "cpu/memory.h"
#include "cpu/thread_pool.h"

namespace flowext {
namespace {

// A value for each channel.
using Channels = std::vector<double>;

struct Sums {
  Channels first, second;
};

// Cuts a matrix into tasks. The number of threads has no say, so it changes no sum.
class Tasks {
 public:
  Tasks(const Batch2D& batch, int threads)
      : batch_(batch),
        threads_(threads),
        width_(batch.channels * CeilDiv(kLeastWidth, batch.channels)),
        size_(batch.rows * batch.channels),
        step_(width_ * std::max({kLeastLines, kLeastElements / width_,
                                 CeilDiv(size_ / width_, kMostTasks)})),
        count_(CeilDiv(size_, step_)) {}

  // `values`, repeated to the width of a line.
  template <typename T, typename From>
  std::vector<T> Line(const From* values) const {
    std::vector<T> line(width_);
    for (int64_t j = 0; j < width_; j += batch_.channels) {
      std::copy_n(values, batch_.channels, &line[j]);
    }
    return line;
  }

  // Runs `task(lines, index)` on all of the matrix.
  template <typename Task>
  void Run(Task task) const {
    ParallelFor(count_, threads_, [&](int64_t index, int) {
      const int64_t start = index * step_, size = std::min(step_, size_ - start);
      const int64_t rest = size % width_;
      task(Lines{batch_.dtype, start, size / width_, width_}, index);
      if (rest) task(Lines{batch_.dtype, start + size - rest, 1, rest}, index);
    });
  }

  // The totals of what `task(lines, first, second)` adds to two lines.
  template <typename Task>
  Sums Sum(Task task) const {
    const int64_t stride = RoundUp(width_, 8);  // No two tasks share a cache line.
    Scratch<double> parts(2 * count_ * stride);
    parts.Zero();
    const auto part = [&](int64_t index) { return parts.get() + 2 * index * stride; };
    Run([&](const Lines& lines, int64_t index) { task(lines, part(index), part(index) + stride); });
    Sums sums{Channels(batch_.channels), Channels(batch_.channels)};
    for (int64_t index = 0; index < count_; ++index) {
      for (int64_t j = 0; j < width_; j += batch_.channels) {
        for (int64_t c = 0; c < batch_.channels; ++c) {
          sums.first[c] += part(index)[j + c];
          sums.second[c] += part(index)[stride + j + c];
        }
      }
    }
    return sums;
  }

 private:
  static constexpr int64_t kLeastWidth = 128, kLeastLines = 32, kLeastElements = 1 << 16;
  static constexpr int64_t kMostTasks = 256;
  const Batch2D batch_;
  const int threads_;
  const int64_t width_, size_, step_, count_;
};

template <typename T>
void Moments(const Batch2D& batch, T* mean, T* variance, int threads) {
  const NormKernels& simd = ActiveKernels().norm;
  const Tasks tasks(batch, threads);
  // Distances from the first row cannot swamp the variance, as a large mean would. They cost at
  // most log2(rows) of a double's bits, which only doubles would miss: those go round again.
  Channels center(batch.channels), unused(batch.channels);
  const Lines first_row{batch.dtype, 0, std::min<int64_t>(batch.rows, 1), batch.channels};
  simd.moment_sums(first_row, batch.x, Channels(batch.channels).data(), center.data(),
                   unused.data());
  for (size_t pass = 0; pass < sizeof(T) / sizeof(float); ++pass) {
    const Channels line = tasks.Line<double>(center.data());
    const Sums sums = tasks.Sum([&](const Lines& lines, double* first, double* second) {
      simd.moment_sums(lines, batch.x, line.data(), first, second);
    });
    const double rows = batch.rows;
    for (int64_t c = 0; c < batch.channels; ++c) {
      const double offset = sums.first[c] / rows;
      mean[c] = center[c] += offset;
      variance[c] = std::max(sums.second[c] / rows - offset * offset, 0.0);  // NaN stays.
    }
  }
}

// What the forward and the backward pass both derive from the inputs.
template <typename T>
struct Affine {
  Channels inverse_deviation;
  std::vector<T> center, slope;

  Affine(const NormInputs& inputs, const Tasks& tasks)
      : inverse_deviation(inputs.channels),
        center(tasks.Line<T>(static_cast<const T*>(inputs.mean))) {
    Channels slopes(inputs.channels);
    for (int64_t c = 0; c < inputs.channels; ++c) {
      const double variance = static_cast<const T*>(inputs.variance)[c];
      inverse_deviation[c] = 1 / std::sqrt(variance + inputs.epsilon);
      slopes[c] = static_cast<const T*>(inputs.gamma)[c] * inverse_deviation[c];
    }
    slope = tasks.Line<T>(slopes.data());
  }
};

template <typename T>
void Forward(const NormInputs& inputs, const void* beta, const void* addend, bool relu, void* y,
             int threads) {
  const NormKernels& simd = ActiveKernels().norm;
  const Tasks tasks(inputs, threads);
  const Affine<T> affine(inputs, tasks);
  const std::vector<T> shift = tasks.Line<T>(static_cast<const T*>(beta));
  tasks.Run([&](const Lines& lines, int64_t) {
    simd.normalize(lines, inputs.x, affine.center.data(), affine.slope.data(), shift.data(), addend,
                   relu, y);
  });
}

template <typename T>
void Backward(const NormInputs& inputs, const void* y, const void* gradient, const NormGradients& d,
              int threads) {
  const NormKernels& simd = ActiveKernels().norm;
  const Tasks tasks(inputs, threads);
  const Affine<T> affine(inputs, tasks);
  void* const passed = d.addend ? d.addend : d.x;
  Sums sums = tasks.Sum([&](const Lines& lines, double* first, double* second) {
    simd.gradient_sums(lines, gradient, y, inputs.x, affine.center.data(), passed, first, second);
  });
  for (int64_t c = 0; c < inputs.channels; ++c) {
    const double inverse = affine.inverse_deviation[c];
    static_cast<T*>(d.beta)[c] = sums.first[c];
    static_cast<T*>(d.gamma)[c] = inputs.rows ? sums.second[c] * inverse : 0;
    sums.first[c] /= inputs.rows;
    sums.second[c] *= inverse * inverse / inputs.rows;
  }
  const auto shift = tasks.Line<T>(sums.first.data()), tilt = tasks.Line<T>(sums.second.data());
  tasks.Run([&](const Lines& lines, int64_t) {
    simd.input_gradient(lines, y ? passed : gradient, inputs.x, affine.center.data(),
                        affine.slope.data(), shift.data(), tilt.data(), d.x);
  });
}

}  // namespace

void BatchMoments(const Batch2D& batch, void* mean, void* variance, int threads) {
  if (batch.channels == 0) return;
  if (batch.dtype == DType::kFloat64) {
    Moments(batch, static_cast<double*>(mean), static_cast<double*>(variance), threads);
  } else {
    Moments(batch, static_cast<float*>(mean), static_cast<float*>(variance), threads);
  }
}

void BatchNorm(const NormInputs& inputs, const void* beta, const void* addend, bool relu, void* y,
               int threads) {
  if (inputs.channels == 0) return;
  const auto forward = inputs.dtype == DType::kFloat64 ? Forward<double> : Forward<float>;
  forward(inputs, beta, addend, relu, y, threads);
}

void BatchNormGrad(const NormInputs& inputs, const void* y, const void* gradient,
                   const NormGradients& d, int threads) {
  if (inputs.channels == 0) return;
  const auto backward = inputs.dtype == DType::kFloat64 ? Backward<double> : Backward<float>;
  backward(inputs, y, gradient, d, threads);
}

}  // namespace flowext
