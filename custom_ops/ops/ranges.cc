// Reads ranges of bytes from files. No stock op can seek.
#include "glue/file.h"
#include "glue/kernel.h"
#include "glue/strings.h"

namespace flowext {
namespace {

struct RangesKernel {
  static constexpr const char* kName = "read_ranges";
  explicit RangesKernel(const Attributes&) {}

  void Compute(const Context& context) const {
    const Tensor starts = context.Input(0, "starts"), lengths = context.Input(1, "lengths");
    const Tensor paths = context.Input(2, "paths");
    const int64_t count = starts.RequireRank(1).RequireIndices(0, INT64_MAX).size();
    lengths.RequireShape({count}).RequireIndices(0, INT64_MAX);
    const bool is_one_file = paths.shape().empty();
    if (!is_one_file) paths.RequireShape({count});
    const auto path = [&](int64_t i) { return paths.data<TensorString>()[is_one_file ? 0 : i].view(); };
    const int64_t* const start = starts.data<int64_t>();
    const Tensor contents = context.Output(0, {count});

    for (int64_t begin = 0, end = 0; begin < count; begin = end) {
      while (end < count && path(end) == path(begin)) ++end;
      const File file{std::string(path(begin))};
      const int64_t size = file.Size();
      const auto length = [&](int64_t i) {
        return std::max<int64_t>(std::min(size - start[i], lengths.data<int64_t>()[i]), 0);
      };
      // A cold disk then has all the requests at once, and does not wait for each in turn.
      for (int64_t i = begin + 1; i < end; ++i) file.Prefetch(start[i], length(i));
      for (int64_t i = begin; i < end; ++i) {
        const auto bytes = file.Read(start[i], length(i));
        contents.data<TensorString>()[i].Fill({bytes.get(), static_cast<size_t>(length(i))});
      }
    }
  }
};

const bool registered = RegisterKernel<RangesKernel>("FlowextReadRanges");

}  // namespace
}  // namespace flowext
