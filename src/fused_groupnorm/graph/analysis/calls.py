"""Which of PyTorch's ops a node calls, and with what, however the call is spelled."""

import functools
import inspect
import operator
import types
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ... import compat
from ..ops import (
    attention_ops,
    autograd_ops,
    chained_ops,
    coarse_terms,
    conv_ops,
    copies,
    doubling_ops,
    joins,
    norm_ops,
    parameter_ops,
)
from .values import value_of


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# The name of an op that changes its first argument ends in an underscore.
NORM = "our_norm"
REORDER = "our_reorder"
COPY = "our_copy"
SUM = "our_sum"
SEEN = "our_seen"
SNAPSHOT = "our_snapshot"
PREPARED = "our_prepared"  # a parameter, with other rules for its gradient
SMALL_OP = "our_small_op"  # on weights and terms
HIDDEN = "our_hidden"  # a module that only computes a new tensor, and that was not traced
IS_HIDDEN = "fused_groupnorm_is_hidden"  # an attribute of such a node's function
FETCH = "our_fetch"  # gets a layer's weight and bias, as a tuple, from whoever manages them
IS_FETCH = "fused_groupnorm_is_fetch"
CONVOLUTIONS = _names("conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d")
CASTS = _names("to type type_as float half bfloat16 double")
DROPOUTS = _names("dropout dropout1d dropout2d dropout3d")
ACTIVATIONS = _names(
    "silu relu leaky_relu gelu mish sigmoid tanh softplus elu selu celu relu6 hardtanh hardswish "
    "hardsigmoid"
)
ELEMENTWISE = ACTIVATIONS | _names(
    "add sub rsub mul div addcmul lerp neg abs exp log sqrt rsqrt pow square erf clamp clip "
    "clamp_min maximum minimum where"
)
POOLS = _names(
    "avg_pool2d avg_pool3d max_pool2d max_pool3d adaptive_avg_pool2d adaptive_avg_pool3d"
)
SPLITS = _names("split chunk tensor_split")
SHUFFLES = _names("pixel_shuffle pixel_unshuffle")
SIZE_QUERIES = _names("size numel dim getattr")  # the last only for ``shape``
# These keep every element once, and only give it another index or address.
RESHAPES = _names(
    "view reshape view_as reshape_as flatten unflatten squeeze unsqueeze permute transpose movedim "
    "moveaxis swapaxes rearrange contiguous"
)

_OPERATORS: dict[Any, str] = {
    operator.truediv: "div",
    operator.itruediv: "div_",
    operator.setitem: "setitem_",
    getattr: "getattr",
    **{
        getattr(operator, f"i{name}"): f"{name}_"
        for name in _names("add sub mul floordiv mod pow matmul and or xor lshift rshift")
    },
    norm_ops.norm: NORM,
    autograd_ops.reordered: REORDER,
    autograd_ops.handed_out: REORDER,
    autograd_ops.with_gradient_in: REORDER,
    autograd_ops.seen: SEEN,
    parameter_ops.snapshot: SNAPSHOT,
    parameter_ops.snapshots: SNAPSHOT,
    parameter_ops.channels_last_weight: PREPARED,
    parameter_ops.channels_last_weights: PREPARED,
    parameter_ops.with_own_gradients: PREPARED,
    copies.contiguous_above: REORDER,
    conv_ops.with_contiguous_weight_gradient: "our_hook",
    conv_ops.pointwise_convolution: "our_convolution",
    conv_ops.upsampling_convolution: "our_convolution",
    conv_ops.spread: "our_convolution",
    copies.contiguous: REORDER,
    conv_ops.frame_convolution: "our_convolution",
    norm_ops.summed: SUM,
    chained_ops.convolution: "our_convolution",
    chained_ops.norm: NORM,
    chained_ops.summed: SUM,
    chained_ops.result_of: "our_view",
    attention_ops.wide_attention: "our_attention",
    joins.joined_sums: COPY,
    doubling_ops.doubled: COPY,
    copies.assign: "our_assignment_",
    conv_ops.laid_out_weight: REORDER,
    coarse_terms.frames_resampled: SMALL_OP,
    autograd_ops.forked: "our_fork",
    conv_ops.expanded_bias: "our_view",
    parameter_ops.with_own_gradient: PREPARED,
    **dict.fromkeys(
        (conv_ops.convolved_term, conv_ops.upsampling_weight, parameter_ops.projections), SMALL_OP
    ),
    **dict.fromkeys((copies.cloned, copies.joined, copies.stacked, copies.padded), COPY),
    **dict.fromkeys((copies.upsampled, copies.repeated, copies.shuffled), COPY),
    **dict.fromkeys((copies.pixel_shuffled, copies.pixel_unshuffled), COPY),
}
_SYNONYMS = {
    "special_expit": "sigmoid",
    "multiply": "mul",
    "divide": "div",
    "true_divide": "div",
    "concat": "cat",
    "concatenate": "cat",
    **{f"{word}_": word for word in ("and", "or", "not", "is")},  # operators, none of them in place
}
_PYTHON_MODULES = "torch.nn.functional", "torch.functional", compat.POOLS_MODULE, "einops.einops"

