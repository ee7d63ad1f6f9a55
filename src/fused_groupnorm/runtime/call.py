"""Runs the kernels on tensors: copies what they cannot read in place, and allocates results."""

import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import compat
from ..planner.constants import MOMENTS_NUMBERS, VECTOR_BYTES
from ..planner.plan import Plan
from ..planner.problem import (
    ABSENT,
    BFLOAT16,
    DOUBLE,
    FLOAT,
    HALF,
    MAX_CHANNELS,
    MAX_ELEMENTS,
    DeviceLimits,
    Problem,
    SmallGradients,
    Stage,
)
from ..spec.activations import DEFINITIONS, Activation
from ..spec.dtypes import real_dtype
from ..spec.layout import dense_strides, output_format
from ..spec.operands import (
    BEFORE_NORM,
    FAMILIES,
    NAMES,
    Gradients,
    InOrder,
    Needs,
    Operands,
    given,
    picker,
)
from . import devices
from .arguments import Packer, packer
from .errors import LaunchRefusedError
from .family import Family, gradient_from_copy
from .launch import Launcher, choose_plan
from .memory import allocator

SCALARS = {
    torch.float16: HALF,
    torch.bfloat16: BFLOAT16,
    torch.float32: FLOAT,
    torch.float64: DOUBLE,
}
_LAUNCHERS_REMEMBERED = 256  # there is one for each pass, alignment and stream

_FORWARD_FIELDS = "negative_slope", "eps", "output", "statistics", "scratch"
_BACKWARD_FIELDS = "negative_slope", "statistics", "scratch"
_SHARD_FIELDS = "totals", "shards"
_WHOLE = Stage.WHOLE  # an enum is slow to find its members


class _BackwardLayout(NamedTuple):
    pack: Packer
    # The name, shape, strides and dtype of each gradient that is written.
    gradients: list[tuple[str, tuple[int, ...], tuple[int, ...], torch.dtype]]


