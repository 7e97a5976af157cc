// Each example's largest logits so far. Of equal logits, the one with the lower index is nearer.
#pragma once

#include <vector>

#include "cpu/margin_softmax_part.h"

namespace flowext {

class NearestLists {
 public:
  // Less than any logit, and more than kNoLogit.
  static constexpr double kFirstFloor = 0.999 * kNoLogit;

  struct Entry {
    double logit;
    int64_t index;
  };

  NearestLists(int64_t batch, int64_t length);

  // Takes in an example's list from `other`.
  void Merge(const NearestLists& other, int64_t example);
  // An example's list, the nearest first.
  std::vector<Entry> Sorted(int64_t example) const;

 private:
  friend double Offer(NearestLists&, int64_t, double, int64_t);

  int64_t length_;
  std::vector<Entry> heaps_;  // Each has its furthest entry first.
  std::vector<int64_t> sizes_;
};

}  // namespace flowext
