// A kernel's test is one file in this folder, `<kernel>_test.cc`, and every build finds it:
//
//   TEST(DoublesEachElement) {
//     for (const DType dtype : kFloats) {
//       Case(dtype, 33);  // What a failure reports.
//       const Array x = Array::Uniform(dtype, 33, -1, 1), y(dtype, 33);
//       Double({dtype, 33, x.data(), y.data()}, /*threads=*/2);
//       Values expected = x.values();
//       for (double& value : expected) value *= 2;
//       CHECK_CLOSE(y, expected);
//     }
//   }
//
// Each test runs once on every instruction set that the processor has, from the same random seed.
#pragma once

#include <functional>
#include <sstream>
#include <string>

#include "tests/array.h"

namespace flowext::testing {

bool Register(const char* name, void (*test)());
void Fail(const char* file, int line, const std::string& what);
void SetCase(const std::string& text);

inline std::ostream& operator<<(std::ostream& out, DType dtype) { return out << Name(dtype); }

// Names the case that this thread's next checks belong to.
template <typename... Parameters>
void Case(const Parameters&... parameters) {
  std::ostringstream text;
  ((text << ' ' << parameters), ...);
  SetCase(text.str());
}

// The first element that is further from its expected value than `tolerance` times the largest
// finite one (or `floor`), in words. NaN matches only NaN, and an infinity only itself.
std::string Mismatch(const Values& actual, const Values& expected, double tolerance, double floor);

// Runs `body` on several threads at once, each with a random seed of its own.
void Concurrently(const std::function<void()>& body);

}  // namespace flowext::testing

#define TEST(name)                                                                \
  void Test##name();                                                              \
  const bool registered_##name = ::flowext::testing::Register(#name, Test##name); \
  void Test##name()

// A failed check is reported, and the test goes on. Any thread may check.
#define CHECK(condition) \
  ((condition) ? void() : ::flowext::testing::Fail(__FILE__, __LINE__, #condition))

#define CHECK_WITHIN(array, expected, tolerance, floor)                                         \
  do {                                                                                          \
    const auto why = ::flowext::testing::Mismatch((array).values(), expected, tolerance, floor); \
    if (!why.empty()) ::flowext::testing::Fail(__FILE__, __LINE__, #array + why);               \
  } while (false)

#define CHECK_CLOSE(array, expected) \
  CHECK_WITHIN(array, expected, ::flowext::testing::Tolerance((array).dtype()), 0.01)
#define CHECK_EQUAL(array, expected) CHECK_WITHIN(array, expected, 0, 0)
