// Stands in for CUDA's header, with the CPU kernels' conversions.
#pragma once

#include "cpu/simd/storage.h"

inline uint16_t __ushort_as_half(uint16_t bits) { return bits; }
inline uint16_t __half_as_ushort(uint16_t bits) { return bits; }
inline float __half2float(uint16_t bits) { return flowext::FLOWEXT_ISA::Float16::Widen(bits); }
inline uint16_t __float2half_rn(float value) {
  return flowext::FLOWEXT_ISA::Float16::Narrow(value);
}
