// The head's inputs in the order in which its kernels visit them.
#pragma once

#include <vector>

#include "cpu/margin_softmax_part.h"

namespace flowext {

// The rows are in nearly ascending order. Neighbours share page-table entries, whose misses cost
// a step in a virtual machine a sixth of its time.
class OrderedRows : public HeadRows {
 public:
  explicit OrderedRows(const HeadInputs& given, const int64_t* nearest_index = nullptr);
  OrderedRows(const OrderedRows&) = delete;

 private:
  std::vector<int64_t> order_, rows_, targets_, nearest_rows_;
};

}  // namespace flowext
