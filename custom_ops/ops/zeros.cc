// Zeros for a large variable. Unlike TensorFlow's own they lie on huge pages, where the head finds
// its sampled rows with far fewer page-table walks.
#include <cstring>

#include "cpu/thread_pool.h"
#include "glue/kernel.h"

namespace flowext {
namespace {

struct ZerosKernel {
  static constexpr const char* kName = "zeros";
  const int threads;

  explicit ZerosKernel(const Attributes& attributes) : threads(attributes.Threads()) {}

  void Compute(const Context& context) const {
    const Tensor sizes = context.Input(0, "sizes");
    const int64_t* const first = sizes.RequireRank(1).data<int64_t>();
    // TensorFlow aborts the process on a shape of more axes.
    if (sizes.size() > 254) Reject("sizes must have at most 254 elements, got ", sizes.size());
    const Tensor zeros = context.Output(0, Shape(first, first + sizes.size()));
    const int64_t bytes = SizeOf(zeros.dtype());
    ParallelRanges(zeros.size(), bytes, threads, [&](int64_t begin, int64_t end) {
      std::memset(zeros.data<char>() + begin * bytes, 0, (end - begin) * bytes);
    });
  }
};

const bool registered = RegisterKernel<ZerosKernel>("FlowextZeros");

}  // namespace
}  // namespace flowext
