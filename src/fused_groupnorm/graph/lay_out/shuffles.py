"""Moves channels into space with one copy, where that leads into a channels-last region.

Models spell it as a reshape, a permute and a reshape. The last of those would copy into the
contiguous layout, and the region would copy again. A convolution's bias would be a third pass.
"""

from typing import Any

from torch.fx import Node

from ...strided import launch
from ..analysis.axes import permutation_of
from ..analysis.calls import CONVOLUTIONS, arguments_of, input_of, name_of, set_argument
from ..analysis.values import known, value_of
from ..ops import autograd_ops, conv_ops, copies
from ..program import Program

_MERGES = "reshape", "flatten", "view", "contiguous"


def shuffle_in_one_copy(program: Program) -> None:
    for node in list(program.graph.nodes):
        chain = _views_into_region(program, node) if permutation_of(node) else []
        if not chain or known(node).rank <= known(chain[-1]).rank:
            continue
        bias = _take_bias(program, node)
        copy = program.call(node.next, known(node), copies.shuffled, node, bias)
        chain[0].replace_input_with(node, copy)
        for view in chain:
            if name_of(view) == "contiguous":
                program.bypass(view, input_of(view))


def speed_up_transposes(program: Program) -> None:
    """Gives our kernel the model's own large ``contiguous`` copies."""
    for node in program.nodes("contiguous") if program.permissions.runs_eagerly else ():
        value = value_of(node)
        is_large = value and value.traced_elements >= launch.FEWEST_ELEMENTS
        if is_large and not (node.kwargs or known(node).requires_grad) and len(node.args) == 1:
            program.retarget(node, copies.contiguous, input_of(node))


def _views_into_region(program: Program, permute: Node) -> list[Node]:
    """The views from the permute to a channels-last region. Empty if anything else reads them."""
    chain = [permute]
    while len(chain[-1].users) == 1 and program.memory.is_private(chain[-1]):
        (user,) = chain[-1].users
        is_entry = user.target is autograd_ops.reordered and user in program.channels_last
        if is_entry or user.target is copies.joined:
            return chain[1:]
        value, tensors = value_of(user), [n for n in user.all_input_nodes if value_of(n)]
        if not value or tensors != chain[-1:]:
            break
        is_merge = name_of(user) in _MERGES and value.shape[:2] == known(permute).shape[:2]
        # Only ``view`` can fail on another layout, and it cannot if the sizes are as traced.
        if not (is_merge or name_of(user) == "getitem") or _may_fail(chain, user):
            break
        chain.append(user)
    return []


def _may_fail(chain: list[Node], user: Node) -> bool:
    is_sliced = any(name_of(node) == "getitem" for node in chain)
    return name_of(user) == "view" and (is_sliced or not known(user).is_static)


def _take_bias(program: Program, permute: Node) -> Node | None:
    """The bias of a convolution just before, viewed like the permuted tensor."""
    split: Any = input_of(permute)
    conv: Any = input_of(split) if name_of(split) in ("reshape", "view", "unflatten") else None
    given = arguments_of(conv, *CONVOLUTIONS)
    bias, weight = given.get("bias"), value_of(given.get("weight"))
    if not (
        bias
        and weight
        and value_of(bias)
        and value_of(conv)
        and value_of(split)
        and not split.kwargs
        and known(conv).rank == weight.rank
        and not known(conv).requires_grad
        and all(len(node.users) == 1 for node in (conv, split))
        and program.memory.can_move_read([bias], conv, permute.next)
    ):
        return None
    set_argument(conv, "bias", None)
    term = program.call(split, known(conv), conv_ops.expanded_bias, bias, conv)
    for view in (split, permute):
        op: Any = "reshape" if view.target == "view" else view.target
        term = program.call(permute, known(view), op, term, *view.args[1:], **view.kwargs)
    return term
