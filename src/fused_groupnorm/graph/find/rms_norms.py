"""Finds the RMS norm over channels, however it is spelled, and gives it our kernel."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from ...norm.spec.form import CLAMPED_RMS, RMS
from ..analysis.axes import only_dimension, permutation_of
from ..analysis.calls import (
    CASTS,
    arguments_of,
    input_of,
    is_number,
    name_of,
    operands_of,
    other_operand,
)
from ..analysis.dtypes import HALF_DTYPES, narrows, undoes_rounding, unwidened
from ..analysis.norm_call import NormCall
from ..analysis.values import known, value_of
from ..program import Program, only_reader
from ..targets import is_target


@dataclass
class _Spelling:
    """The norm of ``input``, whose dimensions are in the order ``order`` in ``parts[-1]``."""

    input: Node
    order: tuple[int, ...]
    parts: list[Node]
    options: dict[str, Any]  # of NormCall
    is_narrowed: bool = False  # by a cast among the parts

    @property
    def is_in_order(self) -> bool:
        return self.order == tuple(sorted(self.order))


def may_be_rms_norm(node: Node) -> bool:
    """Whether the op could be part of an RMS norm. It needs no cleaned graph."""
    value = value_of(node) if name_of(node) in ("normalize", "rms_norm", "sqrt", "rsqrt") else None
    return bool(value and value.rank >= 3 and is_target(value.device))


def use_rms_kernel(program: Program) -> None:
    for node in program.nodes("normalize", "rms_norm", "mul", "div"):
        if (found := _spelling_at(node)) is None:
            continue
        end, source = found.parts[-1], known(found.input)
        read = [found.input, *found.parts[:-1], *found.options.values()]
        if not program.memory.can_move_read(read, min(found.parts), end):
            continue
        stock = known(end)
        value = stock._replace(
            shape=source.shape, order=tuple(found.order[dim] for dim in stock.order or ())
        )
        call = NormCall(found.input, num_groups=1, **found.options, out_dtype=value.dtype)
        result = norm = program.add_norm(end, value, call, node)
        if found.is_narrowed:
            program.narrowed.add(norm)
        program.saved_in_stock.update(_saved_in_stock(found))
        if not found.is_in_order:
            result = program.call(end, stock, "permute", norm, found.order)
        program.replace(end, result)
        for part in sorted(found.parts, reverse=True):
            program.remove(part)


def _saved_in_stock(found: _Spelling) -> list[Node]:
    """What the stock ops save for backward: the weight, and the input unless it is widened."""
    source = known(found.input)
    is_widened = any(known(part).dtype.itemsize > source.dtype.itemsize for part in found.parts)
    factors = [found.options.get("weight"), None if is_widened else found.input]
    return [factor for factor in factors if factor and source.requires_grad]


def _spelling_at(node: Node) -> _Spelling | None:
    """The RMS norm in which this node divides by the root, if there is one."""
    value = value_of(node)
    found = _division(node) if value and value.rank >= 3 and value.elements > 1 else None
    if found is None or not (value and value.is_float and is_target(value.device)):
        return None
    while (user := only_reader(found.parts[-1])) and _take(found, user):
        found.parts.append(user)
    if found.options["kind"] == CLAMPED_RMS:
        if not found.options.keys() & {"length", "weight"}:
            return None  # such as an embedding of length 1
        found.options.setdefault("length", 1.0)
    tensors = [found.input, *found.parts, found.options.get("weight"), found.options.get("bias")]
    values = [value_of(tensor) for tensor in tensors if tensor is not None]
    if not all(each and each.is_float and each.device == value.device for each in values):
        return None
    is_double = {each.dtype == torch.float64 for each in values if each}
    return found if len(is_double) == 1 and known(found.parts[-1]).order else None


def _division(node: Node) -> _Spelling | None:
    options: dict[str, Any] = {"kind": RMS}
    parts: list[Node] = []
    dim = None
    if given := arguments_of(node, "normalize"):
        input, dim = given["input"], given["dim"] if is_number(given["p"], 2) else None
        options |= {"kind": CLAMPED_RMS, "eps": given["eps"]}
    elif given := arguments_of(node, "rms_norm"):
        input, shape, eps = given["input"], given["normalized_shape"], given["eps"]
        if eps is None and known(node).dtype not in HALF_DTYPES:  # where releases differ
            eps = torch.finfo(known(node).dtype).eps
        dim = -1 if isinstance(shape, tuple | list) and len(shape) == 1 else None
        options |= {"eps": eps} | ({"weight": given["weight"]} if given["weight"] else {})
    else:
        for input, divisor, root in _quotients(node):
            if mean := _mean_square(divisor, root, input):
                parts, dim, options["eps"] = mean
                break
    dim = only_dimension(dim, known(node).rank)
    if dim is None or not _is_scalar(options["eps"]) or not value_of(input):
        return None

    source = unwidened(input)
    parts += [input] * (source is not input)
    order = permutation_of(source) if dim != 1 else tuple(range(known(node).rank))
    if not order or order[dim] != 1:
        return None
    if dim != 1:
        parts.append(source)
        source = input_of(source)
    return _Spelling(source, order, [*parts, node], options)


def _quotients(node: Node) -> list[tuple[Any, Any, str]]:
    """What may be a tensor, the root of its mean square, and the op that takes that root."""
    if factors := operands_of(node, "mul"):
        left, right = factors
        return [(left, right, "rsqrt"), (right, left, "rsqrt")]
    dividend, divisor = operands_of(node, "div") or (None, None)
    return [(dividend, divisor, "sqrt")] if divisor else []


def _mean_square(divisor: Any, root: str, input: Any) -> tuple[list[Node], Any, Any] | None:
    """The nodes of ``root(mean(input², dim, keepdim=True) + eps)``, then ``dim`` and ``eps``."""
    parts = [divisor, input_of(divisor)] if name_of(divisor) in CASTS else [divisor]
    if not (value_of(divisor) and value_of(input)):
        return None
    if narrows(known(unwidened(input)).dtype, known(divisor).dtype):  # which the model means
        return None
    if name_of(parts[-1]) != root or not (terms := operands_of(input_of(parts[-1]), "add")):
        return None
    mean, eps = terms if name_of(terms[0]) == "mean" else terms[::-1]
    given = arguments_of(mean, "mean")
    if not given or given["keepdim"] is not True:
        return None
    square = given["input"]
    power, factors = arguments_of(square, "pow", "square"), operands_of(square, "mul")
    bases = [power["input"]] if power and is_number(power.get("exponent", 2), 2) else factors
    if not bases or any(unwidened(base) is not unwidened(input) for base in bases):
        return None
    casts = [base for base in bases if base is not unwidened(base)]
    return [*casts, square, mean, input_of(parts[-1]), *parts[::-1]], given["dim"], eps


def _take(found: _Spelling, user: Node) -> bool:
    """Whether the next op is still a part of the norm, which then gets its operand."""
    last, options = found.parts[-1], found.options
    if not value_of(user) or known(user).device != known(last).device or not known(user).is_float:
        return False
    before, after = known(last).dtype, known(user).dtype
    if undoes_rounding(found.is_narrowed, before, after):
        return False
    if order := permutation_of(user):
        if found.is_in_order:
            return False
        found.order = tuple(found.order[dim] for dim in order)
        return True
    if name_of(user) in CASTS:
        found.is_narrowed |= input_of(user) is last and narrows(before, after)
        return input_of(user) is last
    factor, term = other_operand(user, "mul", last), other_operand(user, "add", last)
    if "bias" in options or known(user).shape != known(last).shape:
        return False
    if _is_scalar(factor) and options["kind"] == CLAMPED_RMS and "length" not in options:
        options["length"] = factor
    elif _is_by_channel(factor, found) and "weight" not in options:
        options["weight"] = factor
    elif _is_by_channel(term, found):
        options["bias"] = term
    else:
        return is_number(term, 0)
    return True


def _is_by_channel(operand: Any, found: _Spelling) -> bool:
    value, full = value_of(operand), known(found.parts[-1])
    if not (value and value.is_float):
        return False
    dim, shape = found.order.index(1), (1,) * (full.rank - value.rank) + value.shape
    return value.elements == shape[dim] == full.shape[dim]


def _is_scalar(operand: Any) -> bool:
    number = operand.meta.get("example_value") if isinstance(operand, Node) else operand
    return type(number) in (int, float, torch.SymFloat)
