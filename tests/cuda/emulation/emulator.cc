// Runs a grid on the CPU: one block at a time, with a fiber for each of its threads.
//
// The schedule is as unkind as CUDA allows. Blocks, warps and lanes start in a seeded random order,
// and a warp runs on alone until a barrier stops it, so a missing barrier spoils a result. Half
// the launches get at most three blocks, which takes the kernels round their outer loops. A barrier
// or a shuffle that only some threads reach ends the program.
#undef _FORTIFY_SOURCE  // Its longjmp refuses to change stacks.
#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <numeric>
#include <random>
#include <vector>

#include "cuda_runtime.h"

dim3 threadIdx, blockIdx, gridDim;

namespace emulator {
namespace {

constexpr unsigned kWarp = 32, kMostThreads = 1024;
constexpr size_t kStack = 64 << 10, kPage = 4096;

enum class State { kReady, kAtShuffle, kAtBarrier, kDone };

struct Fiber {
  jmp_buf resume;
  bool exists;
  State state;
  int site;  // A barrier's line, or a shuffle's distance.
  uint64_t offered, received;
};

std::mutex launching;
std::minstd_rand generator;
Fiber fibers[kMostThreads];
jmp_buf scheduler;
void (*body)(const void*);
const void* closure;

[[noreturn]] void Fail(const char* what) {
  std::printf("FAILED in block %u: %s\n", blockIdx.x, what);
  std::fflush(stdout);
  std::_Exit(1);
}

// `_setjmp` makes no system call, as `swapcontext` does.
__attribute__((noinline)) void Suspend(State state, int site) {
  Fiber& fiber = fibers[threadIdx.x];
  fiber.state = state, fiber.site = site;
  if (!_setjmp(fiber.resume)) _longjmp(scheduler, 1);
}

void Live() {
  for (;;) {
    body(closure);
    Suspend(State::kDone, 0);
  }
}

__attribute__((noinline)) void Resume(unsigned thread) {
  threadIdx.x = thread;
  if (_setjmp(scheduler)) return;
  Fiber& fiber = fibers[threadIdx.x];
  if (fiber.exists) _longjmp(fiber.resume, 1);
  fiber.exists = true;
  static ucontext_t start;
  getcontext(&start);
  // Staggered, or the tops of all the stacks would compete for one set of the cache.
  start.uc_stack.ss_size = kStack + threadIdx.x * 320;
  start.uc_stack.ss_sp = std::malloc(start.uc_stack.ss_size);
  makecontext(&start, Live, 0);
  setcontext(&start);
}

std::vector<unsigned> Shuffled(unsigned count) {
  std::vector<unsigned> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), generator);
  return order;
}

bool AllAlike(const Fiber* first, unsigned count) {
  return std::all_of(first, first + count, [&](const Fiber& fiber) {
    return fiber.state == first->state && fiber.site == first->site;
  });
}

// Until it has ended, or is at a barrier.
void RunWarp(unsigned warp, const std::vector<unsigned>& lanes) {
  Fiber* const own = fibers + warp * kWarp;
  for (;;) {
    for (bool moving = true; moving;) {
      moving = false;
      for (const unsigned lane : lanes) {
        if (own[lane].state == State::kReady) Resume(warp * kWarp + lane);
        moving |= own[lane].state == State::kReady;
      }
    }
    if (!AllAlike(own, kWarp)) Fail("only some of a warp reached a shuffle or a barrier");
    if (own->state != State::kAtShuffle) return;
    for (unsigned lane = 0; lane < kWarp; ++lane) {
      own[lane].received = own[lane ^ own[lane].site].offered;
      own[lane].state = State::kReady;
    }
  }
}

void RunBlock(unsigned threads) {
  const std::vector<unsigned> lanes = Shuffled(kWarp);
  do {
    for (unsigned thread = 0; thread < threads; ++thread) fibers[thread].state = State::kReady;
    for (const unsigned warp : Shuffled(threads / kWarp)) RunWarp(warp, lanes);
    if (!AllAlike(fibers, threads)) Fail("only some of a block reached a barrier");
  } while (fibers->state == State::kAtBarrier);
}

}  // namespace

cudaError_t Run(const cudaLaunchConfig_t& config, void (*kernel)(const void*), const void* data) {
  const unsigned blocks = config.gridDim.x, threads = config.blockDim.x;
  if (blocks == 0 || blocks > INT32_MAX || !threads || threads > kMostThreads || threads % kWarp) {
    return cudaErrorInvalidConfiguration;
  }
  const std::lock_guard<std::mutex> lock(launching);
  body = kernel, closure = data;
  gridDim.x = generator() % 2 ? blocks : std::min<unsigned>(blocks, 1 + generator() % 3);
  for (const unsigned block : Shuffled(gridDim.x)) {
    blockIdx.x = block;
    RunBlock(threads);
  }
  return cudaSuccess;
}

void Barrier(int line) { Suspend(State::kAtBarrier, line); }
void Yield() { Suspend(State::kReady, 0); }

uint64_t Shuffle(unsigned mask, uint64_t bits, int distance) {
  if (mask != ~0u || distance < 0 || distance >= 32) Fail("only a whole warp may shuffle");
  fibers[threadIdx.x].offered = bits;
  Suspend(State::kAtShuffle, distance);
  return fibers[threadIdx.x].received;
}

}  // namespace emulator

const char* cudaGetErrorString(cudaError_t error) {
  const char* const texts[] = {"no error", "invalid argument", "out of memory",
                               "invalid configuration", "no kernel image"};
  return texts[error];
}

// The size is kept in a page of its own, before the memory.
cudaError_t cudaMalloc(void** memory, size_t bytes) {
  void* const pages = mmap(nullptr, emulator::kPage + bytes, PROT_READ | PROT_WRITE,
                           MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (pages == MAP_FAILED) return cudaErrorMemoryAllocation;
  *static_cast<size_t*>(pages) = emulator::kPage + bytes;
  *memory = static_cast<char*>(pages) + emulator::kPage;
  return cudaSuccess;
}

cudaError_t cudaFree(void* memory) {
  void* const pages = static_cast<char*>(memory) - emulator::kPage;
  return munmap(pages, *static_cast<size_t*>(pages)) ? cudaErrorInvalidValue : cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t) {
  const auto now = std::chrono::steady_clock::now().time_since_epoch();
  *event = std::chrono::duration<double, std::milli>(now).count();
  return cudaSuccess;
}
