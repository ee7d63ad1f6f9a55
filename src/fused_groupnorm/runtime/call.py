"""Runs the kernels on tensors: copies what they cannot read in place, and allocates results."""

import math
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from ..planner.plan import Plan
from ..planner.problem import (
    ABSENT,
    BFLOAT16,
    DOUBLE,
    FLOAT,
    HALF,
    MAX_CHANNELS,
    MAX_ELEMENTS,
    VECTOR_BYTES,
    DeviceLimits,
    Gradient,
    Problem,
    Stage,
)
from ..spec.activations import KERNEL_STRUCTS
from ..spec.layout import dense_strides, output_format
from ..spec.operands import Gradients, Operands, real_dtype
from . import devices
from .errors import LaunchRefusedError
from .launch import Launcher, choose_plan
from .memory import allocator
from .small_operands import SmallOperands

SCALARS = {
    torch.float16: HALF,
    torch.bfloat16: BFLOAT16,
    torch.float32: FLOAT,
    torch.float64: DOUBLE,
}
_LAUNCHERS_REMEMBERED = 256  # there is one for each pass, alignment and stream


class KernelCall:
    """Everything that follows from the arguments' shapes, strides, dtypes and device.

    Its methods take any non-empty tensors that agree in those with the ones it was made from, and
    raise KernelError before any launch if a kernel is not to be had.
    """

    def __init__(
        self, operands: Operands, num_groups: int, activation: str | None, out_dtype: torch.dtype
    ) -> None:
        input, weight, bias, add, scale, shift = operands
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

        self._affine = affine = SmallOperands((weight, bias), input, 0)
        self._add = adds = SmallOperands((add,), input, input.dim() - 2)
        self._modulation = modulation = SmallOperands((scale, shift), input, input.dim() - 2)
        self._small = affine, affine, adds, modulation, modulation
        self._copies_small = any(small.are_copied for small in self._small)
        self._copies = self.copies_input or self._copies_small
        self._has_terms = adds.are_given or modulation.are_given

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
            affine=SCALARS[affine.dtype],
            activation=KERNEL_STRUCTS[activation],
            add=SCALARS[adds.dtype] if adds.are_given else ABSENT,
            modulation=SCALARS[modulation.dtype] if modulation.are_given else ABSENT,
        )
        self._current_stream: Callable[[], Hashable] = lambda: None  # until the device is open
        self._launchers: dict[object, Launcher] = {}
        self._plans: dict[tuple[Problem, DeviceLimits], Plan] = {}  # most streams share them

    def forward(
        self,
        operands: Operands,
        eps: float,
        statistics: Tensor | None,
        moments: Tensor | None = None,
    ) -> Tensor:
        """The output. Fills ``statistics`` if it is given.

        ``moments`` is a contiguous stack of what ``moments()`` returned for each shard of a tensor.
        With it, the input is normalised as a part of that tensor.
        """
        readable = self._readable(operands) if self._copies else operands
        input, weight, bias, _, _, _ = readable
        address = input.data_ptr()
        launcher = self._launchers.get((address % VECTOR_BYTES, self._current_stream()))
        if launcher is None or moments is not None:
            launcher = self.launcher(address, None, Stage.WHOLE if moments is None else Stage.APPLY)
        output = self._empty(self._shape, self._strides, self.out_dtype)
        scratch = self._new_scratch(launcher) if launcher.scratch_bytes else None
        fields: tuple[int, ...] = (
            address,
            output.data_ptr(),
            0 if weight is None else weight.data_ptr(),
            0 if bias is None else bias.data_ptr(),
            0 if statistics is None else statistics.data_ptr(),
            0 if scratch is None else scratch.data_ptr(),
        )
        if self._has_terms or moments is not None:
            fields += (0, 0, 0, *self._last_fields(readable, (None,) * 3, moments))
        try:
            launcher.run(eps, fields)
        except LaunchRefusedError:
            self._launchers.clear()
            return self.forward(operands, eps, statistics, moments)
        return output

    def moments(self, operands: Operands) -> Tensor:
        """``[N, groups, 4]``: the ``Moments`` of kernels/moments.cuh, of the input plus ``add``."""
        operands = self._readable(operands)
        address = operands[0].data_ptr()
        launcher = self.launcher(address, None, Stage.REDUCE)
        shape = self.problem.samples, self.problem.groups, 4
        real = real_dtype(operands[0])
        moments, scratch = (
            self._empty(shape, dense_strides(shape), real),
            self._new_scratch(launcher),
        )
        last_fields = self._last_fields(operands, (None,) * 3, moments)
        launcher.run(0.0, (address, 0, 0, 0, 0, scratch.data_ptr(), 0, 0, 0, *last_fields))
        return moments

    def backward(
        self,
        grad_output: Tensor,
        operands: Operands,
        statistics: Tensor,
        needs: Sequence[bool],
        stage: Stage = Stage.WHOLE,
        sums: Tensor | None = None,
    ) -> Gradients:
        """The gradients that ``needs`` asks for.

        A shard takes two stages, with contiguous ``sums`` of ``[1, N, groups, 2]``. The first fills
        them, and can give the gradients of weight, bias, scale and shift. The second takes their
        means over the whole tensor, and can give those of the input and add.
        """
        readable = self._readable(operands) if self._copies else operands
        input, weight, bias, _, _, _ = readable
        # Autograd may pass a tensor that stands for zeros, and has no memory.
        if not self._is_dense(grad_output) or grad_output._is_zerotensor():
            grad_output = self._dense_copy(grad_output)
        statistics = statistics.contiguous()
        address, grad_address = input.data_ptr(), grad_output.data_ptr()
        launcher = self.launcher(address | grad_address, needs, stage)

        grad_input = None
        if needs[0] or needs[3]:  # the gradient of add is summed from it
            grad_input = self._empty(self._shape, self._strides, input.dtype)
        grad_weight = self._affine.new_gradient(0) if needs[1] else None
        grad_bias = self._affine.new_gradient(1) if needs[2] else None
        scratch = self._new_scratch(launcher) if launcher.scratch_bytes else None
        fields: tuple[int, ...] = (
            address,
            0 if grad_input is None else grad_input.data_ptr(),
            0 if weight is None else weight.data_ptr(),
            0 if bias is None else bias.data_ptr(),
            statistics.data_ptr(),
            0 if scratch is None else scratch.data_ptr(),
            grad_address,
            0 if grad_weight is None else grad_weight.data_ptr(),
            0 if grad_bias is None else grad_bias.data_ptr(),
        )
        of_terms: Gradients = None, None, None
        if self._has_terms or sums is not None:
            of_terms = (
                self._add.new_gradient(0) if needs[3] else None,
                self._modulation.new_gradient(0) if needs[4] else None,
                self._modulation.new_gradient(1) if needs[5] else None,
            )
            fields += self._last_fields(readable, of_terms, sums)
        try:
            launcher.run(0.0, fields)
        except LaunchRefusedError:
            self._launchers.clear()
            return self.backward(grad_output, operands, statistics, needs, stage, sums)

        of_small = grad_weight, grad_bias, *of_terms
        if self._copies_small:
            of_small = tuple(map(SmallOperands.finished, self._small, of_small, operands[1:]))
        return grad_input if needs[0] else None, *of_small

    def launcher(
        self, address: int, needs: Sequence[bool] | None = None, stage: Stage = Stage.WHOLE
    ) -> Launcher:
        """For the current stream and tensors aligned like ``address``. ``needs`` means backward."""
        key: tuple[object, ...] = address % VECTOR_BYTES, self._current_stream()
        if needs is not None or stage is not Stage.WHOLE:
            key += needs and (needs[1] or needs[2], needs[3], needs[4] or needs[5]), stage.value
        launcher = self._launchers.get(key)
        if launcher is None:
            device = devices.open_device(self._device)
            self._current_stream = device.current_stream
            task = self.problem_for(address, needs, stage), device.stream_limits()
            if task not in self._plans:
                self._plans[task] = choose_plan(*task, device)
            if len(self._launchers) >= _LAUNCHERS_REMEMBERED:
                self._launchers.clear()
            key = key[0], device.current_stream(), *key[2:]
            launcher = self._launchers[key] = Launcher(self._plans[task], device)
        return launcher

    def problem_for(
        self, address: int, needs: Sequence[bool] | None, stage: Stage = Stage.WHOLE
    ) -> Problem:
        problem = self.problem._replace(alignment=math.gcd(address, VECTOR_BYTES), stage=stage)
        if needs is None:
            return problem
        gradients = (
            self._affine.gradient if needs[1] or needs[2] else Gradient.NONE,
            self._modulation.gradient if needs[4] or needs[5] else Gradient.NONE,
            self._add.gradient if needs[3] else Gradient.NONE,
        )
        return problem._replace(backward=True, gradients=gradients)

    def _last_fields(
        self, operands: Operands, gradients: Gradients, totals: Tensor | None
    ) -> tuple[int, ...]:
        """``arguments.FIELDS`` from add on."""
        add, scale, shift, grad_add, grad_scale, grad_shift = [
            0 if tensor is None else tensor.data_ptr() for tensor in (*operands[3:], *gradients)
        ]
        scale_stride, shift_stride = self._modulation.sample_strides
        return (
            *(add, self._add.sample_strides[0], scale, scale_stride, shift, shift_stride),
            *(grad_add, grad_scale, grad_shift),
            *(() if totals is None else (totals.data_ptr(), totals.shape[0])),
        )

    def _new_scratch(self, launcher: Launcher) -> Tensor:
        """Freed on return: the allocator hands it out again only behind this call on its stream."""
        return self._empty((launcher.scratch_bytes,), (1,), torch.uint8)

    def _readable(self, operands: Operands) -> Operands:
        input = self._dense_copy(operands[0]) if self.copies_input else operands[0]
        weight, bias, add, scale, shift = map(SmallOperands.readable, self._small, operands[1:])
        return input, weight, bias, add, scale, shift

    def _is_dense(self, tensor: Tensor) -> bool:
        return tensor.is_contiguous(memory_format=self.memory_format) and not tensor.is_neg()

    def _dense_copy(self, tensor: Tensor) -> Tensor:
        return self._empty(self._shape, self._strides, tensor.dtype).copy_(tensor)
