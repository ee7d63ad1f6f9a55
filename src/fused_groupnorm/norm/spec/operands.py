"""The tensors of a call. Every layer takes their order, names and roles from ``Operands``.

This module does not import PyTorch, because the kernels' parameters are generated from it.
"""

import enum
import functools
import itertools
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, Final, NamedTuple, get_args

if TYPE_CHECKING:
    from torch import Tensor, dtype
    from typing_extensions import Unpack


class Kind(enum.Enum):
    INPUT = enum.auto()
    RESIDUAL = enum.auto()  # of the input's shape
    PARAMETER = enum.auto()  # of shape [C]
    TERM = enum.auto()  # such as add or scale, which broadcasts against the input


class Role(NamedTuple):
    kind: Kind
    family: str = ""  # the kernels read a family in one dtype, and sum its gradients together
    before_norm: bool = False  # if so, its gradient follows from the input's


class Operands(NamedTuple):
    """The tensors of one call, which computes
    ``activation((norm(input + residual + add) * weight + bias) * (1 + scale) + shift)``.
    """

    input: Annotated["Tensor", Role(Kind.INPUT, before_norm=True)]
    weight: Annotated["Tensor | None", Role(Kind.PARAMETER, "affine")] = None
    bias: Annotated["Tensor | None", Role(Kind.PARAMETER, "affine")] = None
    add: Annotated["Tensor | None", Role(Kind.TERM, "add", before_norm=True)] = None
    scale: Annotated["Tensor | None", Role(Kind.TERM, "modulation")] = None
    shift: Annotated["Tensor | None", Role(Kind.TERM, "modulation")] = None
    # Takes the place of ``1 + scale``, which would round a small factor away. Only the graph pass
    # gives it, and never together with ``scale``.
    factor: Annotated["Tensor | None", Role(Kind.TERM, "modulation")] = None
    # If given, ``input + residual + add`` is rounded before the norm, and is a second result.
    residual: Annotated["Tensor | None", Role(Kind.RESIDUAL, before_norm=True)] = None
    # PReLU's, which is then the activation. Only the graph pass gives it, per channel, to a
    # GroupNorm with no scale or shift.
    slope: Annotated["Tensor | None", Role(Kind.TERM, "modulation")] = None


NAMES = Operands._fields
INPUT: Final = 0  # the input's index in a plain tuple of operands
ROLES: dict[str, Role] = {name: get_args(Operands.__annotations__[name])[1] for name in NAMES}
PARAMETERS = tuple(name for name in NAMES if ROLES[name].kind is Kind.PARAMETER)
TERMS = tuple(name for name in NAMES if ROLES[name].kind is Kind.TERM)
SMALL_NAMES = PARAMETERS + TERMS
BEFORE_NORM = frozenset(name for name in NAMES if ROLES[name].before_norm)
FAMILIES = {
    role.family: tuple(name for name in NAMES if ROLES[name].family == role.family)
    for role in ROLES.values()
    if role.family
}

if TYPE_CHECKING:
    # Operands, or a plain tuple in their order. A call that repeats an earlier one uses the tuple,
    # because making a NamedTuple would add 4% to its host time.
    InOrder = tuple[Tensor, Unpack[tuple[Tensor | None, ...]]]
else:
    InOrder = tuple

Picker = Callable[[InOrder], tuple["Tensor", ...]]
Needs = frozenset[str]  # the operands whose gradients are wanted
Gradients = dict[str, "Tensor"]  # by the name of the operand


class Summed(NamedTuple):
    """Tells backward that its input is the sum that forward saved, and so has ``add`` in it.

    The sum's gradient is then called "input" in the sum's dtype, and "residual" in the other.
    """

    gradient: "Tensor | None"  # the sum's gradient from the other ops that use it
    other_dtype: "dtype"


def replaced(operands: Operands, **changes: "Tensor | None") -> Operands:
    """``operands._replace``, which Dynamo cannot trace in PyTorch 2.7."""
    tensors: list[Any] = [changes.get(name, getattr(operands, name)) for name in NAMES]
    return Operands(*tensors)


def given(operands: Operands, names: tuple[str, ...] = NAMES) -> dict[str, "Tensor"]:
    """Returns the named operands that are not None, by name."""
    return {name: tensor for name in names if (tensor := getattr(operands, name)) is not None}


@functools.cache
def picker(names: tuple[str, ...]) -> Picker:
    """Returns a fast function that picks these operands from a tuple. One must be the input."""
    places = [NAMES.index(name) for name in names]
    return operator.itemgetter(*places) if len(places) > 1 else operator.itemgetter(slice(1))


@functools.cache
def needs_from(flags: tuple[bool, ...]) -> Needs:
    """Names the operands that need gradients, given a ``needs_input_grad`` that ends with them."""
    return frozenset(itertools.compress(NAMES, flags[-len(NAMES) :]))


def for_autograd(
    gradients: Gradients, flags: tuple[bool, ...], names: tuple[str, ...] = NAMES
) -> tuple["Tensor | None", ...]:
    """Returns a gradient or None for each of ``flags``. ``names`` has each operand's key."""
    return (None,) * (len(flags) - len(NAMES)) + tuple(map(gradients.get, names))
