// Division by a Divisor of jit/divisor.py, which the kernel's parameters must hold. The number must
// be under 2^31.
#pragma once

#include "common/ptx.cuh"
#include "generated/parameters.cuh"

FG_DEVICE u32 operator/(u32 number, const Divisor& divisor) {
  return (multiply_high(number, divisor.multiplier) + number) >> divisor.shift;
}
FG_DEVICE u32 operator%(u32 number, const Divisor& divisor) {
  return number - number / divisor * divisor.value;
}
