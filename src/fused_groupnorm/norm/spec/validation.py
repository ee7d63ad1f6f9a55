"""Rejects bad arguments, with the exception types that ``F.group_norm`` raises."""

import math
import operator
from typing import Any

import torch
from torch import Tensor

from .dtypes import FLOAT_DTYPES, default_out_dtype, sum_dtype
from .form import GROUP, PLAIN, Form, check_padding
from .operands import BEFORE_NORM, PARAMETERS, TERMS, Operands, given
from .sizes import is_surely

_HALF_DTYPES = (torch.float16, torch.bfloat16)


class _ZeroGroupsError(RuntimeError, ZeroDivisionError):
    """For zero groups, where ``torch.group_norm`` and ``F.group_norm`` raise different types."""


def plain_numbers(num_groups: Any, eps: Any) -> tuple[int, float]:
    """Returns both as Python numbers. PyTorch also takes NumPy's, and tensors of one element."""
    if isinstance(num_groups, bool) or not isinstance(num_groups, int):
        if isinstance(num_groups, bool) or not hasattr(num_groups, "__index__"):
            raise TypeError(f"num_groups must be an int, but got {num_groups!r}")
        num_groups = operator.index(num_groups)
    if not isinstance(eps, (int, float)) and not hasattr(eps, "__float__"):
        raise TypeError(f"eps must be a float, but got {eps!r}")
    return num_groups, float(eps)


def checked_out_dtype(
    operands: Operands,
    num_groups: int,
    out_dtype: torch.dtype | None,
    autocast: bool,
    *,
    is_shard: bool = False,
    form: Form = PLAIN,
) -> torch.dtype:
    """Checks the arguments, and returns the dtype of the result. A shard may be of any size."""
    input, terms = operands.input, given(operands, TERMS)
    _check_input(input)
    shape, dtype = list(input.shape), input.dtype
    if operands.residual is not None:
        _check_residual(operands.residual, input)
        dtype = sum_dtype(input, operands.residual)
    for name, term in terms.items():
        if name in BEFORE_NORM:
            shape = _checked_broadcast(name, term, input, shape)
    _check_groups(shape, num_groups)
    if not is_shard and form.norm == GROUP:
        _check_size(shape, num_groups)
    for name, parameter in given(operands, PARAMETERS).items():
        _check_parameter(name, parameter, input, shape, dtype, autocast)
    for name, term in terms.items():
        if name not in BEFORE_NORM:
            shape = _checked_broadcast(name, term, input, shape)
    if form.pad:
        check_padding(form, shape)
    if out_dtype is None:
        return default_out_dtype(dtype, autocast)
    if not isinstance(out_dtype, torch.dtype) or out_dtype not in FLOAT_DTYPES:
        raise TypeError(f"out_dtype must be one of {FLOAT_DTYPES}, but got {out_dtype!r}")
    return out_dtype


def _check_dense_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a Tensor, but got {type(value).__name__}")
    if value.is_nested:
        raise NotImplementedError(f"Expected {name} to be a dense tensor, but got a nested tensor")
    if value.layout != torch.strided:
        raise NotImplementedError(
            f"Expected {name} to be a dense tensor, but got layout {value.layout}"
        )


def _check_input(input: Tensor) -> None:
    _check_dense_tensor("input", input)
    if input.dim() < 2:
        raise RuntimeError(
            f"Expected at least 2 dimensions for input tensor but received {input.dim()}"
        )
    if input.dtype not in FLOAT_DTYPES:
        raise NotImplementedError(
            f"Expected input to be float16, bfloat16, float32 or float64, but got {input.dtype}"
        )


def _check_residual(residual: Tensor, input: Tensor) -> None:
    _check_term("residual", residual, input)
    if residual.shape != input.shape:
        raise RuntimeError(
            f"Expected residual to have the input's shape {list(input.shape)}, but got "
            f"{list(residual.shape)}. A term that broadcasts goes in add"
        )


def _check_groups(shape: list[int], num_groups: int) -> None:
    if num_groups <= 0:
        error = _ZeroGroupsError if num_groups == 0 else RuntimeError
        raise error(f"Expected num_groups to be greater than 0, but got {num_groups}")
    if shape[1] % num_groups != 0:
        raise RuntimeError(
            "Expected number of channels in input to be divisible by num_groups, but got input of "
            f"shape {shape} and num_groups={num_groups}"
        )


def _check_size(shape: list[int], num_groups: int) -> None:
    if is_surely(math.prod(shape) == 0):  # newer releases of PyTorch refuse empty groups
        torch.ops.aten.group_norm(torch.empty(shape, device="cpu"), num_groups)
    if is_surely(math.prod(shape) == num_groups):
        raise ValueError(
            "Expected more than 1 value per channel when training, but input of shape "
            f"{shape} has a single value for each of num_groups={num_groups}"
        )


def _check_device(name: str, tensor: Tensor, input: Tensor) -> None:
    if tensor.device != input.device:
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but {name} is on {tensor.device} "
            f"and input is on {input.device}"
        )


def _check_term(name: str, term: Tensor, input: Tensor) -> None:
    _check_dense_tensor(name, term)
    _check_device(name, term, input)
    if term.dtype not in FLOAT_DTYPES:
        raise RuntimeError(f"Expected {name} to be one of {FLOAT_DTYPES}, but got {term.dtype}")


def _checked_broadcast(name: str, term: Tensor, input: Tensor, shape: list[int]) -> list[int]:
    """The shape that a tensor of ``shape`` has once ``term`` is applied to it."""
    _check_term(name, term, input)
    missing = len(shape) - term.dim()
    pairs = list(zip([1] * missing + list(term.shape), shape, strict=False))
    if missing < 0 or any(own != 1 and other != 1 and own != other for own, other in pairs):
        raise RuntimeError(
            f"Expected {name} to broadcast against input of shape {shape} without adding "
            f"dimensions, but got {name} of shape {list(term.shape)}. A value for each channel has "
            f"shape {[shape[1]] + [1] * (len(shape) - 2)}"
        )
    return [other if own == 1 else own for own, other in pairs]


def _check_parameter(
    name: str,
    parameter: Tensor,
    input: Tensor,
    shape: list[int],
    dtype: torch.dtype,
    autocast: bool,
) -> None:
    """Checks a weight or bias against the ``shape`` and ``dtype`` of what is normalised."""
    _check_dense_tensor(name, parameter)
    if parameter.dim() != 1 or parameter.shape[0] != shape[1]:
        raise RuntimeError(
            f"Expected {name} to be a vector of size equal to the number of channels in input, but "
            f"got {name} of shape {list(parameter.shape)} and input of shape {shape}"
        )
    _check_device(name, parameter, input)
    allowed: tuple[torch.dtype, ...] = (dtype,)
    if autocast and dtype != torch.float64:
        if parameter.is_floating_point() and parameter.dtype.itemsize == 1:
            return  # autocast widens float8 too
        allowed = (*_HALF_DTYPES, torch.float32)
    elif dtype in _HALF_DTYPES:
        allowed = (dtype, torch.float32)
    if parameter.dtype not in allowed:
        raise RuntimeError(
            f"Expected {name} to be {' or '.join([str(dtype) for dtype in allowed])} for input of "
            f"{dtype}, but got {parameter.dtype}"
        )
