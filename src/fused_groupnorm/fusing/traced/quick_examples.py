"""Gives Dynamo the results of the few ops whose examples would take half of a trace.

With free sizes, it would follow each through a dozen smaller ops. Anything unusual is left to it.
"""

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import compat
from ...graph.analysis.values import value_of_example


def quick_example(op: object, args: Any, kwargs: Any) -> Any:
    """None to leave it to Dynamo. ``true_strides`` corrects the layout of GroupNorm's."""
    if not args or type(args[0]) is not compat.FakeTensor or args[0].layout != torch.strided:
        return None
    if op is operator.getitem:
        return _sliced(*args)
    if torch.is_grad_enabled() or compat.may_autocast():
        return None
    if op is F.normalize and len(args) == 1 and kwargs.keys() == {"dim"}:
        value, dim = value_of_example(args[0]), kwargs["dim"]
        if value and value.is_float and value.order and dim in range(-value.rank, value.rank):
            return args[0].new_empty_strided(args[0].shape, args[0].stride())
    if kwargs:
        return None
    if op is F.group_norm and len(args) == 5:
        input, groups, weight, bias, _ = args
        if (
            _fit(input, 1, weight, bias)
            and type(groups) is int
            and groups > 0
            and weight.dim() == 1
        ):
            return None if weight.shape[0] % groups else input.new_empty(input.shape)
    if op is F.linear and len(args) == 3:
        input, weight, bias = args
        if _fit(input, -1, weight, bias) and weight.dim() == 2:
            return input.new_empty((*input.shape[:-1], weight.shape[0]))
    return None


def _sliced(input: Tensor, index: Any) -> Tensor | None:
    """For an index such as ``[:, :, -2:, :, :]``, where Dynamo would cut each dimension."""
    if type(index) is not tuple or len(index) > input.dim() or {*map(type, index)} != {slice}:
        return None
    result = None
    for dim, cut in enumerate(index):
        if not all(type(bound) in (int, type(None)) for bound in (cut.start, cut.stop)):
            return None
        if cut.step is not None:
            return None
        if cut != slice(None):
            result = torch.ops.aten.slice(
                input if result is None else result, dim, cut.start, cut.stop
            )
    return result


def _fit(input: Any, dim: int, weight: Any, bias: Any) -> bool:
    """Whether these are plain tensors of one kind, and the input's ``dim`` is the weight's last."""
    tensors = [input, weight] if bias is None else [input, weight, bias]
    return (
        all(type(x) is compat.FakeTensor and x.layout == torch.strided for x in tensors)
        and len({(x.dtype, x.device) for x in tensors}) == 1
        and input.is_floating_point()
        and input.dim() > 2
        and weight.dim() > 0
        and not any(map(compat.is_free, (*weight.shape, input.shape[dim])))
        and input.shape[dim] == weight.shape[-1]
        and (bias is None or bias.shape == weight.shape[:1])
    )
