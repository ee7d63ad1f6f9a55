"""The *sides* of a profile: the ways to run a model that it compares."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from ..channels_last import weights
from ..fusing import fuse
from ..fusing.models import named_modules
from ..report import Report


class Side(NamedTuple):
    name: str
    prepare: Callable[[object], Report | None]  # takes the stock model
    line: str | None = None  # what a user would write, if the side is one of ours
    is_channels_last: bool = False
    is_graph: bool = False


def fused(name: str, **options: bool) -> Side:
    keywords = "".join(f", {option}={value}" for option, value in options.items())
    line = f"fused_groupnorm.fuse(model{keywords})"
    prepare = functools.partial(fuse, **options)
    return Side(name, prepare, line, "channels_last" in options, "graph" in options)


def only_channels_last(model: object) -> None:
    for module in named_modules(model).values():
        weights.to_channels_last(module)


STOCK = Side("stock", lambda _: None)
# Of two sides that are equally fast, the earlier is recommended.
SIDES = (
    STOCK,
    Side("stock, channels-last", only_channels_last, is_channels_last=True),
    fused("fuse"),
    fused("fuse, channels-last", channels_last=True),
    fused("graph", graph=True),
    fused("graph, channels-last", graph=True, channels_last=True),
)