_CONVOLUTION = {"weight": None, "bias": None, "stride": 1, "padding": 0}
# What follows the input, with defaults, for the ops that Python cannot inspect.
_PARAMETERS: dict[str, dict[str, Any]] = {
    "add": {"other": None, "alpha": 1},
    "sub": {"other": None, "alpha": 1},
    "mul": {"other": None},
    "div": {"other": None, "rounding_mode": None},
    "addcmul": {"tensor1": None, "tensor2": None, "value": 1},
    "leaky_relu": {"negative_slope": 0.01},
    "hardtanh": {"min_val": -1, "max_val": 1},
    "gelu": {"approximate": "none"},
    "softplus": {"beta": 1, "threshold": 20},
    "dropout": {"p": None, "train": None},
    "pow": {"exponent": None},
    "mean": {"dim": None, "keepdim": False},
    "cat": {"dim": 0},
    "stack": {"dim": 0},
    "unsqueeze": {"dim": None},
    "repeat_interleave": {"repeats": None, "dim": None, "output_size": None},
    "pixel_shuffle": {"upscale_factor": None},
    "pixel_unshuffle": {"downscale_factor": None},
    "chunk": {"chunks": None, "dim": 0},
    "tensor_split": {"sections": None, "dim": 0},
    "narrow": {"dim": None, "start": None, "length": None},
    "prelu": {"weight": None},
    "elu": {"alpha": 1.0},
    "split": {"split_size": None, "dim": 0},
    "rms_norm": {"normalized_shape": None, "weight": None, "eps": None},
    "linear": {"weight": None, "bias": None},
    "scaled_dot_product_attention": {
        **{"key": None, "value": None, "attn_mask": None, "dropout_p": 0.0, "is_causal": False},
        **{"scale": None, "enable_gqa": False},
    },
    "pad": {"pad": None, "mode": "constant", "value": None},
    "avg_pool2d": {
        **{"kernel_size": None, "stride": None, "padding": 0, "ceil_mode": False},
        **{"count_include_pad": True, "divisor_override": None},
    },
    "group_norm": {
        **{"num_groups": None, "weight": None, "bias": None},
        **{"eps": 1e-5, "cudnn_enabled": True},
    },
    "instance_norm": dict.fromkeys(
        ("weight", "bias", "running_mean", "running_var", "use_input_stats", "momentum", "eps"),
    )
    | {"cudnn_enabled": True},
    **{name: {} for name in ("relu", "sigmoid", "tanh", "square")},
    **{f"conv{rank}d": {**_CONVOLUTION, "dilation": 1, "groups": 1} for rank in (1, 2, 3)},
    **{
        f"conv_transpose{rank}d": {**_CONVOLUTION, "output_padding": 0, "groups": 1, "dilation": 1}
        for rank in (1, 2, 3)
    },
}


def name_of(node: object) -> str:
    """The op's name, such as "add". Empty unless it is ours or PyTorch's own, and unpatched."""
    if not isinstance(node, Node) or node.kwargs.get("out") is not None:
        return ""
    if hasattr(node.target, IS_HIDDEN):
        return HIDDEN
    if hasattr(node.target, IS_FETCH):
        return FETCH
    if node.op == "call_method":
        name = str(node.target)
        if not _is_pytorchs_method(name):
            return ""
        if name == "view" and torch.dtype in map(type, (*node.args, *node.kwargs.values())):
            return "view_dtype"  # no reshape: its shape depends on the type of its input
        return _SYNONYMS.get(name, name)
    if node.op != "call_function":
        return ""
    name = _function_name(node.target)
    if name and inspect.isfunction(node.target) and "inplace" in _signature(node.target).parameters:
        given = _signature(node.target).bind(*node.args, **node.kwargs).arguments
        return f"{name}_" if given.get("inplace") else name
    return name


