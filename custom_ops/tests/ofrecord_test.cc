#include "cpu/ofrecord.h"

#include <algorithm>
#include <cmath>

#include "tests/harness.h"

namespace flowext::testing {
namespace {

using std::string;

constexpr DType kResults[] = {DType::kFloat32, DType::kFloat64, DType::kInt8,
                              DType::kUInt8,   DType::kInt32,   DType::kInt64};
constexpr FeatureKind kKinds[] = {FeatureKind::kBytes, FeatureKind::kFloat, FeatureKind::kDouble,
                                  FeatureKind::kInt32, FeatureKind::kInt64};

string Varint(uint64_t value) {
  string bytes;
  for (; value > 127; value >>= 7) bytes += static_cast<char>(value | 128);
  return bytes + static_cast<char>(value);
}

string Field(int number, const string& payload) {
  return Varint(number << 3 | 2) + Varint(payload.size()) + payload;
}

template <typename T>
string BytesOf(T value) { return string(reinterpret_cast<const char*>(&value), sizeof(T)); }

string Entry(const string& key, FeatureKind kind, const string& list) {
  return Field(1, Field(1, key) + Field(2, Field(static_cast<int>(kind), list)));
}

string Entry(const string& key, FeatureKind kind, const Values& values, bool packed) {
  const int wire = kind == FeatureKind::kFloat ? 5 : kind == FeatureKind::kDouble ? 1 : 0;
  packed |= kind == FeatureKind::kBytes;
  string list;
  for (const double value : values) {
    if (!packed) list += Varint(1 << 3 | wire);
    if (kind == FeatureKind::kBytes) {
      list += BytesOf<int8_t>(value);
    } else if (wire == 0) {
      list += Varint(static_cast<int64_t>(value));
    } else {
      list += wire == 5 ? BytesOf<float>(value) : BytesOf(value);
    }
  }
  return Entry(key, kind, packed ? Field(1, list) : list);
}

// Reads from a copy with no byte to spare, not even a string's closing zero.
Feature Read(const string& record, const Array& row) {
  const std::vector<char> copy(record.begin(), record.end());
  const Feature found =
      ReadFeature({copy.data(), copy.size()}, "x", row.dtype(), row.size(), row.data());
  const char* const text = found.bytes.data();
  if (!found.bytes.empty()) {
    CHECK(text >= copy.data() && text + found.bytes.size() <= copy.data() + copy.size());
  }
  return {found.kind, found.count};
}

Values RandomValues(int64_t count) {
  Values values(count);
  for (double& value : values) value = RandomIndex(-128, 128);
  return values;
}

void CheckEveryKind() {
  for (const FeatureKind kind : kKinds) {
    for (const DType dtype : kResults) {
      for (const int64_t count : {0, 1, 5, 200}) {
        for (const int64_t width : {0, 1, 5, 203}) {
          Case(int(kind), dtype, count, width);
          Values values = RandomValues(count);
          // Of two entries with one key, the later counts.
          const string record = Entry("x", FeatureKind::kFloat, {9, 9}, true) +
                                Entry("x", kind, values, RandomIndex(0, 2)) +
                                Entry("xx", kind, {1}, true) + Field(7, "unknown");
          const Array row(dtype, width);
          const Feature found = Read(record, row);
          CHECK(found.kind == kind && found.count == count);
          values.resize(width);
          CHECK_EQUAL(row, Array(dtype, values).values());
        }
      }
    }
  }
}

TEST(RecordOfEveryKindFromSeveralCallers) { Concurrently(CheckEveryKind); }

TEST(RecordFaultsAreNamedAndGiveZeros) {
  const std::pair<string, FeatureKind> faults[] = {
      {"", FeatureKind::kMissing},
      {Entry("y", FeatureKind::kInt32, {1}, true), FeatureKind::kMissing},
      {Field(1, Field(1, "x")), FeatureKind::kUnset},
      {Entry("x", FeatureKind::kBytes, Field(1, "a") + Field(1, "b")), FeatureKind::kNotOneString},
      {Entry("x", FeatureKind::kFloat, Field(1, "12345")), FeatureKind::kMalformed},
      {Entry("x", FeatureKind::kInt64, Field(1, "\1" + string(11, -1))), FeatureKind::kMalformed},
      {Varint(1 << 3 | 2) + Varint(UINT64_MAX), FeatureKind::kMalformed},
      {Varint(1 << 3 | 3), FeatureKind::kMalformed},
      {string(2, 0), FeatureKind::kMalformed},
  };
  for (const auto& [record, kind] : faults) {
    Case(record.size(), int(kind));
    const Array row(DType::kFloat32, 3);
    CHECK(Read(record, row).kind == kind);
    CHECK_EQUAL(row, Values(3));
  }
}

TEST(RecordFloatsThatNoIntegerHolds) {
  const Array row(DType::kInt64, 5);
  Read(Entry("x", FeatureKind::kDouble, {NAN, INFINITY, -1e300, 0x1p63, -2.75}, true), row);
  CHECK_EQUAL(row, (Values{-0x1p63, -0x1p63, -0x1p63, -0x1p63, -2}));
}

TEST(RecordCutShortIsMalformed) {
  for (const FeatureKind kind : kKinds) {
    const string record = Entry("x", kind, RandomValues(40), RandomIndex(0, 2));
    for (size_t size = 1; size < record.size(); ++size) {
      Case(int(kind), size);
      CHECK(Read(record.substr(0, size), Array(DType::kInt32, 3)).kind == FeatureKind::kMalformed);
    }
  }
}

TEST(RecordWithRandomDamageStaysInBounds) {
  for (int round = 0; round < 10000; ++round) {
    Case(round);
    string record = Entry("x", kKinds[round % 5], RandomValues(RandomIndex(0, 6)), round % 2);
    for (int64_t n = RandomIndex(1, 4); n > 0; --n) {
      record[RandomIndex(0, record.size())] ^= 1 << RandomIndex(0, 8);
    }
    const Array row(kResults[RandomIndex(0, 6)], RandomIndex(0, 8));
    const Feature found = Read(record, row);
    CHECK(found.count >= 0 && found.count <= static_cast<int64_t>(record.size()));
    for (int64_t i = found.count; i < row.size(); ++i) CHECK(row[i] == 0);
  }
}

}  // namespace
}  // namespace flowext::testing
