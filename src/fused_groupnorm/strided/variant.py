"""The kernel's parameters, and all that is fixed when it is compiled."""

import enum
from pathlib import Path
from typing import NamedTuple

import torch

from ..jit.divisor import Divisor
from ..jit.elements import ELEMENTS
from ..jit.library import ENTRY_POINT, Library
from ..jit.structs import READ, U32, WRITTEN, Array, Struct
from ..norm.spec.activations import DEFINITIONS
from .walk import MOST_DIMENSIONS, Access

BLOCK_THREADS = 256
MOST_SOURCES = 6

Dimension = Struct("Dimension", size=Divisor, strides=Array(U32, 1 + MOST_SOURCES))
Parameters = Struct(
    "Parameters",
    target=WRITTEN,
    sources=Array(READ, MOST_SOURCES),
    vectors=U32,
    rank=U32,
    steps=Array(U32, MOST_SOURCES),
    dimensions=Array(Dimension, MOST_DIMENSIONS),
)
_CONSTANTS = {"BLOCK_THREADS": BLOCK_THREADS, "MOST_DIMENSIONS": MOST_DIMENSIONS}
_LIBRARY = Library(Path(__file__).parent / "kernels", Parameters, _CONSTANTS)


class Formula(enum.Enum):
    """The values name the kernel's structs."""

    COPY = "Copy"
    SUM = "Sum"
    MODULATED_NORM = "ModulatedNorm"


class StridedVariant(NamedTuple):
    formula: Formula
    activation: str | None
    width: int
    target: torch.dtype
    sources: tuple[tuple[torch.dtype, Access], ...]

    def library(self) -> Library:
        return _LIBRARY

    def source(self) -> str:
        choices = (
            *(ELEMENTS[self.target], f"{self.width:d}", self.formula.value),
            f"{DEFINITIONS[self.activation].struct}<float>",
            *(f"Source<{ELEMENTS[dtype]}, Access::{how.value}>" for dtype, how in self.sources),
        )
        places = ", ".join(map(str, range(len(self.sources))))
        return (
            '#include "strided_kernel.cuh"\n'
            f"FG_KERNEL({ENTRY_POINT}, Parameters, {BLOCK_THREADS}) "
            f"{{ strided_kernel<{', '.join(choices)}>(parameters, Places<{places}>()); }}\n"
        )
