"""Which ops are local, and how they run on a strip.

Rows are the height of an image or video, and the length of a sequence. Views may move them to
another dimension. A local op runs unchanged on a *window* of its input's rows. What it makes of
the window's ends is wrong unless they are the tensor's, and is cropped.
"""

import contextlib
import functools
import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node, map_arg

from ... import compat
from ...norm.spec.form import GROUP, PAD_MODES
from ..analysis.calls import (
    CASTS,
    CONVOLUTIONS,
    ELEMENTWISE,
    NORM,
    arguments_of,
    has_geometry,
    input_of,
    name_of,
)
from ..analysis.dtypes import HALF_DTYPES
from ..analysis.norm_call import NormCall
from ..ops import conv_ops, copies
from ..ops.autograd_ops import reordered
from ..ops.orders import channels_last
from .examples import Examples, call

_RESHAPES = {"view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"}
_COPIES = {"contiguous", "clone"}
_BROADCASTING = ELEMENTWISE | CASTS | {"zeros_like", "ones_like"}
# These are local if another number of rows passes through them, and nothing else changes.
_ALONG_OTHER_DIMENSIONS = {
    *("getitem", "narrow", "permute", "transpose", "movedim", "cat", "stack", "repeat"),
    *("repeat_interleave", "mean", "sum", "linear", "layer_norm", "prelu", "batch_norm"),
}
_POOL = "kernel_size", "stride", "padding"
_POOLS = {"avg_pool2d": _POOL, "max_pool2d": (*_POOL, "dilation")}  # their first options
_ODD_ROWS = 1_000_000_007


