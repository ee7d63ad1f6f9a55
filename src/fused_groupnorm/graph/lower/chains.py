"""Chains convolutions to the norms and sums around them, for our convolution kernel.

It only says what may be done. ops/routes.py decides in each call, when the sizes are known.
"""

from typing import Any

from torch.fx import Node

from ...convolution.layer import FEW_OUTPUTS
from ...norm.spec.form import GROUP, PAD_MODES
from ..analysis.calls import (
    NORM,
    SUM,
    input_of,
    is_number,
    name_of,
)
from ..analysis.norm_call import NormCall
from ..analysis.sums import embedding_of, is_residual_sum, sides_of
from ..analysis.values import known, value_of
from ..ops import chained_ops, copies
from ..own_convolutions import NAMES, is_operand, own_convolution, takes_terms_of
from ..program import Program, readers
from .kept_frames import result_of


def chain_convolutions(program: Program) -> None:
    if not program.permissions.runs_eagerly:
        return
    ours = [conv for conv in program.nodes(*NAMES) if _take(program, conv)]
    for conv in ours:
        _chain_to_input(program, conv)
    # Of two convolutions that meet in a sum, the later one takes the other as its residual.
    for conv in reversed(ours):
        _chain_to_reader(program, conv)
    program.refresh()
    _allow_overwriting(program, ours)


def _take(program: Program, conv: Node) -> bool:
    own = own_convolution(conv) if conv in program.channels_last else None
    if own is None:
        return False
    folded: Any = conv.args[1] if own.upsamples else None
    if folded and not program.memory.can_move_read([own.weight], folded, conv):
        return False
    norms = bool(_norm_of(own.input)), any(name_of(user) in (NORM, SUM) for user in conv.users)
    geometry = own.geometry(*norms)
    program.retarget(conv, chained_ops.convolution, own.input, own.weight, own.bias, geometry)
    if folded:
        program.remove(folded)
    return True


def _chain_to_input(program: Program, conv: Node) -> None:
    source = input_of(conv)
    if list(source.users) != [conv] or conv.args.count(source) > 1:
        return
    if source.target is copies.padded:
        tensor, pad, mode, value = source.args
        is_plain = mode in PAD_MODES and (value is None or is_number(value, 0))
        is_spatial = len(pad) <= 2 * (known(conv).rank - 2)
        if is_plain and is_spatial and program.memory.can_move_read([tensor], source, conv):
            conv.update_arg(0, tensor)
            conv.kwargs = {"pad": tuple(pad), "pad_mode": mode}
            program.remove(source)
        return
    norm = _norm_of(source)
    if norm is None or known(norm).requires_grad:
        return
    call = NormCall.of(norm)
    if call.front and known(conv).rank != 5:  # rows, where the kernel takes frames
        return
    # The norm's own input counts, since the sum that it returns may be changed in place.
    late = [*call.tensors().values(), *norm.users]
    if program.memory.can_move_read(late, norm, conv) and len(call.pad) <= 2 * (
        known(conv).rank - 2
    ):
        _chain(norm, reader=conv.args[3])
        on_load = call.kind == GROUP and _has_small_terms(norm)
        names = set(call.tensors()) - {"input", "residual"} if on_load else {"front"}
        conv.update_kwarg("reads", tuple(x for name, x in call.tensors().items() if name in names))


def _chain_to_reader(program: Program, conv: Node) -> None:
    users = readers(conv)
    if not users or known(conv).shape[1] <= FEW_OUTPUTS:
        return
    first = users[0]
    terms = _terms_of(first, conv) if first in program.channels_last else None
    others = [user for user in conv.users if user is not first]
    if terms is None or (others and (name_of(first) != NORM or terms["residual"])):
        return
    if not _costs_no_memory(program, conv, first):
        return
    before = norm_before(conv)
    late = [*conv.all_input_nodes, *((*before.all_input_nodes, *before.users) if before else ())]
    if any(user < first for user in others) or not program.memory.can_move_read(late, conv, first):
        return
    reads = tuple(node for node in conv.all_input_nodes if node is not input_of(conv))
    if name_of(first) == NORM:
        options = {"has_small_terms": _has_small_terms(first), "owns_input": not others}
        _chain(first, input=conv, residual=terms["residual"], reads=reads, **options)
    else:
        program.retarget(first, chained_ops.summed, input=conv, **terms, reads=reads)
    conv.update_kwarg("may_defer", True)
    if others:
        result = program.call(first.next, known(conv), chained_ops.result_of, conv)
        for user in others:
            user.replace_input_with(conv, result)


