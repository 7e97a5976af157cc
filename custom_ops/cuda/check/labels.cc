// Checks `combined_margin_loss` and `partial_fc_sample`.
#include <algorithm>
#include <cmath>

#include "cpu/partial_fc_sample.h"
#include "cuda/check/harness.h"

namespace flowext::check {
namespace {

using Integers = std::vector<int64_t>;

// A fifth are -1. With `bad`, another fifth are out of range.
Integers RandomLabels(int64_t batch, int64_t classes, bool bad) {
  const int64_t wrong[] = {classes, -2, INT64_MAX, INT64_MIN};
  Integers labels(batch);
  for (int64_t i = 0; i < batch; ++i) {
    labels[i] = bad && i % 5 == 1         ? wrong[i / 5 % 4]
                : i % 5 == 3 || !classes ? -1
                                         : int64_t(RandomBits() % classes);
  }
  return labels;
}

// The CPU kernels take no bad label.
Integers Ignoring(Integers labels, int64_t classes) {
  for (int64_t& label : labels) label = label < 0 || label >= classes ? -1 : label;
  return labels;
}

// The first `skipped` rows on the device have the label -1, and are there to reach large indices.
void CheckMarginCase(DType dtype, int64_t batch, int64_t classes, bool in_place,
                     int64_t skipped = 0) {
  Begin(Format("combined_margin_loss %s (%ld, %ld)%s", NameOf(dtype), skipped + batch, classes,
               in_place ? ", in place" : ""));
  const Integers labels = RandomLabels(batch, classes, true), valid = Ignoring(labels, classes);
  Array cosines = Array::Random(dtype, batch * classes, -1, 1);
  const Array dy = Array::Random(dtype, cosines.size, -1, 1);
  Array margins(DType::kFloat32, 3 * batch), all_margins(DType::kFloat32, 3 * (skipped + batch));
  for (int64_t i = 0; i < batch; ++i) {
    const float ends[] = {1, -1, 1.5f, NAN};
    if (i % 7 == 6 && valid[i] >= 0) cosines.Set(i * classes + valid[i], ends[i / 7 % 4]);
    const bool linear = i % 3 == 2;
    const float own[] = {linear ? 1 : Uniform(1, 2), linear ? 0 : Uniform(0, 1), Uniform(0, 1)};
    for (int m = 0; m < 3; ++m) {
      margins.Set(m * batch + i, own[m]);
      all_margins.Set(m * (skipped + batch) + skipped + i, own[m]);
    }
  }
  Integers all_labels(skipped, -1);
  all_labels.insert(all_labels.end(), labels.begin(), labels.end());
  const Device d_labels(Array::Integers(all_labels)), d_margins(all_margins);
  const int64_t first = skipped * classes, all = first + cosines.size;

  for (const bool backward : {false, true}) {
    Array expected(dtype, cosines.size);
    if (cosines.size > 0) {
      CombinedMarginLoss({dtype, batch, classes, valid.data(), margins.data(), cosines.data(),
                          backward ? dy.data() : nullptr, expected.data()},
                         kCpuThreads);
    }
    for (int64_t at = 0; at < cosines.size; ++at) {
      if (labels[at / classes] != valid[at / classes]) expected.Set(at, backward ? 0 : NAN);
    }
    Device d_cosines(dtype, all, 1), d_dy(dtype, backward ? all : 0);
    const Device fresh(dtype, in_place ? 0 : all);
    const Device& out = !in_place ? fresh : backward ? d_dy : d_cosines;
    d_cosines.Write(cosines, first);
    if (backward) d_dy.Write(dy, first);
    Require(gpu::CombinedMarginLoss(
                {dtype, skipped + batch, classes, d_labels.data<int64_t>(), d_margins.data(),
                 d_cosines.data(), backward ? d_dy.data() : nullptr, out.data()},
                Stream()),
            "launching");
    Expect(backward ? "d_cosines" : "logits", out.Read(first, cosines.size), expected, 1e-6, 1);
  }
}

// With a `mask` of few bits, most draws collide.
void CheckSampleCase(int64_t batch, int64_t classes, int64_t num_sample, bool bad = false,
                     uint64_t mask = ~uint64_t{0}) {
  Begin(Format("partial_fc_sample %ld of %ld classes, batch %ld%s", num_sample, classes, batch,
               bad ? ", bad labels" : ""));
  const Integers labels = RandomLabels(batch, classes, bad), valid = Ignoring(labels, classes);
  Integers bits(num_sample), mapped(batch), sampled(num_sample, -1);
  for (int64_t& word : bits) word = static_cast<int64_t>(RandomBits() & mask);
  const Integers positives = DistinctLabels(valid.data(), batch);
  const int64_t found = positives.size();
  if (num_sample <= classes) {
    // A sample that is too small for the positives is the start of one that just holds them.
    const int64_t room = std::max(num_sample, found);
    Integers words = bits;
    words.resize(room), sampled.resize(room);
    PartialFcSample({classes, room, batch, valid.data(), positives.data(), found, words.data(),
                     mapped.data(), sampled.data()},
                    kCpuThreads);
    sampled.resize(num_sample);
  }
  for (int64_t i = 0; i < batch; ++i) {
    const bool lost = labels[i] != valid[i] || num_sample > classes || mapped[i] > num_sample;
    mapped[i] = labels[i] == -1 ? -1 : lost ? num_sample : mapped[i];
  }

  const Device d_classes(Array::Integers({classes})), d_labels(Array::Integers(labels));
  const Device d_bits(Array::Integers(bits)), d_mapped(DType::kInt64, batch);
  const Device d_sampled(Array::Integers(Integers(num_sample, -7)));
  const Device scratch(Array::Integers(Integers(gpu::SampleScratchSize(batch, num_sample), 3)));
  Require(gpu::PartialFcSample({num_sample, batch, d_classes.data<int64_t>(),
                                d_labels.data<int64_t>(), d_bits.data<int64_t>(),
                                d_mapped.data<int64_t>(), d_sampled.data<int64_t>(),
                                scratch.data<int64_t>()},
                               Stream()),
          "launching");
  Expect("mapped", d_mapped.Read(), Array::Integers(mapped), 0);
  Expect("sampled", d_sampled.Read(), Array::Integers(sampled), 0);
}

}  // namespace

void CheckMargin(const Options& options) {
  for (const DType dtype : kFloats) {
    for (const bool in_place : {false, true}) {
      const int64_t shapes[][2] = {{0, 5}, {3, 0}, {1, 1}, {31, 33}, {70, 7}, {9, 1000}};
      for (const auto& shape : shapes) CheckMarginCase(dtype, shape[0], shape[1], in_place);
      if (!options.small) CheckMarginCase(dtype, 300000, 3, in_place);
    }
  }
  if (options.has_memory) CheckMarginCase(DType::kFloat16, 3, 1 << 20, true, 2048);
}

void CheckSample(const Options& options) {
  const int64_t sizes[][3] = {{0, 0, 0},       {0, 9, 4},       {4, 9, 0},      {1, 1, 1},
                              {31, 40, 33},    {32, 40, 40},    {33, 9, 9},     {70, 500, 257},
                              {70, 3000, 2999}, {128, 90000, 2048}, {70, 500, 20},  {5, 9, 10},
                              {40, int64_t{1} << 40, 700}, {40, INT64_MAX, 100}};
  for (const auto& size : sizes) {
    for (const bool bad : {false, true}) CheckSampleCase(size[0], size[1], size[2], bad);
  }
  CheckSampleCase(20, 5000, 1500, false, 15);
  CheckSampleCase(20, 1510, 1500, false, 1023);
  if (options.small) return;
  CheckSampleCase(8192, 1000000, 100000);
  CheckSampleCase(1024, 10000000, 9000000);
}

}  // namespace flowext::check
