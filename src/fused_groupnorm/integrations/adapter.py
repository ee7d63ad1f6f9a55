"""``Adapter``, which describes how to speed up one class of another library."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn

from ..quirks.source import fingerprint

Pairs = list[tuple[nn.Module, nn.Module | None]]


@dataclass(frozen=True)
class Adapter:
    run: Callable[..., Any]
    """Replaces the method. It is called with the stock function, the module and the arguments."""

    knows: Callable[[Any], bool]
    """Given the stock function: whether ``run`` computes the same."""

    pairs: Callable[[Any], Pairs]
    """Given the module: each norm that ``run`` handles and its activation, for the report."""

    method: str = "forward"

    is_exact: bool = True
    """True if ``run`` reimplements the method, and False if it wraps whatever method is there."""


def one_of(*fingerprints: str) -> Callable[[Any], bool]:
    return lambda function: fingerprint(function) in fingerprints