def arguments_of(node: object, *names: str) -> dict[str, Any]:
    """All the arguments by name, if the node calls one of these ops in a form that we know."""
    name = name_of(node)
    if name not in names or not isinstance(node, Node):
        return {}
    if inspect.isfunction(node.target):
        bound = _signature(node.target).bind(*node.args, **node.kwargs)
        bound.apply_defaults()
        return dict(bound.arguments)
    defaults = {"input": None, **_PARAMETERS[name.removesuffix("_")]}
    if len(node.args) > len(defaults) or not node.kwargs.keys() <= defaults.keys():
        return {}
    return defaults | dict(zip(defaults, node.args, strict=False)) | dict(node.kwargs)


def input_of(node: Node) -> Any:
    return node.args[0] if node.args else node.kwargs.get("input")


def set_argument(node: Node, name: str, value: Any) -> None:
    """Replaces an argument by its name, in a node that ``arguments_of`` knows."""
    place = list(arguments_of(node, name_of(node))).index(name)
    if place < len(node.args):
        node.update_arg(place, value)
    else:
        node.update_kwarg(name, value)


def operands_of(node: object, name: str) -> tuple[Any, ...]:
    """Both operands of a plain ``a + b``, ``a * b`` or ``a / b``. Otherwise empty."""
    given = arguments_of(node, name)
    if not given or not is_number(given.get("alpha", 1), 1) or given.get("rounding_mode"):
        return ()
    return given["input"], given["other"]


def repeats_of(node: Node) -> list[Any]:
    """The counts of ``x.repeat(...)``, which may come one by one or as a sequence."""
    counts = node.args[1:]
    return list(counts[0] if counts and isinstance(counts[0], tuple | list) else counts)


def other_operand(node: object, name: str, one: Node) -> Any:
    """What the node adds to ``one``, or multiplies it by. None if it does something else."""
    operands = operands_of(node, name)
    others = [operand for operand in operands if operand is not one]
    return others.pop() if len(others) == 1 else None


def has_geometry(conv: Node, size: int, padding: int | None) -> bool:
    """Whether this is an ordinary convolution of stride 1, with one size in all dimensions."""
    given = arguments_of(conv, "conv1d", "conv2d", "conv3d")
    weight = value_of(given.get("weight"))
    if not (weight and weight.is_static and set(weight.shape[2:]) == {size}):
        return False
    wanted = {"stride": 1, "dilation": 1, "groups": 1} | (
        {} if padding is None else {"padding": padding}
    )
    return all(is_everywhere(given[name], number) for name, number in wanted.items())


def is_everywhere(argument: object, number: float) -> bool:
    """Whether an argument, such as a stride, is this number in every dimension."""
    numbers = argument if isinstance(argument, tuple | list) else [argument]
    return all(is_number(each, number) for each in numbers)


def is_number(argument: object, number: float) -> bool:
    return type(argument) in (int, float) and bool(argument == number)


def is_size_query(node: Node) -> bool:
    name = name_of(node)
    return name in SIZE_QUERIES and (name != "getattr" or "shape" in node.args)


_signature = functools.cache(inspect.signature)


def _function_name(function: Any) -> str:
    if not isinstance(function, types.FunctionType | types.BuiltinFunctionType):
        return ""
    if function in _OPERATORS:
        return _OPERATORS[function]
    if isinstance(function, types.FunctionType):  # its globals tell a replacement under ``wraps``
        is_known = function.__globals__.get("__name__") in _PYTHON_MODULES
        # F.silu calls the op by its name in torch, and the others likewise.
        inner = getattr(torch, function.__name__, function)
        is_known = is_known and (inner is function or isinstance(inner, types.BuiltinFunctionType))
    else:
        is_known = (function.__module__ or "").startswith(("torch", "_operator", "math"))
    return _SYNONYMS.get(function.__name__, function.__name__) if is_known else ""


def _is_pytorchs_method(name: str) -> bool:
    method = getattr(Tensor, name, None)
    if isinstance(method, types.FunctionType):
        return str(method.__globals__.get("__name__")).startswith("torch.")
    return method is not None
