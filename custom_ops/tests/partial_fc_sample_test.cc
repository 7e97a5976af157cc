#include "cpu/partial_fc_sample.h"

#include <algorithm>
#include <set>

#include "tests/harness.h"

namespace flowext::testing {
namespace {

using Indices = std::vector<int64_t>;

// Floyd's algorithm on the ranks of the other classes, and a walk from each rank to its class.
Indices Sample(const Indices& positives, int64_t classes, const Indices& bits) {
  Indices sampled = positives;
  std::set<int64_t> taken;
  for (size_t i = positives.size(); i < bits.size(); ++i) {
    const int64_t last = classes - bits.size() + (i - positives.size());
    int64_t rank = (bits[i] & INT64_MAX) % (last + 1);
    if (taken.count(rank)) rank = last;
    taken.insert(rank);
    for (const int64_t positive : positives) rank += positive <= rank;
    sampled.push_back(rank);
  }
  return sampled;
}

void Check(int64_t classes, int64_t batch, int64_t negatives, int threads) {
  Case(classes, batch, negatives, threads);
  Indices labels(batch);
  for (int64_t& label : labels) label = RandomIndex(0, 8) ? RandomIndex(0, classes) : -1;
  std::set<int64_t> distinct(labels.begin(), labels.end());
  distinct.erase(-1);
  const Indices positives(distinct.begin(), distinct.end());
  CHECK(DistinctLabels(labels.data(), batch) == positives);

  const int64_t count = positives.size(), size = std::min(count + negatives, classes);
  Indices bits(size), mapped(batch, -2), sampled(size, -2);
  for (int64_t& word : bits) word = RandomWord();
  PartialFcSample({classes, size, batch, labels.data(), positives.data(), count, bits.data(),
                   mapped.data(), sampled.data()},
                  threads);
  CHECK(sampled == Sample(positives, classes, bits));
  CHECK(std::set<int64_t>(sampled.begin(), sampled.end()).size() == sampled.size());
  for (const int64_t each : sampled) CHECK(each >= 0 && each < classes);
  for (int64_t i = 0; i < batch; ++i) {
    CHECK(labels[i] < 0 ? mapped[i] == -1 : sampled.at(mapped[i]) == labels[i]);
  }
}

TEST(SampleAtEverySize) {
  for (const int64_t classes : Indices{1, 2, 65, 1000, (int64_t{1} << 32) + 1, INT64_MAX}) {
    for (const int64_t batch : {0, 1, 2, 3, 17, 130}) {
      for (const int64_t negatives : {0, 1, 15, 17, 63, 64, 65, 1000}) {
        Check(classes, batch, negatives, 1);
      }
    }
  }
}

TEST(SampleOnThreadsFromSeveralCallers) {
  Concurrently([] { Check(30011, 33, 20011, 3); });
}

}  // namespace
}  // namespace flowext::testing
