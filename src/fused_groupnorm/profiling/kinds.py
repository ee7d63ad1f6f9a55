"""Sorts a step's kernels into maths, ours and the rest, by the op that launched each."""

import re
from typing import NamedTuple

from ..jit.library import ENTRY_POINT

_MATHS_OP = re.compile("conv(?!ert)|attention|attn|matmul|mm(_|$)|(mv|dot)_?$")
# cuDNN's copies, which a convolution launches beside its maths.
_HELPER = re.compile(
    r"nchwTo\w*Nhwc|nhwcTo\w*Nchw|Transform|AddPadding|(set|convert)Tensor|^Mem(set|cpy)",
    re.IGNORECASE,
)
# Only for kernels that no op launched: Triton's, and those replayed from a CUDA graph.
_MATHS_NAME = re.compile(
    "gemm|gemv|conv(?!ert)|cutlass|xmma|nvjet|winograd|fprop|dgrad|wgrad|splitk|"
    r"_\w*cudnn_\d|flash|fmha|sdpa|attention|^triton_tem",
    re.IGNORECASE,
)
_INDUCTORS_POINTWISE = re.compile("triton_(poi|red|per)")  # named after the ops beside them


class Kernel(NamedTuple):
    name: str
    op: str | None = None  # the innermost one that was running at the launch


class Split(NamedTuple):
    """Seconds of GPU time."""

    maths: float  # convolutions, matrix products and attention
    ours: float
    rest: float


def kind_of(kernel: Kernel) -> str:
    if kernel.name.startswith(ENTRY_POINT):
        return "ours" if kernel.name == ENTRY_POINT else "maths"  # our convolution
    # Without its template arguments, in which CUTLASS's maths names transforms too.
    function = re.split("[<(]", kernel.name.replace("(anonymous namespace)", ""), maxsplit=1)[0]
    if _HELPER.search(function) or _INDUCTORS_POINTWISE.match(function):
        return "rest"
    if kernel.op is None:
        return "maths" if _MATHS_NAME.search(kernel.name) else "rest"
    return "maths" if _MATHS_OP.search(kernel.op) else "rest"


def split(kernels: dict[Kernel, float]) -> Split:
    seconds = dict.fromkeys(Split._fields, 0.0)
    for kernel, time in kernels.items():
        seconds[kind_of(kernel)] += time
    return Split(**seconds)
