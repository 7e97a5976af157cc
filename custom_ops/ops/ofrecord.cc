#include "cpu/ofrecord.h"

#include <algorithm>

#include "glue/file.h"
#include "glue/kernel.h"
#include "glue/strings.h"

namespace flowext {
namespace {

constexpr int64_t kHeader = 8;

int64_t Scalar(const Context& context, int index, const char* name) {
  return *context.Input(index, name).RequireShape({}).data<int64_t>();
}

std::string Text(const Context& context, int index, const char* name) {
  return std::string(context.Input(index, name).RequireShape({}).data<TensorString>()->view());
}

int64_t LengthAt(const char* header) {
  int64_t length;
  std::memcpy(&length, header, kHeader);
  return length;
}

// Reads the whole records in the next block, and at least one. It stops before a bad length, and
// the caller explains that.
struct ReadKernel {
  static constexpr const char* kName = "ofrecord";
  explicit ReadKernel(const Attributes&) {}

  void Compute(const Context& context) const {
    const File file(Text(context, 0, "path"));
    const int64_t offset = Scalar(context, 1, "offset"), size = Scalar(context, 2, "size");
    const int64_t limit = Scalar(context, 3, "limit"), block = Scalar(context, 4, "block");
    if (offset < 0 || offset > size || block < kHeader) {
      Reject("cannot read a block of ", block, " at offset ", offset, " of ", size, " bytes");
    }
    const int64_t left = size - offset;
    const auto fits = [&](int64_t length, int64_t room) {
      return length > 0 && length <= limit && length <= room - kHeader;
    };
    const int64_t first = left < kHeader ? 0 : LengthAt(file.Read(offset, kHeader).get());
    const int64_t held = fits(first, left) ? std::clamp(block, first + kHeader, left) : 0;
    const auto bytes = file.Read(offset, held);

    std::vector<std::string_view> found;
    int64_t used = 0;
    while (held - used >= kHeader) {
      const int64_t length = LengthAt(bytes.get() + used);
      if (!fits(length, held - used)) break;
      found.emplace_back(bytes.get() + used + kHeader, length);
      used += kHeader + length;
    }
    const Tensor records = context.Output(0, {static_cast<int64_t>(found.size())});
    for (size_t i = 0; i < found.size(); ++i) records.data<TensorString>()[i].Fill(found[i]);
    *context.Output(1, {}).data<int64_t>() = used;
    *context.Output(2, {}).data<int64_t>() = first;
  }
};

struct FeatureKernel {
  static constexpr const char* kName = "ofrecord";
  const int64_t width;
  const bool with_strings;

  explicit FeatureKernel(const Attributes& attributes)
      : width(attributes.Int("width")), with_strings(attributes.Int("with_strings")) {}

  void Compute(const Context& context) const {
    const Tensor records = context.Input(0, "records");
    const int64_t count = records.RequireRank(1).size();
    const std::string key = Text(context, 1, "key");
    const Tensor kinds = context.Output(0, {count}), counts = context.Output(1, {count});
    const Tensor values = context.Output(2, {count, width}), strings = context.Output(3, {count});
    if (count == 0) return;  // No array then bounds `width`.
    const int64_t stride = width * SizeOf(values.dtype());
    for (int64_t i = 0; i < count; ++i) {
      const Feature feature = ReadFeature(records.data<TensorString>()[i].view(), key,
                                          values.dtype(), width, values.data<char>() + i * stride);
      kinds.data<FeatureKind>()[i] = feature.kind;
      counts.data<int64_t>()[i] = feature.count;
      if (with_strings) strings.data<TensorString>()[i].Fill(feature.bytes);
    }
  }
};

const bool registered = RegisterKernel<ReadKernel>("FlowextReadRecords") &&
                        RegisterKernel<FeatureKernel>("FlowextRecordFeature");

}  // namespace
}  // namespace flowext
