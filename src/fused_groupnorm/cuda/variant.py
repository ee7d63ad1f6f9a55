"""What is fixed when a kernel is compiled, and the source text that fixes it.

Sizes and launch geometry are run-time values, so a new shape rarely needs a new variant.
"""

from typing import NamedTuple

from .problem import Scalar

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
    sm_threads: int  # the compiler leaves registers for this many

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
        return _entry_point("group_norm.cuh", self.sm_threads, body)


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


def _entry_point(header: str, threads: int, body: str) -> str:
    return (
        f'#include "{header}"\n'
        f"FG_KERNEL({ENTRY_POINT}, {threads}, Parameters) {{ {body}(parameters); }}\n"
    )
