"""A divisor with its reciprocal, so that a kernel can divide by multiplying."""

import functools

from .structs import U32, Struct

# common/divisor.cuh has the operators.
Divisor = Struct("Divisor", value=U32, multiplier=U32, shift=U32)


@functools.lru_cache(1024)
def divisor(value: int) -> bytes:
    """Packs a ``Divisor``. The multiplier is 1 / value, rounded up to 33 bits, less the top bit."""
    shift = (value - 1).bit_length()
    multiplier = -(-(1 << (32 + shift)) // value) - (1 << 32)
    return Divisor(value=value, multiplier=multiplier, shift=shift)
