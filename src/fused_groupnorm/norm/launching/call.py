"""Runs the kernels on tensors. ``forward`` and ``backward`` are hot: each line costs host time."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import compat
from ...jit import devices
from ...jit.errors import LaunchRefusedError
from ...jit.limits import DeviceLimits
from ..planner.constants import MOMENTS_NUMBERS, VECTOR_BYTES
from ..planner.plan import Plan
from ..planner.problem import Problem, Stage, Streams
from ..spec.activations import Activation
from ..spec.dtypes import real_dtype
from ..spec.form import PLAIN, Form
from ..spec.layout import dense_strides
from ..spec.operands import Gradients, InOrder, Needs, Operands, Picker, Summed, picker
from . import tuned_plans
from .arguments import Packer, packer
from .family import gradient_from_copy
from .launcher import Launcher, choose_plan
from .parameters import STREAMS
from .signature import BackwardRequest, Signature

_LAUNCHERS_REMEMBERED = 256  # there is one for each pass, alignment and stream

_FORWARD_FIELDS = "negative_slope", "eps", "output", "statistics", "scratch"
_BACKWARD_FIELDS = "negative_slope", "statistics", "scratch"
_FORWARD_SCRATCH, _BACKWARD_SCRATCH = (
    f.index("scratch") for f in (_FORWARD_FIELDS, _BACKWARD_FIELDS)
)
_INPUT = len(_FORWARD_FIELDS)  # the operands follow those fields
_SHARD_FIELDS = "totals", "shards"
_LARGE_FIELDS = {"input", *STREAMS, "grad_output", "grad_sum"}  # that the caller has allocated
_WHOLE = Stage.WHOLE  # looking up an enum's member is slow

_numbers = itertools.count()
_PickAddresses = Callable[[list[Any]], Sequence[int]]


class _Backward(NamedTuple):
    """What ``backward`` precomputes for one ``BackwardRequest``."""

    number: int  # stands for the request, and is faster to hash
    pick: Picker  # the operands that the kernels read
    pick_large: _PickAddresses
    pack: Packer
    streams: Streams
    written: list[tuple[str, tuple[int, ...], tuple[int, ...], torch.dtype]]  # name and layout
    is_final: bool  # whether the written gradients can be returned as they are


class KernelCall(Signature):
    """Launches the kernels on any non-empty tensors of one signature.

    Its methods raise KernelError before any launch if a kernel cannot be compiled or loaded.
    """

    def __init__(
        self,
        operands: Operands,
        num_groups: int,
        activation: Activation,
        out_dtype: torch.dtype,
        form: Form = PLAIN,
    ) -> None:
        super().__init__(operands, num_groups, activation, out_dtype, form)
        self._has_streams = bool(self.full_size.names)
        self._fields = *_FORWARD_FIELDS, *map(self.full_size.field_of, self._given)
        self._pick, self._pick_large = picker(self._given), _picker_of_large(self._fields)
        self._pack = packer(*self._fields)
        self._backwards: dict[tuple[Any, ...], _Backward] = {}
        self._current_stream: Callable[[], Hashable] = lambda: None  # until the device is open
        self._launchers: dict[object, Launcher] = {}
        self._plans: dict[tuple[Problem, DeviceLimits], Plan] = {}  # most streams share them

    def forward(
        self,
        operands: InOrder,
        eps: float,
        statistics: Tensor | None,
        moments: Tensor | None = None,
        total: Tensor | None = None,
        kept: Tensor | None = None,
    ) -> Tensor:
        """Returns the output. Fills ``statistics``, and ``total`` from ``new_sum``, if given.

        ``moments`` is a contiguous stack of what ``moments()`` returned for each shard of a tensor.
        With it, the input is normalised as a part of that tensor.
        ``kept`` gets the last frames once more. The call must be padded and channels-last.
        """
        tensors = self._pick(self._readable(operands) if self._copies else operands)
        shape, strides, dtype = self._output_layout
        output = self._empty(shape, strides, dtype)
        saved = 0 if statistics is None else statistics.data_ptr()
        fields: list[Any] = [self._negative_slope, eps, output.data_ptr(), saved, 0]
        for tensor in tensors:
            fields.append(tensor.data_ptr())
        address = fields[_INPUT]
        if self._has_streams:
            address = math.gcd(VECTOR_BYTES, *self._pick_large(fields))
        key: tuple[Any, ...] = address % VECTOR_BYTES, self._current_stream()
        pack, stage = self._pack, _WHOLE
        if moments is not None:
            pack, stage = packer(*self._fields, *_SHARD_FIELDS), Stage.APPLY
            fields += moments.data_ptr(), moments.shape[0]
            key += (stage,)
        elif kept is not None:
            pack = packer(*self._fields, "sum", "kept", "kept_positions")
            fields += (
                0 if total is None else total.data_ptr(),
                kept.data_ptr(),
                kept.shape[2:].numel(),
            )
        elif total is not None:
            pack = packer(*self._fields, "sum")
            fields.append(total.data_ptr())
        launcher = self._launchers.get(key)
        if launcher is None:
            launcher = self._remembered(key, self.problem_for(key[0], None, stage))
        if launcher.scratch_bytes:
            scratch = self._new_scratch(launcher)
            fields[_FORWARD_SCRATCH] = scratch.data_ptr()
        try:
            launcher.run(pack, fields)
        except LaunchRefusedError:
            self._launchers.clear()
            return self.forward(operands, eps, statistics, moments, total, kept)
        return output

    def new_sum(self) -> Tensor:
        return self._empty(*self._input_layout)

    def moments(self, operands: Operands) -> Tensor:
        """Returns the kernels' ``Moments`` of what is normalised, as ``[N, groups, 4]``."""
        readable = self._readable(operands)
        alignment = math.gcd(VECTOR_BYTES, readable.input.data_ptr())
        key = alignment, self._current_stream(), Stage.REDUCE
        launcher = self._launchers.get(key) or self._remembered(
            key, self.problem_for(alignment, None, Stage.REDUCE)
        )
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
        summed: Summed | None = None,
    ) -> Gradients:
        """Returns the gradients that ``needs`` asks for.

        A shard takes two stages, with contiguous ``sums`` of ``[1, N, groups, 2]``. The first fills
        them, and can give the gradients of the operands that come after the norm. The second takes
        their means over the whole tensor, and can give the gradients of those before it.
        """
        grad_sum, other_dtype = summed or (None, None)
        sum_gradient_dtype = None if grad_sum is None else grad_sum.dtype
        request = needs, other_dtype, sum_gradient_dtype, sums is not None
        backward = self._backwards.get(request) or self._prepare(BackwardRequest(*request))
        number, pick, pick_large, pack, streams, written, is_final = backward

        statistics = statistics.contiguous()
        tensors = [*pick(self._readable(operands) if self._copies else operands)]
        tensors.append(self._readable_gradient(grad_output))
        if grad_sum is not None:
            tensors.append(self._readable_gradient(grad_sum))
        fields: list[Any] = [self._negative_slope, statistics.data_ptr(), 0]
        for tensor in tensors:
            fields.append(tensor.data_ptr())
        gradients, empty = {}, self._empty
        for name, shape, strides, dtype in written:
            gradients[name] = gradient = empty(shape, strides, dtype)
            fields.append(gradient.data_ptr())

        alignment = math.gcd(VECTOR_BYTES, *pick_large(fields))
        key: tuple[Any, ...] = alignment, self._current_stream(), number
        if sums is not None:
            fields += sums.data_ptr(), sums.shape[0]
            key += (stage,)
        launcher = self._launchers.get(key)
        if launcher is None:
            launcher = self._remembered(key, self.problem_for(key[0], needs, stage, streams))
        if launcher.scratch_bytes:
            scratch = self._new_scratch(launcher)
            fields[_BACKWARD_SCRATCH] = scratch.data_ptr()
        try:
            launcher.run(pack, fields)
        except LaunchRefusedError:
            self._launchers.clear()
            return self.backward(grad_output, operands, statistics, needs, stage, sums, summed)
        return gradients if is_final else self._as_needed(gradients, Operands(*operands), needs)

    def launcher_for(self, problem: Problem) -> Launcher:
        """Returns a launcher for the current stream, planning and compiling if need be."""
        device = devices.open_device(self._device)
        self._current_stream = device.current_stream
        request = problem, device.stream_limits()
        if plan := self._plans.get(request):
            return Launcher(plan, device, self._sample_strides)
        plan, launches = choose_plan(*request, device, tuned_plans.rank_of(self._device, *request))
        self._plans[request] = plan
        return Launcher(plan, device, self._sample_strides, launches)

    def _remembered(self, key: tuple[Hashable, ...], problem: Problem) -> Launcher:
        launcher = self.launcher_for(problem)
        if len(self._launchers) >= _LAUNCHERS_REMEMBERED:
            self._launchers.clear()
        alignment, _, *rest = key  # the stream was unknown if the device was not open
        self._launchers[(alignment, self._current_stream(), *rest)] = launcher
        return launcher

    def _prepare(self, request: BackwardRequest) -> _Backward:
        needs, other_dtype, sum_gradient_dtype, is_shard = request
        # A saved sum has add in it already, and a null address stands for zeros.
        read = tuple(name for name in self._given if name != "add" or other_dtype is None)
        fields = *_BACKWARD_FIELDS, *map(self.full_size.field_of, read), "grad_output"
        fields += ("grad_sum",) * (sum_gradient_dtype is not None)
        gradients = self._gradient_layouts(request)
        backward = _Backward(
            next(_numbers),
            picker(read),
            _picker_of_large(fields),
            packer(
                *fields,
                *(field for field, _ in gradients.values()),
                *_SHARD_FIELDS * is_shard,
            ),
            self.full_size.backward_streams(needs, other_dtype, sum_gradient_dtype),
            [(name, *layout) for name, (_, layout) in gradients.items()],
            gradients.keys() == needs and needs.isdisjoint(self._copied),
        )
        return self._backwards.setdefault(request, backward)

    def _as_needed(self, gradients: Gradients, operands: Operands, needs: Needs) -> Gradients:
        if "add" in needs:  # if it is of full size
            gradients.setdefault("add", gradients["input"])
        for name in needs.intersection(self._copied):
            gradients[name] = gradient_from_copy(gradients[name], getattr(operands, name))
        return {name: gradient for name, gradient in gradients.items() if name in needs}

    def _new_scratch(self, launcher: Launcher) -> Tensor:
        """Allocates scratch memory. It may be freed once launched, as reuse is stream-ordered."""
        return self._empty((launcher.scratch_bytes,), (1,), torch.uint8)

    def _readable_gradient(self, gradient: Tensor) -> Tensor:
        # Comparing strides is the quickest test, but does not ignore those of dimensions of size 1.
        is_dense = gradient.stride() == self._input_layout[1] or self._is_dense(gradient)
        if is_dense and not (gradient.is_neg() or compat.may_have_no_memory(gradient)):
            return gradient
        return self._dense_copy(gradient)


@functools.cache
def _picker_of_large(fields: tuple[str, ...]) -> _PickAddresses:
    """Returns a function that picks the addresses whose alignment limits the vector width."""
    places = [place for place, field in enumerate(fields) if field in _LARGE_FIELDS]
    return operator.itemgetter(*places, places[0])  # with one place, it would not return a tuple
