// Stands in for CUDA's header, with the CPU kernels' conversions.
#pragma once

#include "cpu/simd/storage.h"

inline uint16_t __ushort_as_bfloat16(uint16_t bits) { return bits; }
inline uint16_t __bfloat16_as_ushort(uint16_t bits) { return bits; }
inline float __bfloat162float(uint16_t bits) { return flowext::FLOWEXT_ISA::BFloat16::Widen(bits); }
inline uint16_t __float2bfloat16_rn(float value) {
  return flowext::FLOWEXT_ISA::BFloat16::Narrow(value);
}