class KernelCall:
    """Everything that follows from the arguments' shapes, strides, dtypes and device.

    Its methods take any non-empty tensors that agree in those with the ones it was made from, and
    raise KernelError before any launch if a kernel is not to be had.
    """

    def __init__(
        self, operands: Operands, num_groups: int, activation: Activation, out_dtype: torch.dtype
    ) -> None:
        input = operands.input
        if input.shape[1] > MAX_CHANNELS or input.numel() > MAX_ELEMENTS:
            raise RuntimeError(
                f"Expected input to have at most {MAX_CHANNELS} channels and {MAX_ELEMENTS} "
                f"elements, but got shape {list(input.shape)}"
            )
        self.out_dtype = out_dtype
        self.memory_format = output_format(input)
        self.copies_input = not self._is_dense(input)
        self._device = input.device
        self._shape = tuple(input.shape)
        self._strides = dense_strides(self._shape, self.memory_format)
        self._empty = allocator(input.device)
        self._negative_slope = activation.negative_slope
        self._given = tuple(given(operands))
        self._pick = picker(self._given)
        self._forward_fields = packer(*_FORWARD_FIELDS, *self._given)
        self._backward_layouts: dict[tuple[Needs, bool], _BackwardLayout] = {}

        self._families = {name: Family(operands, names) for name, names in FAMILIES.items()}
        self._gradient_layouts = {"input": (self._shape, self._strides, input.dtype)}
        self._sample_strides: dict[str, int] = {}
        self._copied: dict[str, Family] = {}  # the small operands that cannot be read in place
        for family in self._families.values():
            self._gradient_layouts |= family.gradient_layouts
            self._sample_strides |= family.sample_strides
            self._copied |= dict.fromkeys(family.names if family.is_copied else (), family)
        self._copies = self.copies_input or bool(self._copied)

        family_types: dict[str, Any] = {
            name: SCALARS[family.dtype] if family.is_compiled_in else ABSENT
            for name, family in self._families.items()
        }
        spatial = math.prod(self._shape[2:])
        self.problem = Problem(
            samples=input.shape[0],
            channels=input.shape[1],
            spatial=spatial,
            groups=num_groups,
            # Without a spatial extent the layouts are the same, and this one has vectors.
            channels_last=self.memory_format != torch.contiguous_format or spatial == 1,
            input=SCALARS[input.dtype],
            result=SCALARS[out_dtype],
            activation=DEFINITIONS[activation.name].struct,
            **family_types,
        )
        self._current_stream: Callable[[], Hashable] = lambda: None  # until the device is open
        self._launchers: dict[object, Launcher] = {}
        self._plans: dict[tuple[Problem, DeviceLimits], Plan] = {}  # most streams share them

    def forward(
        self,
        operands: InOrder,
        eps: float,
        statistics: Tensor | None,
        moments: Tensor | None = None,
    ) -> Tensor:
        """The output. Fills ``statistics`` if it is given.

        ``moments`` is a contiguous stack of what ``moments()`` returned for each shard of a tensor.
        With it, the input is normalised as a part of that tensor.
        """
        tensors = self._pick(self._readable(operands) if self._copies else operands)
        address = tensors[0].data_ptr()
        launcher = self._launchers.get((address % VECTOR_BYTES, self._current_stream()))
        if launcher is None or moments is not None:
            launcher = self.launcher(address, None, Stage.WHOLE if moments is None else Stage.APPLY)
        output = self._empty(self._shape, self._strides, self.out_dtype)
        scratch = self._new_scratch(launcher) if launcher.scratch_bytes else None
        pack = self._forward_fields
        fields = [
            self._negative_slope,
            eps,
            output.data_ptr(),
            0 if statistics is None else statistics.data_ptr(),
            0 if scratch is None else scratch.data_ptr(),
            address,
        ]
        for tensor in tensors[1:]:
            fields.append(tensor.data_ptr())
        if moments is not None:
            pack = packer(*_FORWARD_FIELDS, *self._given, *_SHARD_FIELDS)
            fields += moments.data_ptr(), moments.shape[0]
        try:
            launcher.run(pack, fields)
        except LaunchRefusedError:
            self._launchers.clear()
            return self.forward(operands, eps, statistics, moments)
        return output

    def moments(self, operands: Operands) -> Tensor:
        """``[N, groups, 4]``: the kernels' ``Moments`` of what is normalised."""
        readable = self._readable(operands)
        launcher = self.launcher(readable.input.data_ptr(), None, Stage.REDUCE)
        shape = self.problem.samples, self.problem.groups, MOMENTS_NUMBERS
        moments = self._empty(shape, dense_strides(shape), real_dtype(operands.input))
        scratch = self._new_scratch(launcher)
        addresses = [tensor.data_ptr() for tensor in (scratch, *self._pick(readable), moments)]
        launcher.run(packer("scratch", *self._given, "totals"), addresses)
        return moments

    def backward(
        self,
        grad_output: Tensor,
        operands: InOrder,
        statistics: Tensor,
        needs: Needs,
        stage: Stage = Stage.WHOLE,
        sums: Tensor | None = None,
    ) -> Gradients:
        """The gradients that ``needs`` asks for.

        A shard takes two stages, with contiguous ``sums`` of ``[1, N, groups, 2]``. The first fills
        them, and can give the gradients of the operands that come after the norm. The second takes
        their means over the whole tensor, and can give the gradients of those before it.
        """
        tensors = self._pick(self._readable(operands) if self._copies else operands)
        if not self._is_dense(grad_output) or compat.may_have_no_memory(grad_output):
            grad_output = self._dense_copy(grad_output)
        statistics = statistics.contiguous()
        address, grad_address = tensors[0].data_ptr(), grad_output.data_ptr()
        launcher = self.launcher(address | grad_address, needs, stage)

        request = needs, sums is not None
        pack, layouts = self._backward_layouts.get(request) or self._lay_out(*request)
        scratch = self._new_scratch(launcher) if launcher.scratch_bytes else None
        fields = [
            self._negative_slope,
            statistics.data_ptr(),
            0 if scratch is None else scratch.data_ptr(),
            address,
        ]
        for tensor in tensors[1:]:
            fields.append(tensor.data_ptr())
        fields.append(grad_address)
        gradients, empty = {}, self._empty
        for name, shape, strides, dtype in layouts:
            gradients[name] = gradient = empty(shape, strides, dtype)
            fields.append(gradient.data_ptr())
        if sums is not None:
            fields += sums.data_ptr(), sums.shape[0]
        try:
            launcher.run(pack, fields)
        except LaunchRefusedError:
            self._launchers.clear()
            return self.backward(grad_output, operands, statistics, needs, stage, sums)

        if "input" not in needs:
            gradients.pop("input", None)
        for name in self._copied:
            if name in needs:
                operand = getattr(Operands(*operands), name)
                gradients[name] = gradient_from_copy(gradients[name], operand)
        return gradients

    def launcher(
        self, address: int, needs: Needs | None = None, stage: Stage = Stage.WHOLE
    ) -> Launcher:
        """For the current stream and tensors aligned like ``address``. ``needs`` means backward."""
        launcher = self._launchers.get(self._launcher_key(address, needs, stage))
        if launcher is None:
            device = devices.open_device(self._device)
            self._current_stream = device.current_stream
            request = self.problem_for(address, needs, stage), device.stream_limits()
            if request not in self._plans:
                self._plans[request] = choose_plan(*request, device)
            if len(self._launchers) >= _LAUNCHERS_REMEMBERED:
                self._launchers.clear()
            launcher = Launcher(self._plans[request], device, self._sample_strides)
            self._launchers[self._launcher_key(address, needs, stage)] = launcher
        return launcher

    def problem_for(self, address: int, needs: Needs | None, stage: Stage = Stage.WHOLE) -> Problem:
        problem = self.problem._replace(alignment=math.gcd(address, VECTOR_BYTES), stage=stage)
        if needs is None:
            return problem
        wanted = {name: f.gradient for name, f in self._families.items() if f.names & needs}
        return problem._replace(
            backward=True, gradients=SmallGradients(**wanted), has_output=bool(needs & BEFORE_NORM)
        )

    def _lay_out(self, needs: Needs, is_shard: bool) -> _BackwardLayout:
        # The kernel sums the gradient of add while it writes that of the input.
        written = needs | {"input"} if needs & BEFORE_NORM else needs
        names = [name for name in NAMES if name in written]
        fields = *_BACKWARD_FIELDS, *self._given, "grad_output", *(f"grad_{name}" for name in names)
        layout = self._backward_layouts[needs, is_shard] = _BackwardLayout(
            packer(*fields, *_SHARD_FIELDS) if is_shard else packer(*fields),
            [(name, *self._gradient_layouts[name]) for name in names],
        )
        return layout

    def _launcher_key(self, address: int, needs: Needs | None, stage: Stage) -> Hashable:
        """``forward`` spells out the shortest of these itself, to save a call."""
        key = address % VECTOR_BYTES, self._current_stream()
        if stage is not _WHOLE:
            return key, needs, stage
        return key if needs is None else (key, needs)

    def _new_scratch(self, launcher: Launcher) -> Tensor:
        """Freed on return: the allocator hands it out again only behind this call on its stream."""
        return self._empty((launcher.scratch_bytes,), (1,), torch.uint8)

    def _readable(self, in_order: InOrder) -> Operands:
        operands = Operands(*in_order)
        copies = {
            name: family.readable_copy(getattr(operands, name))
            for name, family in self._copied.items()
        }
        if self.copies_input:
            copies["input"] = self._dense_copy(operands.input)
        return operands._replace(**copies)

    def _is_dense(self, tensor: Tensor) -> bool:
        return tensor.is_contiguous(memory_format=self.memory_format) and not tensor.is_neg()

    def _dense_copy(self, tensor: Tensor) -> Tensor:
        return self._empty(self._shape, self._strides, tensor.dtype).copy_(tensor)
