"""Chooses the residual sums that the norms which read them will compute.

They stay ordinary sums until layouts are chosen. Then lower/merged_sums.py merges them.
"""

from torch.fx import Node

from ..analysis.calls import CONVOLUTIONS, name_of
from ..analysis.gradient_flow import ends_of_gradients
from ..analysis.norm_call import NormCall
from ..analysis.sums import RESIDUAL_SUM, is_residual_sum, sides_of
from ..analysis.values import known
from ..program import Program


def choose_sums(program: Program) -> None:
    taken: set[Node] = set()
    ends = ends_of_gradients(program.graph)
    for norm in program.norms():
        call = NormCall.of(norm)
        total = call.input
        if total in taken or not call.has_room_for("residual") or not is_residual_sum(total):
            continue
        is_only_input = call.roles_of(total) == ["input"]
        if not (is_only_input and known(total).order and program.memory.is_private(total)):
            program.note_left_out(norm, RESIDUAL_SUM, "it leaves the graph, or is changed in place")
        elif ends[total] != ends[norm] and not _frees_in_stock(total):
            program.note_left_out(
                norm, RESIDUAL_SUM, "a backward pass may reach the sum without the norm"
            )
        elif not program.move_norm(norm, min(total.users)):
            program.note_left_out(norm, RESIDUAL_SUM, "another op needs it first")
        elif program.memory.can_move_read(sides_of(total), total, norm):
            taken.add(total)
            program.summing_norms.add(norm)
            program.restrided.add(total)


def _frees_in_stock(total: Node) -> bool:
    """Whether stock, too, allows only one backward pass through the sum, as after a convolution."""
    return any(
        name_of(side) in CONVOLUTIONS and known(side).requires_grad for side in sides_of(total)
    )
