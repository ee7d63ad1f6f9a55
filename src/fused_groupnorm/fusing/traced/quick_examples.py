"""Gives Dynamo the results of the two ops whose examples take it a third of a UNet's trace.

With free sizes, it would follow each through a dozen smaller ops. Anything unusual is left to it.
"""

from typing import Any

import torch
import torch.nn.functional as F

from ... import compat


def quick_example(op: object, args: Any, kwargs: Any) -> Any:
    """None, or a contiguous one. ``true_strides`` corrects that for other layouts."""
    if kwargs or torch.is_grad_enabled() or compat.may_autocast():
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
