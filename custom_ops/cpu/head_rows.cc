#include "cpu/head_rows.h"

#include <algorithm>
#include <numeric>

namespace flowext {
namespace {

// Where each of the rows in use stands after one pass of a counting sort.
std::vector<int64_t> SortedPlaces(const HeadInputs& in) {
  const int64_t largest = *std::max_element(in.rows, in.rows + in.classes);
  int shift = 0;
  while ((largest >> shift) > in.classes / 4) ++shift;
  std::vector<int64_t> next((largest >> shift) + 2), places(in.classes);
  for (int64_t j = 0; j < in.classes; ++j) ++next[(in.rows[j] >> shift) + 1];
  std::partial_sum(next.begin(), next.end(), next.begin());
  for (int64_t j = 0; j < in.classes; ++j) places[j] = next[in.rows[j] >> shift]++;
  return places;
}

}  // namespace

OrderedRows::OrderedRows(const HeadInputs& given, const int64_t* nearest_index)
    : HeadRows{given, nullptr, nullptr, kTileRows / given.sub_centers * given.sub_centers} {
  classes = given.classes * sub_centers;
  std::vector<int64_t> places;
  if (given.rows && classes > 0) {
    places = SortedPlaces(given);
    order_.resize(classes);
    rows_.resize(classes);
    for (int64_t j = 0; j < given.classes; ++j) {
      for (int64_t k = 0; k < sub_centers; ++k) {
        order_[places[j] * sub_centers + k] = j * sub_centers + k;
        rows_[places[j] * sub_centers + k] = given.rows[j] * sub_centers + k;
      }
    }
    order = order_.data();
    rows = rows_.data();
  }
  const auto first_rows = [&](const int64_t* indices, int64_t count, std::vector<int64_t>& found) {
    found.assign(indices, indices + count);
    for (int64_t& j : found) j = j < 0 ? j : (order ? places[j] : j) * sub_centers;
    return found.data();
  };
  targets = first_rows(given.targets, batch, targets_);
  if (nearest_index) nearest_rows = first_rows(nearest_index, batch * nearest, nearest_rows_);
}

}  // namespace flowext
