"""What Dynamo puts in a graph for the two ends of ``sdpa_kernel``."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node
from torch.nn import attention

_LOOK_UP = getattr(attention, "_backend_from_string", None)
_SWITCH = getattr(attention, "_sdpa_kernel", None)
_NAMES: dict[str, str] = getattr(attention, "_backend_names", {})
_QUESTIONS = [getattr(torch._C, f"_get_{name}_sdp_enabled") for name in _NAMES]
_QUESTIONS.append(torch._C._get_sdp_priority_order)


def attention_choice() -> list[object]:
    """Which of attention's kernels are allowed, and their order."""
    return [ask() for ask in _QUESTIONS]


def is_switch(node: Node) -> bool:
    return node.target is _SWITCH


def constant_switch(node: Node) -> Callable[[], None] | None:
    """If the node chooses attention's kernels, a quicker function that needs no arguments."""
    if not is_switch(node) or node.kwargs or len(node.args) != 2 or not _NAMES:
        return None
    given: Any = node.args[0]
    if not isinstance(given, list) or any(getattr(x, "target", 0) is not _LOOK_UP for x in given):
        return None
    chosen, sets_priority = [each.args[0] for each in given], node.args[1]
    flags = [(getattr(torch._C, f"_set_sdp_use_{k}"), v in chosen) for k, v in _NAMES.items()]
    first = [int(getattr(attention.SDPBackend, name)) for name in chosen]

    def choose_attention() -> None:
        for set_flag, is_on in flags:
            set_flag(is_on)
        if sets_priority:
            order = torch._C._get_sdp_priority_order()
            torch._C._set_sdp_priority_order(first + [x for x in order if x not in first])

    return choose_attention
