"""Runs the kernels on tensors: copies what they cannot read in place, and allocates results."""

import math

import torch
from torch import Tensor

from ..layout import output_format
from ..reference import Gradients
from . import devices
from .launch import Launcher, choose_plan
from .memory import allocator
from .problem import BFLOAT16, DOUBLE, FLOAT, HALF, MAX_CHANNELS, VECTOR_BYTES, Problem

SCALARS = {
    torch.float16: HALF,
    torch.bfloat16: BFLOAT16,
    torch.float32: FLOAT,
    torch.float64: DOUBLE,
}


class KernelCall:
    """Everything that follows from the arguments' shapes, strides, dtypes and device.

    Its methods take any non-empty tensors that agree in those with the ones it was made from, and
    raise KernelError before any launch if a kernel is not to be had.
    """

    def __init__(
        self,
        input: Tensor,
        num_groups: int,
        weight: Tensor | None,
        bias: Tensor | None,
        out_dtype: torch.dtype,
    ) -> None:
        self.out_dtype = out_dtype
        self.memory_format = output_format(input)
        self.copies_input = not self._is_dense(input)
        self._device = input.device
        self._shape = tuple(input.shape)
        self._strides = _dense_strides(self._shape, self.memory_format)
        self._empty = allocator(input.device)

        affine = [tensor for tensor in (weight, bias) if tensor is not None]
        dtypes = {tensor.dtype for tensor in affine} or {input.dtype}
        self._affine_dtype = dtypes.pop() if len(dtypes) == 1 else torch.float32
        self._copies_affine = any(
            t.dtype != self._affine_dtype or not t.is_contiguous() or t.is_neg() for t in affine
        )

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
            affine=SCALARS[self._affine_dtype],
        )
        self._launchers: dict[int | tuple[int, bool], Launcher] = {}

    def forward(
        self,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        eps: float,
        statistics: Tensor | None,
    ) -> Tensor:
        """The output. Fills ``statistics`` if it is given."""
        if self.copies_input:
            input = self._dense_copy(input)
        if self._copies_affine:
            weight, bias = self._affine_copy(weight), self._affine_copy(bias)
        address = input.data_ptr()
        launcher = self._launchers.get(address % VECTOR_BYTES) or self.forward_launcher(address)
        output = self._empty(self._shape, self._strides, self.out_dtype)
        scratch = self._new_scratch(launcher) if launcher.scratch_bytes else None
        launcher.run(
            address,
            output.data_ptr(),
            0 if weight is None else weight.data_ptr(),
            0 if bias is None else bias.data_ptr(),
            0 if statistics is None else statistics.data_ptr(),
            0,
            0,
            0,
            0 if scratch is None else scratch.data_ptr(),
            eps,
        )
        return output

    def backward(
        self,
        grad_output: Tensor,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        statistics: Tensor,
        needs: tuple[bool, bool, bool],
    ) -> Gradients:
        """The gradients of input, weight and bias that ``needs`` asks for."""
        given_weight, given_bias = weight, bias
        if self.copies_input:
            input = self._dense_copy(input)
        # Autograd may pass a tensor that stands for zeros, and has no memory.
        if not self._is_dense(grad_output) or grad_output._is_zerotensor():
            grad_output = self._dense_copy(grad_output)
        if self._copies_affine:
            weight, bias = self._affine_copy(weight), self._affine_copy(bias)
        statistics = statistics.contiguous()
        address, grad_address = input.data_ptr(), grad_output.data_ptr()
        launcher = self.backward_launcher(address | grad_address, needs[1] or needs[2])

        grad_input = grad_weight = grad_bias = None
        if needs[0]:
            grad_input = self._empty(self._shape, self._strides, input.dtype)
        if needs[1]:
            grad_weight = self._empty(self._shape[1:2], (1,), self._affine_dtype)
        if needs[2]:
            grad_bias = self._empty(self._shape[1:2], (1,), self._affine_dtype)
        scratch = self._new_scratch(launcher) if launcher.scratch_bytes else None
        launcher.run(
            address,
            0 if grad_input is None else grad_input.data_ptr(),
            0 if weight is None else weight.data_ptr(),
            0 if bias is None else bias.data_ptr(),
            statistics.data_ptr(),
            grad_address,
            0 if grad_weight is None else grad_weight.data_ptr(),
            0 if grad_bias is None else grad_bias.data_ptr(),
            0 if scratch is None else scratch.data_ptr(),
            0.0,
        )
        if self._copies_affine:
            return grad_input, _cast(grad_weight, given_weight), _cast(grad_bias, given_bias)
        return grad_input, grad_weight, grad_bias

    def forward_launcher(self, address: int) -> Launcher:
        key = address % VECTOR_BYTES
        return self._launchers.get(key) or self._new_launcher(key, key)

    def backward_launcher(self, address: int, affine_gradients: bool) -> Launcher:
        key = address % VECTOR_BYTES, affine_gradients
        return self._launchers.get(key) or self._new_launcher(key, key[0], True, affine_gradients)

    def _new_launcher(
        self,
        key: int | tuple[int, bool],
        address: int,
        backward: bool = False,
        affine_gradients: bool = False,
    ) -> Launcher:
        if self.problem.channels > MAX_CHANNELS:
            raise RuntimeError(
                f"Expected input to have at most {MAX_CHANNELS} channels, but got {self._shape[1]}"
            )
        problem = self.problem._replace(
            alignment=math.gcd(address, VECTOR_BYTES),
            backward=backward,
            affine_gradients=affine_gradients,
        )
        device = devices.open_device(self._device)
        launcher = self._launchers[key] = Launcher(choose_plan(problem, device), device)
        return launcher

    def _new_scratch(self, launcher: Launcher) -> Tensor:
        """Freed on return: the allocator hands it out again only behind this call on its stream."""
        return self._empty((launcher.scratch_bytes,), (1,), torch.uint8)

    def _is_dense(self, tensor: Tensor) -> bool:
        return tensor.is_contiguous(memory_format=self.memory_format) and not tensor.is_neg()

    def _dense_copy(self, tensor: Tensor) -> Tensor:
        return self._empty(self._shape, self._strides, tensor.dtype).copy_(tensor)

    def _affine_copy(self, tensor: Tensor | None) -> Tensor | None:
        return None if tensor is None else tensor.to(self._affine_dtype).resolve_neg().contiguous()


def _dense_strides(shape: tuple[int, ...], memory_format: torch.memory_format) -> tuple[int, ...]:
    order = list(range(len(shape)))
    if memory_format != torch.contiguous_format:
        order.append(order.pop(1))
    sizes = [shape[dim] for dim in order]
    return tuple(math.prod(sizes[order.index(dim) + 1 :]) for dim in range(len(shape)))


def _cast(gradient: Tensor | None, like: Tensor | None) -> Tensor | None:
    return None if gradient is None or like is None else gradient.to(like.dtype)