def _allow_overwriting(program: Program, convolutions: list[Node]) -> None:
    """Lets a sum take its residual's memory, if nothing reads that from then on."""
    memory, last_read = program.memory, dict[Node, Node]()
    for conv in convolutions:  # which may read their input later than the graph shows
        before = norm_before(conv)
        end = min(conv.users) if conv.kwargs.get("may_defer") else conv
        for source in (before, input_of(before)) if before else (input_of(conv),):
            for root in memory.roots(source):
                last_read[root] = max(end, last_read.get(root, end))
    for total in (min(conv.users) for conv in convolutions if conv.kwargs.get("may_defer")):
        residual: Any = total.kwargs.get("residual")
        if residual is None:
            continue
        others = [
            x for name, x in total.kwargs.items() if name != "residual" and isinstance(x, Node)
        ]
        roots = memory.roots(residual)
        if any(roots & memory.roots(x) for x in others):
            continue
        # ``Memory`` takes a norm's results for one tensor, and its kept frames are returned.
        norm = input_of(residual)
        is_sum = name_of(norm) == NORM and result_of(norm, 1) is residual
        is_last = max(residual.users) is total and memory.is_last_to_share(residual, total)
        is_dead = (
            list(residual.users) == [total] if is_sum else is_last and memory.is_private(residual)
        )
        if is_dead and all(last_read[root] < total for root in roots if root in last_read):
            total.update_kwarg("may_overwrite", True)


def _costs_no_memory(program: Program, conv: Node, reader: Node) -> bool:
    """Until the reader, the convolution's input is now alive in place of its result."""
    result, allocated, node = known(conv).elements, 0, conv.next
    while node is not reader:
        if (value := value_of(node)) and program.memory.roots(node) == {node}:
            allocated += value.elements * (value.shape[-2:] == known(conv).shape[-2:])
        node = node.next
    return allocated <= result * (known(input_of(conv)).shape[1] <= known(conv).shape[1])


def norm_before(conv: Node) -> Node | None:
    """The norm that is chained to the convolution's input."""
    norm = _norm_of(input_of(conv))
    return norm if norm and NormCall.of(norm).reader else None


def _norm_of(output: Node) -> Node | None:
    norm: Node = input_of(output) if name_of(output) == "getitem" else output
    return norm if name_of(norm) == NORM and result_of(norm, 0) is output else None


def _terms_of(user: Node, conv: Node) -> dict[str, Any] | None:
    """What the user adds to the convolution, if the kernel can do that in its place."""
    if user.target is chained_ops.summed or user.kwargs.get("reads"):
        return None  # it has a convolution already
    if name_of(user) in (NORM, SUM):
        sides: Any = user.kwargs["input"], user.kwargs.get("residual")
        add = user.kwargs.get("add")
        roles = [argument for argument in user.kwargs.values() if argument is conv]
    elif is_residual_sum(user) and not embedding_of(user):
        sides, add, roles = sides_of(user), None, [conv]
    else:
        return None
    result = known(conv)
    if len(roles) > 1 or conv not in sides or known(user).requires_grad:
        return None
    residual = sides[1] if sides[0] is conv else sides[0]
    if residual and (known(residual).dtype, known(residual).shape) != (result.dtype, result.shape):
        return None
    if add and not (is_operand(add) and known(add).is_per_channel(result)):
        return None
    return {"add": add, "residual": residual}


def _has_small_terms(norm: Node) -> bool:
    """Whether a convolution could apply the norm."""
    call = NormCall.of(norm)
    has_other_dtype = call.add and known(call.add).dtype != known(call.input).dtype
    adds_unrounded = has_other_dtype and not call.residual
    return takes_terms_of(call) and not (call.kept_frames if call.kind == GROUP else adds_unrounded)


def _chain(norm: Node, **options: Any) -> None:
    norm.target = chained_ops.norm
    norm.kwargs = {name: v for name, v in {**norm.kwargs, **options}.items() if v is not None}
