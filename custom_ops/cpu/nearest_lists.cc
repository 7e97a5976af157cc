#include "cpu/nearest_lists.h"

#include <algorithm>

namespace flowext {
namespace {

constexpr auto kIsNearer = [](const NearestLists::Entry& a, const NearestLists::Entry& b) {
  return a.logit > b.logit || (a.logit == b.logit && a.index < b.index);
};

}  // namespace

NearestLists::NearestLists(int64_t batch, int64_t length)
    : length_(length), heaps_(batch * length), sizes_(batch) {}

double Offer(NearestLists& lists, int64_t example, double logit, int64_t index) {
  NearestLists::Entry* const heap = lists.heaps_.data() + example * lists.length_;
  int64_t& size = lists.sizes_[example];
  if (size == lists.length_) {
    if (!kIsNearer({logit, index}, heap[0])) return heap[0].logit;
    std::pop_heap(heap, heap + size--, kIsNearer);
  }
  heap[size++] = {logit, index};
  std::push_heap(heap, heap + size, kIsNearer);
  return size == lists.length_ ? heap[0].logit : NearestLists::kFirstFloor;
}

void NearestLists::Merge(const NearestLists& other, int64_t example) {
  for (int64_t k = 0; k < other.sizes_[example]; ++k) {
    const Entry& entry = other.heaps_[example * length_ + k];
    Offer(*this, example, entry.logit, entry.index);
  }
}

std::vector<NearestLists::Entry> NearestLists::Sorted(int64_t example) const {
  const auto first = heaps_.begin() + example * length_;
  std::vector<Entry> entries(first, first + sizes_[example]);
  std::sort_heap(entries.begin(), entries.end(), kIsNearer);
  return entries;
}

}  // namespace flowext
