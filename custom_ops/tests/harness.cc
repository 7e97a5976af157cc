// Runs every test, or those whose names hold the first argument.
#include "tests/harness.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <thread>

#include "cpu/dispatch.h"

namespace flowext::testing {
namespace {

struct Test {
  const char* name;
  void (*run)();
};

std::vector<Test>& Tests() {
  static std::vector<Test> tests;
  return tests;
}

constexpr int kMostReportsOfATest = 5, kCallers = 4;
std::atomic<int> failures{0};
thread_local std::string current_case;

}  // namespace

bool Register(const char* name, void (*test)()) {
  Tests().push_back({name, test});
  return true;
}

void SetCase(const std::string& text) { current_case = text; }

void Fail(const char* file, int line, const std::string& what) {
  if (failures++ >= kMostReportsOfATest) return;
  std::printf("%s:%d: %s; case:%s\n", file, line, what.c_str(), current_case.c_str());
}

std::string Mismatch(const Values& actual, const Values& expected, double tolerance, double floor) {
  char text[128];
  if (actual.size() != expected.size()) {
    std::snprintf(text, sizeof(text), " has %zu elements, not %zu", actual.size(), expected.size());
    return text;
  }
  for (const double value : expected) {
    if (std::isfinite(value)) floor = std::max(floor, std::abs(value));
  }
  for (size_t i = 0; i < actual.size(); ++i) {
    const double a = actual[i], b = expected[i];
    if (a == b || (std::isnan(a) && std::isnan(b)) || std::abs(a - b) <= tolerance * floor) continue;
    std::snprintf(text, sizeof(text), "[%zu] is %.17g, not %.17g", i, a, b);
    return text;
  }
  return "";
}

void Concurrently(const std::function<void()>& body) {
  std::vector<std::thread> callers;
  for (int i = 0; i < kCallers; ++i) {
    callers.emplace_back([&body, seed = RandomWord()] {
      Seed(seed);
      body();
    });
  }
  for (std::thread& caller : callers) caller.join();
}

}  // namespace flowext::testing

int main(int count, char** arguments) {
  using namespace flowext::testing;
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  int failed = 0, ran = 0;
  for (int i = 0; const char* isa = flowext_supported_isa(i); ++i) {
    if (!flowext_select_isa(isa)) return 1;
    int passed = 0;
    for (const Test& test : Tests()) {
      if (count > 1 && !std::strstr(test.name, arguments[1])) continue;
      failures = 0;
      Seed(0);
      SetCase("");
      test.run();
      if (failures) std::printf("FAILED on %s: %s, %d checks\n", isa, test.name, failures.load());
      ++(failures ? failed : passed);
      ++ran;
    }
    std::printf("%s: %d tests passed\n", isa, passed);
  }
  return failed || !ran;
}
