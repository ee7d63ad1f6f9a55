"""A variant is all that is fixed when a kernel is compiled. Its ``source()`` goes to NVRTC.

Sizes and launch geometry are run-time values, so a new shape rarely needs a new variant.
"""

from typing import NamedTuple

from ...jit.library import ENTRY_POINT, Library
from ..planner.constants import SMALL_KERNEL_THREADS
from ..planner.plan import Kernel
from ..planner.problem import ABSENT, Border, Norm, Problem, Scalar, Streams
from ..spec.operands import FAMILIES
from .parameters import LIBRARY

# The element type of each family's operands and gradients, in the order of FAMILIES.
FamilyTypes = tuple[Scalar, ...]


def family_types(problem: Problem) -> FamilyTypes:
    return tuple(getattr(problem, family) for family in FAMILIES)


class PassVariant(NamedTuple):
    """An instance of one of the kernels that run a pass of GroupNorm."""

    kernel: Kernel
    backward: bool
    team: str  # a class of team_sum.cuh, exchange.cuh or shards.cuh in kernels/reduce
    activation: str
    real: Scalar
    input: Scalar  # x and its gradient
    result: Scalar  # y and its gradient
    families: FamilyTypes
    streams: Streams
    smallest_element: int  # in bytes, of the streams that are read
    border: Border
    channels_last: bool
    width: int  # elements per vector
    bundle: int  # how many adjacent channels of a thread always share a group
    bundles_are_groups: bool  # each bundle is a group, and a group set has exactly most_groups
    has_packed_rows: bool
    groups_interleave: bool
    has_replicas: bool
    thread_edges: int  # edges that a thread holds in registers; just a flag in the ring kernel
    chunk_steps: int
    register_steps: int
    most_groups: int  # the most groups in a group set; 0 for any number
    sm_threads: int  # the compiler must leave enough registers for this many threads per SM

    def library(self) -> Library:
        return LIBRARY

    def source(self) -> str:
        choices = {
            **_pass_choices(self),
            "static constexpr bool kFullScaleIsFactor": f"{self.streams.full_scale_is_factor:d}",
            "static constexpr int kSmallestElement": f"{self.smallest_element:d}",
            "static constexpr bool kIsLagged": f"{self.kernel is Kernel.LAGGED:d}",
            "static constexpr bool kBundlesAreGroups": f"{self.bundles_are_groups:d}",
            "static constexpr bool kHasPackedRows": f"{self.has_packed_rows:d}",
            "static constexpr bool kGroupsInterleave": f"{self.groups_interleave:d}",
            "static constexpr bool kHasReplicas": f"{self.has_replicas:d}",
            "static constexpr int kThreadEdges": f"{self.thread_edges:d}",
            "static constexpr int kBundleChannels": f"{self.bundle:d}",
            "static constexpr int kChunkSteps": f"{self.chunk_steps:d}",
            "static constexpr int kRegisterSteps": f"{self.register_steps:d}",
            "static constexpr u32 kMostGroups": f"{self.most_groups:d}",
            "static constexpr u32 kMostThreads": f"{self.sm_threads:d}",
        }
        pass_name = "Backward" if self.backward else "Forward"
        function = f"{self.kernel.value}<Variant<Choices>, {pass_name}, {self.team}>"
        # A launch bound of one block per SM makes the compiler use every register it may. The ring
        # kernel needs that. The others gain no speed from it, and overshoot by a few registers.
        bounds = f"{self.sm_threads:d}" if self.register_steps else f"{self.sm_threads:d}, 1"
        if self.kernel is Kernel.REGISTERS and self.sm_threads <= 512:
            # These have registers to spare, but sm_120's code would spill to fit a second block.
            bounds += ", __CUDA_ARCH__ >= 1200"
        return _entry_point(self.kernel.value, choices, function, bounds)


class PositionVariant(NamedTuple):
    """An instance of the position kernel. ``PassVariant`` describes the fields they share."""

    backward: bool
    activation: str
    real: Scalar
    input: Scalar
    result: Scalar
    families: FamilyTypes
    streams: Streams
    border: Border
    channels_last: bool
    width: int
    steps: int
    norm: Norm
    has_column_parts: bool
    sm_threads: int

    def library(self) -> Library:
        return LIBRARY

    def source(self) -> str:
        choices = {
            **_pass_choices(self),
            "static constexpr int kSteps": f"{self.steps:d}",
            "static constexpr bool kClampsNorm": f"{self.norm is Norm.CLAMPED_RMS:d}",
            "static constexpr bool kHasColumnParts": f"{self.has_column_parts:d}",
        }
        kernel, pass_name = Kernel.POSITIONS.value, "Backward" if self.backward else "Forward"
        function = f"{kernel}<PatchVariant<Choices>, Position{pass_name}>"
        return _entry_point(kernel, choices, function, f"{self.sm_threads:d}, 1")


class SumRowsVariant(NamedTuple):
    """An instance of ``sum_rows`` in kernels/sum_rows_kernel.cuh."""

    real: Scalar
    families: FamilyTypes

    def library(self) -> Library:
        return LIBRARY

    def source(self) -> str:
        return _entry_point("sum_rows_kernel", _types(self), "sum_rows<Choices>")


class ExportVariant(NamedTuple):
    """An instance of ``export_totals`` in kernels/reduce/shards.cuh."""

    backward: bool
    real: Scalar

    def library(self) -> Library:
        return LIBRARY

    def source(self) -> str:
        function = f"export_totals<{'Sums' if self.backward else 'Moments'}<{self.real.name}>>"
        return _entry_point("reduce/shards", {}, function)


class ClearVariant(NamedTuple):
    """``clear_scratch`` in kernels/lagged_kernel.cuh."""

    def library(self) -> Library:
        return LIBRARY

    def source(self) -> str:
        return _entry_point("lagged_kernel", {}, "clear_scratch")


def _pass_choices(variant: PassVariant | PositionVariant) -> dict[str, str]:
    streams = variant.streams.scalars
    return {
        **_types(variant),
        "using Input": variant.input.name,
        "using Result": variant.result.name,
        "using Gradient": (variant.result if variant.backward else ABSENT).name,
        **{f"using {name.title().replace('_', '')}": streams[name].name for name in streams},
        "using Activation": f"{variant.activation}<Real>",
        "static constexpr bool kIsBackward": f"{variant.backward:d}",
        "static constexpr bool kRoundsSum": f"{variant.streams.rounds_sum:d}",
        "static constexpr Border kBorder": f"Border::{variant.border.value}",
        "static constexpr bool kChannelsLast": f"{variant.channels_last:d}",
        "static constexpr int kWidth": f"{variant.width:d}",
    }


def _types(variant: PassVariant | PositionVariant | SumRowsVariant) -> dict[str, str]:
    scalars = {"real": variant.real, **dict(zip(FAMILIES, variant.families, strict=True))}
    return {f"using {name.title()}": scalar.name for name, scalar in scalars.items()}


def _entry_point(
    header: str, choices: dict[str, str], function: str, bounds: str = f"{SMALL_KERNEL_THREADS}, 1"
) -> str:
    members = "".join(f"  {name} = {value};\n" for name, value in choices.items())
    return (
        f'#include "{header}.cuh"\n'
        f"struct Choices {{\n{members}}};\n"
        f"FG_KERNEL({ENTRY_POINT}, Parameters, {bounds}) {{ {function}(parameters); }}\n"
    )
