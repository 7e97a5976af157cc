// The twin of `Stream` in `kernels/philox.py`.
#pragma once

#include <cstdint>

namespace flowext {

// A sequence of 32-bit words: word i is word i % 4 of Philox4x32-10 at the counter (i / 4, call).
struct RandomStream {
  uint64_t key, call;
};

}  // namespace flowext
