"""What follows from the shapes, strides, dtypes and device of a call's tensors."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ...jit.allocation import allocator
from ...strided.launch import copy
from ..planner.constants import VECTOR_BYTES
from ..planner.problem import (
    ABSENT,
    NO_PADDING,
    NO_STREAMS,
    Problem,
    SmallGradients,
    Stage,
    Streams,
)
from ..spec.activations import Activation
from ..spec.form import PLAIN, Form
from ..spec.layout import dense_strides, output_format
from ..spec.operands import BEFORE_NORM, FAMILIES, InOrder, Needs, Operands, given
from .family import Family, Layout
from .problems import forward_problem
from .streams import STREAM_OF, FullSizeOperands


class BackwardRequest(NamedTuple):
    """The options in which backward calls of one signature can differ."""

    needs: Needs
    other_dtype: torch.dtype | None  # that of ``Summed``, if the input is a saved sum
    sum_gradient_dtype: torch.dtype | None
    is_shard: bool


class Signature:
    """Derives the planner's problems from a call's tensors, and copies any kernels cannot read."""

    def __init__(
        self,
        operands: Operands,
        num_groups: int,
        activation: Activation,
        out_dtype: torch.dtype,
        form: Form = PLAIN,
    ) -> None:
        self.out_dtype = out_dtype
        self.memory_format = output_format(operands.input)
        # The kernels' sum has the type of their input, so the wider summand takes that place.
        residual = operands.residual
        self._swaps = residual is not None and residual.itemsize > operands.input.itemsize
        operands = self._in_kernel_order(operands)
        input, tensors = operands.input, given(operands)
        self._device, self._given = input.device, tuple(tensors)
        self._empty = allocator(input.device)
        self._negative_slope = activation.negative_slope

        shape = tuple(input.shape)
        self._input_layout: Layout = shape, dense_strides(shape, self.memory_format), input.dtype
        self._output_layout: Layout = *self._input_layout[:2], out_dtype
        if form.pad:
            shape = form.padded(shape)
            self._output_layout = shape, dense_strides(shape, self.memory_format), out_dtype

        self.full_size = FullSizeOperands(operands)
        self._large = "input", *self.full_size.names
        self.not_dense = [name for name in self._large if not self._is_dense(tensors[name])]
        small = {name: tensor for name, tensor in tensors.items() if name not in self._large}
        self._families = {name: Family(input, small, names) for name, names in FAMILIES.items()}
        self._sample_strides: dict[str, int] = {}
        self._copied: dict[str, Family] = {}  # the small operands that cannot be read in place
        for family in self._families.values():
            self._sample_strides |= family.sample_strides
            self._copied |= dict.fromkeys(family.names if family.is_copied else (), family)
        self._copies = bool(self._swaps or self.not_dense or self._copied)

        described = input, self.memory_format, self._families, self.full_size.forward_streams
        self.problem = forward_problem(*described, num_groups, activation, out_dtype, form)

    def backward_problem(self, address: int, needs: Needs, stage: Stage = Stage.WHOLE) -> Problem:
        """Predicts backward's problem, assuming that other ops also use a residual sum."""
        types = self.full_size.backward_streams(needs - {"residual"})
        if types.rounds_sum:
            other = types.residual if types.residual != self.problem.input else ABSENT
            types = types._replace(residual=ABSENT, rounds_sum=False)
            types = types._replace(sum_gradient=self.problem.input, residual_gradient=other)
        return self.problem_for(address, needs, stage, types)

    def problem_for(
        self,
        address: int,
        needs: Needs | None,
        stage: Stage = Stage.WHOLE,
        types: Streams = NO_STREAMS,
    ) -> Problem:
        """Returns the problem for tensors aligned like ``address``; backward if given ``needs``."""
        problem, alignment = self.problem, math.gcd(address, VECTOR_BYTES)
        if alignment != problem.alignment or stage is not problem.stage:
            problem = problem._replace(alignment=alignment, stage=stage)
        if needs is None:
            return problem
        wanted = {name: f.gradient for name, f in self._families.items() if f.names & needs}
        return problem._replace(
            backward=True,
            gradients=SmallGradients(**wanted),
            has_output=bool(needs & BEFORE_NORM),
            streams=types,
            padding=NO_PADDING,
        )

    def _gradient_layouts(self, request: BackwardRequest) -> dict[str, tuple[str, Layout]]:
        """The field of ``Tensors`` and the layout of each gradient that the kernels write."""
        needs = request.needs
        # The kernel sums the gradient of add while it writes that of the input.
        layouts = {"input": self._input_layout} if needs & BEFORE_NORM else {}
        for family in self._families.values():
            layouts |= {name: family.gradient_layout(name) for name in sorted(family.names & needs)}
        fields = {name: (f"grad_{name}", layout) for name, layout in layouts.items()}
        for name, dtype in self.full_size.written_gradients(needs, request.other_dtype).items():
            fields[name] = f"grad_{STREAM_OF[name]}", (*self._input_layout[:2], dtype)
        return fields

    def _readable(self, in_order: InOrder) -> Operands:
        operands = self._in_kernel_order(Operands(*in_order))
        copies = {
            name: family.readable_copy(getattr(operands, name))
            for name, family in self._copied.items()
        }
        copies |= {name: self._dense_copy(getattr(operands, name)) for name in self.not_dense}
        return operands._replace(**copies) if copies else operands

    def _in_kernel_order(self, operands: Operands) -> Operands:
        input, residual = operands.input, operands.residual
        if self._swaps and residual is not None:
            return operands._replace(input=residual, residual=input)
        return operands

    def _is_dense(self, tensor: Tensor) -> bool:
        return tensor.is_contiguous(memory_format=self.memory_format) and not tensor.is_neg()

    def _dense_copy(self, tensor: Tensor) -> Tensor:
        return copy(self._empty(*self._input_layout[:2], tensor.dtype), tensor)
