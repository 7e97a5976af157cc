#include "cpu/dispatch.h"

#include <atomic>
#include <cstring>
#include <vector>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace flowext {

namespace avx512 { extern const SimdKernels kKernels, kDotKernels; }
namespace avx2 { extern const SimdKernels kKernels, kDotKernels; }
namespace neon { extern const SimdKernels kKernels, kDotKernels; }
namespace baseline { extern const SimdKernels kKernels; }

namespace {

#if defined(__x86_64__)
// `__builtin_cpu_supports` has a name for it only in recent compilers.
bool HasAvxVnni() {
  unsigned a = 0, b, c, d;
  return __get_cpuid_count(7, 1, &a, &b, &c, &d) && a >> 4 & 1;
}
#elif defined(__aarch64__) && defined(__linux__)
bool HasNeonDot() { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP; }
#elif defined(__ARM_FEATURE_DOTPROD)
bool HasNeonDot() { return true; }
#elif defined(__aarch64__)
bool HasNeonDot() { return false; }
#endif

const std::vector<const SimdKernels*>& Supported() {
  static const auto* const supported = [] {
    auto* found = new std::vector<const SimdKernels*>;
#if defined(__x86_64__)
    __builtin_cpu_init();
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
      if (__builtin_cpu_supports("avx512vnni")) found->push_back(&avx512::kDotKernels);
      found->push_back(&avx512::kKernels);
    }
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
      if (HasAvxVnni()) found->push_back(&avx2::kDotKernels);
      found->push_back(&avx2::kKernels);
    }
#elif defined(__aarch64__)
    if (HasNeonDot()) found->push_back(&neon::kDotKernels);
    found->push_back(&neon::kKernels);
#endif
    found->push_back(&baseline::kKernels);
    return found;
  }();
  return *supported;
}

std::atomic<size_t> active{0};

}  // namespace

const SimdKernels& ActiveKernels() { return *Supported()[active]; }

}  // namespace flowext

const char* flowext_supported_isa(int index) {
  const auto& supported = flowext::Supported();
  return static_cast<size_t>(index) < supported.size() ? supported[index]->name : nullptr;
}

const char* flowext_active_isa() { return flowext::ActiveKernels().name; }

bool flowext_select_isa(const char* name) {
  for (int i = 0; const char* candidate = flowext_supported_isa(i); ++i) {
    if (std::strcmp(candidate, name) == 0) {
      flowext::active = i;
      return true;
    }
  }
  return false;
}
