"""What is fixed when a kernel is compiled, and the source text that fixes it.

Sizes and launch geometry are run-time values, so a new shape rarely needs a new variant.
"""

from typing import NamedTuple

from .problem import DOUBLE, Scalar

ENTRY_POINT = "fused_groupnorm"


class PassVariant(NamedTuple):
    """An instance of ``group_norm`` in kernels/group_norm.cuh."""

    backward: bool
    exchange: str  # a struct of kernels/exchange.cuh
    real: Scalar
    input: Scalar
    result: Scalar
    affine: Scalar
    channels_last: bool
    width: int  # elements per vector
    bundle: int  # neighbouring channels of a thread that always share a group

    def source(self) -> str:
        arguments = (
            *(scalar.name for scalar in (self.real, self.input, self.result, self.affine)),
            "SiLU",
            str(self.channels_last).lower(),
            *(f"{n:d}" for n in (self.width, self.bundle, chunk_steps(self.backward))),
        )
        body = "group_norm<Variant<{}>, {}, {}>".format(
            ", ".join(arguments), "Backward" if self.backward else "Forward", self.exchange
        )
        threads = thread_limit(self.real, self.channels_last, self.backward)
        return _entry_point("group_norm.cuh", threads, body)


class AffineGradientsVariant(NamedTuple):
    """An instance of ``sum_affine_gradients`` in kernels/affine_gradients.cuh."""

    real: Scalar
    affine: Scalar

    def source(self) -> str:
        body = f"sum_affine_gradients<{self.real.name}, {self.affine.name}>"
        return _entry_point("affine_gradients.cuh", AFFINE_GRADIENT_THREADS, body)


Variant = PassVariant | AffineGradientsVariant

AFFINE_GRADIENT_THREADS = 256


def chunk_steps(backward: bool) -> int:
    """Steps that a thread unrolls: four vectors, of one tensor or of two."""
    return 2 if backward else 4


def thread_limit(real: Scalar, channels_last: bool, backward: bool) -> int:
    """The threads that one SM's 65,536 registers are sure to hold, and so the largest block.

    That is 128 registers each with coefficients for every element of a vector, or with float64;
    otherwise 80 in backward and 64 in forward. With fewer, kernels spill.
    """
    if channels_last or real == DOUBLE:
        return 512
    return 768 if backward else 1024


def _entry_point(header: str, threads: int, body: str) -> str:
    return (
        f'#include "{header}"\n'
        f"FG_KERNEL({ENTRY_POINT}, {threads}, Parameters) {{ {body}(parameters); }}\n"
    )
