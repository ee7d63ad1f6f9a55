"""Says in the report why a norm has not taken the activation after it."""

from torch.fx import Node

from ..analysis.calls import ACTIVATIONS, CASTS, DROPOUTS, RESHAPES, name_of
from ..analysis.norm_call import NormCall
from ..program import Program, readers
from .epilogues import IN_THE_KERNEL, activation_of, reshapes_after

_OTHER_ACTIVATIONS = {"prelu", "rrelu", "glu", "softsign", "log_sigmoid", "threshold"}
_BETWEEN = RESHAPES | CASTS | DROPOUTS | {"add", "mul", "cat", "stack", "getitem", "narrow", "pad"}
_MOST_STEPS_BETWEEN = 6


def explain_missing_activations(program: Program) -> None:
    for norm in program.norms():
        if not (NormCall.of(norm).activation or NormCall.of(norm).slope):
            _explain_activation(program, norm)


def _explain_activation(program: Program, norm: Node) -> None:
    end = reshapes_after(norm)[-1]
    users = readers(end)
    activation = next(filter(_is_activation, users), None)
    name = name_of(activation)
    if activation_of(end):
        why = "the grad mode, autocast or other state may change between the two"
    elif activation and (len(users) > 1 or name[:-1] in IN_THE_KERNEL):
        why = "the norm's result is also used elsewhere"
    elif name in (*IN_THE_KERNEL, "prelu"):
        why = f"the kernel has no {name} with these options, or after this norm"
    elif activation:
        why = f"the kernel has no {name.removesuffix('_')}"
    elif between := next(filter(_leads_to_activation, users), None):
        why = f"{name_of(between).removesuffix('_')} comes between the two"
    else:
        if any(user.op == "output" for user in users):
            program.note_left_out(norm, "any activation", "the graph ends after the norm")
        return
    program.note_left_out(norm, "the activation", why)


def _is_activation(node: Node) -> bool:
    return name_of(node).removesuffix("_") in ACTIVATIONS | _OTHER_ACTIVATIONS


def _leads_to_activation(node: Node, steps: int = _MOST_STEPS_BETWEEN) -> bool:
    return (
        steps > 0
        and name_of(node).removesuffix("_") in _BETWEEN
        and any(_is_activation(u) or _leads_to_activation(u, steps - 1) for u in readers(node))
    )
