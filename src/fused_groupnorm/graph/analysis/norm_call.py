"""The graph's one norm node: its operands by name, and the formula that limits what it can take.

    s = input + residual + add
    y = pad(cat(front, activation((norm(s) * weight + bias) * (1 + scale) + shift)))

A rewrite can only wrap the norm in one more step, before it or after it. So the formula has room
for a term only while nothing stands at its place, or further out on the same side.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from ...norm.spec.activations import DEFAULT_NEGATIVE_SLOPE
from ...norm.spec.form import GROUP
from ...norm.spec.operands import NAMES
from ..ops.routes import Geometry

# The steps on each side of the norm, from the inside out. A step's terms may come together.
_BEFORE = (("residual", "add"),)
_AFTER = (
    ("scale", "factor"),
    ("shift",),
    ("activation", "slope"),
    ("pad", "front"),
    ("returns_sum",),
)


class NoRoomError(Exception):
    """A rewrite gave a norm a term that its formula cannot take."""


@dataclass(frozen=True)
class NormCall:
    """The keywords of ``norm_ops.norm``. A number may also be a node that computes it."""

    input: Node
    eps: float | Node
    out_dtype: torch.dtype
    kind: str = GROUP
    num_groups: int | Node | None = None  # None for a group per channel
    length: float | Node | None = None  # what multiplies ``F.normalize``
    residual: Node | None = None
    add: Node | None = None
    weight: Node | None = None
    bias: Node | None = None
    scale: Node | None = None
    factor: Node | None = None  # in place of ``1 + scale``
    shift: Node | None = None
    term_upsampling: str | None = None  # the mode that gives the factor and shift their full size
    activation: str | None = None
    negative_slope: float | Node = DEFAULT_NEGATIVE_SLOPE
    slope: Node | None = None  # PReLU's, in place of an activation
    front: Node | None = None  # frames that are joined ahead of the result, in dimension 2
    pad: tuple[int | Node, ...] = ()
    pad_mode: str = "constant"
    returns_sum: bool = False  # if so, the node's result is ``(y, s)``
    # The phase "lower" sets the rest. With kept frames the result is ``(y, s, the last frames)``.
    kept_frames: int = 0
    may_keep_padding: bool = False  # if the input has fewer frames than that
    summed_term: Node | None = None  # see ``joins.joined_sums``
    reader: Geometry | None = None  # these are ``chained_ops.norm``'s
    has_small_terms: bool = True
    owns_input: bool = True
    may_overwrite: bool = False
    reads: tuple[Node, ...] = ()

    @property
    def returns_many(self) -> bool:
        return self.returns_sum or self.kept_frames > 0

    @staticmethod
    def of(node: Node) -> "NormCall":
        keywords: Any = node.kwargs
        return NormCall(**keywords)

    def keywords(self) -> dict[str, Any]:
        """The fields that differ from their defaults. Passing the others would cost host time."""
        values = {field: getattr(self, field.name) for field in dataclasses.fields(self)}
        return {field.name: value for field, value in values.items() if value != field.default}

    def tensors(self) -> dict[str, Node]:
        """The tensor operands that the call has, by name."""
        return {name: node for name in (*NAMES, "front") if (node := getattr(self, name))}

    def roles_of(self, node: Node) -> list[str]:
        return [name for name, tensor in self.tensors().items() if tensor is node]

    def has_room_for(self, *terms: str) -> bool:
        for steps in (_BEFORE, _AFTER):
            for place, step in enumerate(steps):
                outer = (name for later in steps[place:] for name in later)
                if not set(step).isdisjoint(terms) and any(getattr(self, name) for name in outer):
                    return False
        return True

    def extended(self, **terms: Any) -> "NormCall":
        if not self.has_room_for(*terms):
            raise NoRoomError(f"a norm with {list(self.keywords())} cannot take {list(terms)}")
        return dataclasses.replace(self, **terms)