class Window(NamedTuple):
    scale: Fraction = Fraction(1)  # rows of the result for each of the input
    before: int = 0  # the halo, in rows of the result
    after: int = 0
    fewest: int = 1  # rows that the op accepts

    def around(self, start: int, end: int, rows: int) -> tuple[int, int]:
        """The rows of the input that give these of the result."""
        given, taken = self.scale.numerator, self.scale.denominator
        first = min((start - self.before) // given, (rows - self.fewest) // taken)
        first = max(first, 0) * taken
        return first, min(max(-((-end - self.after) // given) * taken, first + self.fewest), rows)


class Local(NamedTuple):
    dim: int  # of the result's rows
    inputs: dict[Node, int]  # those that are read by rows, each with the dimension of its own
    run: Callable[[Any, Any], Tensor]  # from the node's arguments and keywords
    window: Window = Window()
    is_heavy: bool = False  # too costly to run again for each of its readers


def local_form(node: Node, examples: Examples, dims: dict[Node, int]) -> Local | None:
    """``dims`` has the rows of the earlier local ops. Only a convolution or norm needs none."""
    name, source = name_of(node), input_of(node)
    if not isinstance(examples[node], Tensor) or not examples[node].numel():
        return None
    starts_rows = name in CONVOLUTIONS or name == NORM
    if not (starts_rows or any(input in dims for input in node.all_input_nodes)):
        return None
    if name in _BROADCASTING:
        return _broadcasting(node, examples, dims)
    if name in _ALONG_OTHER_DIMENSIONS:
        return _along_other_dimensions(node, examples, dims)
    if not (isinstance(source, Node) and isinstance(examples[source], Tensor)):
        return None
    dim = dims.get(source, max(examples[source].dim() - 2, 2) if starts_rows else None)
    if name != NORM and compat.leaves_of([node.args, node.kwargs]).count(source) > 1:
        return None  # it is also the weight, say
    rule = _RULES.get(name)
    return rule(node, examples, dim) if rule and dim is not None else None


def is_group_norm(node: Node) -> bool:
    return name_of(node) == NORM and NormCall.of(node).kind == GROUP


def _broadcasting(node: Node, examples: Examples, dims: dict[Node, int]) -> Local | None:
    result = examples[node]
    tensors = {x: examples[x] for x in node.all_input_nodes if isinstance(examples[x], Tensor)}
    from_end = {dims[x] - tensor.dim() for x, tensor in tensors.items() if x in dims}
    if len(from_end) != 1 or any(t.device != result.device and t.dim() for t in tensors.values()):
        return None
    (dim,) = from_end
    if -dim > result.dim() or (name_of(node) in CASTS and input_of(node) not in dims):
        return None
    inputs = _with_rows(tensors, dim, result.shape[dim])
    return Local(result.dim() + dim, inputs, functools.partial(call, node)) if inputs else None


def _with_rows(tensors: dict[Node, Tensor], from_end: int, rows: int) -> dict[Node, int]:
    """Those that are not broadcast along the rows."""
    has_rows = {
        x: t for x, t in tensors.items() if t.dim() >= -from_end and t.shape[from_end] == rows
    }
    return {x: t.dim() + from_end for x, t in has_rows.items()}


def _along_other_dimensions(node: Node, examples: Examples, dims: dict[Node, int]) -> Local | None:
    name, first = name_of(node), input_of(node)
    sources = list(first) if isinstance(first, tuple | list) else [first]
    found = {dims[source] for source in sources if source in dims}
    others = [examples[x] for x in node.all_input_nodes if x not in sources]
    if len(found) != 1 or (name == "getitem" and any(isinstance(x, Tensor) for x in others)):
        return None
    (dim,) = found
    if name == "linear" and dim == examples[first].dim() - 1:
        return None  # PyTorch would log the failure of the trial below
    if name == "batch_norm" and arguments_of(node, name).get("training") is not False:
        return None

    def stretched(input: Node) -> Any:
        example = examples[input]
        if input not in sources:
            return example
        return example.new_empty((*example.shape[:dim], _ODD_ROWS, *example.shape[dim + 1 :]))

    with contextlib.suppress(RuntimeError, IndexError, ValueError):
        shape = list(call(node, *map_arg((node.args, node.kwargs), stretched)).shape)
        place, rows = shape.index(_ODD_ROWS), examples[sources[0]].shape[dim]
        if (*shape[:place], rows, *shape[place + 1 :]) == examples[node].shape:
            run: Any = functools.partial(call, node)
            if name == "cat" and len(shape) == 5 and arguments_of(node, name):
                along = map_arg(arguments_of(node, name)["dim"], examples.__getitem__)
                run = functools.partial(_joined, along % 5)
            return Local(place, dict.fromkeys(sources, dim), run, is_heavy=name == "linear")
    return None


def _input_in(args: Any, kwargs: Any) -> Any:
    return args[0] if args else kwargs["input"]


def _joined(dim: int, args: Any, kwargs: Any) -> Tensor:
    return copies.joined(args[0] if args else kwargs["tensors"], dim)


def _reshape(node: Node, examples: Examples, dim: int) -> Local | None:
    """It is local if the dimensions outside the rows stay outside them."""
    old, new = examples[input_of(node)].shape, examples[node].shape
    places = [d for d in range(len(new)) if math.prod(new[:d]) == math.prod(old[:dim])]
    if not places:
        return None
    place = next((d for d in places if new[d] == old[dim]), places[-1])
    shape = *new[:place], -1, *new[place + 1 :]
    window = Window(Fraction(new[place], old[dim]))
    return Local(place, {input_of(node): dim}, lambda *own: _input_in(*own).reshape(shape), window)


def _copy(node: Node, examples: Examples, dim: int) -> Local:
    return Local(dim, {input_of(node): dim}, _input_in)


def _shuffle(node: Node, examples: Examples, dim: int) -> Local | None:
    old, new = examples[input_of(node)].shape, examples[node].shape
    if dim != len(old) - 2:
        return None
    window = Window(Fraction(new[dim], old[dim]))
    return Local(dim, {input_of(node): dim}, functools.partial(call, node), window)


def _norm(node: Node, examples: Examples, dim: int) -> Local | None:
    """GroupNorm's ``run`` is not called: a sweep gives it the whole tensor's statistics."""
    norm, shape = NormCall.of(node), examples[node].shape
    if not 2 <= dim < len(shape):
        return None
    terms = norm.input, norm.scale, norm.factor, norm.shift
    inputs = _with_rows({x: examples[x] for x in terms if x}, dim - len(shape), shape[dim])
    return Local(dim, inputs, functools.partial(call, node))


def _given(node: Node, examples: Examples) -> dict[str, Any]:
    given: Any = map_arg(arguments_of(node, name_of(node)), examples.__getitem__)
    return dict(given)


def _along(option: Any, place: int) -> Any:
    """One dimension's stride, say. ``place`` counts from the end."""
    return option[max(place, -len(option))] if isinstance(option, tuple | list) else option


def _sliding(size: int, stride: int, padding: int) -> Window:
    halo = -(-padding // stride), max(-((padding + stride - size) // stride), 0)
    return Window(Fraction(1, stride), *halo, size)


def _convolution(node: Node, examples: Examples, dim: int) -> Local | None:
    given, rank = _given(node, examples), examples[node].dim()
    if not (given and given["weight"].dim() == rank and 2 <= dim < rank):
        return None
    stride, padding, dilation = (
        _along(given[n], dim - rank) for n in ("stride", "padding", "dilation")
    )
    size = dilation * (given["weight"].shape[dim] - 1) + 1
    if "transpose" in name_of(node):
        window = Window(Fraction(stride), size, 2 * padding + stride)
    elif isinstance(padding, str):
        window = Window(Fraction(1), size, size, size)
    else:
        window = _sliding(size, stride, padding)
    names, is_half = list(given), given["input"].dtype == given["weight"].dtype in HALF_DTYPES
    is_product = rank > 3 and is_half and has_geometry(node, 1, 0)

    def run(args: Any, kwargs: Any) -> Tensor:
        own = given | dict(zip(names, args, strict=False)) | kwargs
        own["input"] = reordered(own["input"], channels_last(rank)) if rank > 3 else own["input"]
        if is_product:
            return conv_ops.pointwise_convolution(own["input"], own["weight"], own["bias"])
        result: Tensor = call(node, tuple(own.values()), {})
        return result

    return Local(dim, {input_of(node): dim}, run, window, is_heavy=True)


def _pool(node: Node, examples: Examples, dim: int) -> Local | None:
    args, kwargs = map_arg((node.args, node.kwargs), examples.__getitem__)
    given: Any = (
        {"stride": None, "padding": 0}
        | dict(zip(_POOLS[name_of(node)], args[1:], strict=False))
        | dict(kwargs)
    )
    place = dim - examples[node].dim()
    if place < -2 or _along(given.get("dilation", 1), place) != 1:
        return None
    size, padding = _along(given["kernel_size"], place), _along(given["padding"], place)
    window = _sliding(size, _along(given["stride"] or size, place), padding)
    return Local(dim, {input_of(node): dim}, functools.partial(call, node), window)


def _pad(node: Node, examples: Examples, dim: int) -> Local | None:
    given, rank = _given(node, examples), examples[node].dim()
    if not given or given["mode"] not in PAD_MODES:
        return None
    place = 2 * (rank - 1 - dim)
    top, bottom = (*given["pad"], *[0] * 2 * rank)[place : place + 2]
    cropped = max(-top, 0) + max(-bottom, 0)
    window = Window(Fraction(1), max(top, 0), cropped, max(top, bottom, 0) + cropped + 1)
    pad: Any = copies.padded if rank in (4, 5) else F.pad
    options = tuple(given["pad"]), given["mode"], given["value"]
    return Local(dim, {input_of(node): dim}, lambda *own: pad(_input_in(*own), *options), window)


def _interpolate(node: Node, examples: Examples, dim: int) -> Local | None:
    given, shape = _given(node, examples), examples[node].shape
    if not given or dim < 2 or given["align_corners"] or given["antialias"]:
        return None
    factor = shape[dim] / given["input"].shape[dim]
    if given["size"] is None and _along(given["scale_factor"], dim - len(shape)) != factor:
        return None
    if factor != int(factor) or int(factor).bit_count() != 1:  # others are rounded by position
        return None
    halo = 0 if given["mode"].startswith("nearest") else 2 * int(factor)
    interpolate: Any = copies.upsampled if len(shape) > 3 else F.interpolate

    def run(args: Any, kwargs: Any) -> Any:
        strip = _input_in(args, kwargs)
        options = {name: value for name, value in given.items() if name != "input"}
        if given["size"] is not None:
            options["size"] = *shape[2:dim], strip.shape[dim] * int(factor), *shape[dim + 1 :]
        return interpolate(strip, **options)

    return Local(dim, {input_of(node): dim}, run, Window(Fraction(int(factor)), halo, halo))


_RULES: dict[str, Callable[[Node, Examples, int], Local | None]] = {
    NORM: _norm,
    "pad": _pad,
    "interpolate": _interpolate,
    **dict.fromkeys(("pixel_shuffle", "pixel_unshuffle"), _shuffle),
    **dict.fromkeys(_RESHAPES, _reshape),
    **dict.fromkeys(_COPIES, _copy),
    **dict.fromkeys(CONVOLUTIONS, _convolution),
    **dict.fromkeys(_POOLS, _pool),
}
