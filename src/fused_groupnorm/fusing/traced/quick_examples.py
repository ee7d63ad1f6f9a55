"""Gives Dynamo the results of the few ops whose examples would take half of a trace.

With free sizes, it would follow each through a dozen smaller ops. Anything unusual is left to it.
And a model's blocks repeat the same ops on the same sizes, whose examples are worked out once.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from ... import compat
from ...graph.analysis.calls import CONVOLUTIONS, ELEMENTWISE, HIDDEN, RESHAPES, name_of
from ...graph.analysis.values import value_of, value_of_example

# Each makes a new tensor, which its arguments' descriptions alone describe.
_REPEATABLE = (
    CONVOLUTIONS
    | ELEMENTWISE
    | {
        *("cat", "stack", "pad", "interpolate", "zeros", "repeat", "linear", "mean"),
        *("normalize", "group_norm", "layer_norm"),
    }
)
_VIEWS = RESHAPES | {"getitem"}


class Repeats:
    """The examples that one trace has made. The first of each has left all guards that it needs."""

    def __init__(self) -> None:
        self._known: dict[object, Tensor] = {}

    def example(self, node: Node, args: Any, kwargs: Any, make: Callable[[], Any]) -> Any:
        if not _may_repeat(node) or torch.is_grad_enabled() or compat.may_autocast():
            return make()
        try:
            key = node.target, torch.is_inference_mode_enabled(), _key((args, [*kwargs.items()]))
            known = self._known.get(key)
        except TypeError:  # an argument that cannot be compared
            return make()
        if known is not None:
            return compat.example_like(known)
        result = make()
        is_new = type(result) is compat.FakeTensor and not (args and result is args[0])
        if is_new and result.dim() > 2:
            self._known[key] = compat.example_like(result)  # the model may reshape its own in place
        return result


def _may_repeat(node: Any) -> bool:
    """A view of an input may not, since Dynamo learns of writes to that through its examples."""
    if name_of(node) == "getitem" and any(map(value_of, node.all_input_nodes[1:])):
        return False  # a mask's result has sizes of its own
    source = node
    while name_of(source) in _VIEWS and source.args:
        source = source.args[0]
    return name_of(source) in _REPEATABLE or (source is not node and name_of(source) == HIDDEN)


def _key(argument: Any) -> Any:
    if isinstance(argument, slice):
        return slice, _key((argument.start, argument.stop, argument.step))
    if isinstance(argument, tuple | list):
        return type(argument), *map(_key, argument)  # as an index, a list is not a tuple
    return compat.described(argument)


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
