// Checks each CUDA kernel against its CPU kernel, then times it. `make cuda-check` runs this.
#include <algorithm>
#include <cstdio>

#include "cuda/check/harness.h"

namespace {

using namespace flowext::check;

enum Exit { kPassed, kFailed, kUsage, kNoGpu };

struct Part {
  const char* name;
  void (*run)(const Options&);
};
constexpr Part kParts[] = {{"fused_scale_tril", CheckTril}, {"combined_margin_loss", CheckMargin},
                           {"causal_softmax", CheckCausal}, {"partial_fc_sample", CheckSample},
                           {"head", CheckHead},             {"class_scores", CheckScores},
                           {"row_update", CheckUpdate},     {"timings", PrintTimings}};

int Usage(const std::string& argument) {
  std::fprintf(stderr, "cuda-check: unknown argument '%s'. It takes --small, --low-memory, "
               "and any of:",
               argument.c_str());
  for (const Part& part : kParts) std::fprintf(stderr, " %s", part.name);
  std::fprintf(stderr, "\n");
  return kUsage;
}

}  // namespace

int main(int count, char** arguments) {
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  Options options{};
  bool saves_memory = false;
  std::vector<const Part*> chosen;
  for (int i = 1; i < count; ++i) {
    const std::string argument = arguments[i];
    const Part* const part = std::find_if(std::begin(kParts), std::end(kParts),
                                          [&](const Part& each) { return argument == each.name; });
    if (part != std::end(kParts)) {
      chosen.push_back(part);
    } else if (argument == "--small") {
      options.small = true;
    } else if (argument == "--low-memory") {
      saves_memory = true;
    } else {
      return Usage(argument);
    }
  }
  if (chosen.empty()) {
    for (const Part& part : kParts) chosen.push_back(&part);
  }

  int devices = 0;
  const cudaError_t error = cudaGetDeviceCount(&devices);
  if (error != cudaSuccess || devices == 0) {
    std::fprintf(stderr,
                 "cuda-check: the kernels compiled, but nothing was checked: there is no GPU, or "
                 "no driver for CUDA %d. CUDA says: %s\n",
                 CUDART_VERSION / 1000, cudaGetErrorString(error));
    return kNoGpu;
  }
  cudaDeviceProp device;
  Require(cudaGetDeviceProperties(&device, 0), "asking about the device");
  size_t free = 0, total = 0;
  Require(cudaMemGetInfo(&free, &total), "asking about the device");
  options.has_memory = !saves_memory && free >= size_t{14} << 30;
  std::printf("%s, sm_%d%d, CUDA %d.%d\n", device.name, device.major, device.minor,
              CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10);
  if (!options.has_memory) std::printf("Indices past 2^31 go unchecked: they need 14 GiB free.\n");

  for (const Part* part : chosen) {
    const int cases = Cases(), failures = Failures();
    part->run(options);
    if (Cases() == cases) continue;
    std::printf("%-22s %4d cases, %d failures\n", part->name, Cases() - cases,
                Failures() - failures);
  }
  std::printf("\n%s\n", Failures() ? "FAILED" : "PASSED");
  return Failures() ? kFailed : kPassed;
}
