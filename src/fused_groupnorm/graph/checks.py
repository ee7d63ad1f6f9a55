"""What must hold after a phase. Tests and ``FUSED_GROUPNORM_STRICT=1`` run these."""

from ..norm.spec.form import GROUP
from .analysis.calls import is_size_query, name_of
from .analysis.norm_call import NormCall
from .analysis.values import known
from .clean.seen_tensors import unmarked_readers
from .lay_out.tested_ops import is_tested
from .program import Program
from .protect.gradients import operands_that_may_change, with_new_shares


class CheckError(Exception):
    pass


def graph_is_well_formed(program: Program) -> None:
    try:
        program.graph.lint()
    except RuntimeError as error:
        raise CheckError(error) from error


def seen_tensors_are_marked(program: Program) -> None:
    for node in program.graph.nodes:
        if unmarked_readers(node):
            raise CheckError(f"a rewrite may look past {node}, which the caller sees")


def norms_fit_their_formula(program: Program) -> None:
    for norm in program.norms():
        call = NormCall.of(norm)
        input = known(call.input)
        terms = [
            term for term in (call.add, call.scale, call.factor, call.shift, call.slope) if term
        ]
        faults = {
            "both a scale and a factor": call.scale and call.factor,
            "a term that only GroupNorm takes": call.kind != GROUP
            and set(terms) - {call.add, call.shift},
            "a slope beside a scale or shift": call.slope and set(terms) - {call.add, call.slope},
            "a residual of another shape": call.residual
            and known(call.residual).shape != input.shape,
            "a term that does not broadcast": not (
                call.term_upsampling or all(known(t).broadcasts_to(input) for t in terms)
            ),
            "a result of another shape": not call.pad and known(norm).shape != input.shape,
            "another dtype than it says": known(norm).dtype != call.out_dtype,
        }
        for fault in filter(faults.get, faults):
            raise CheckError(f"{norm} has {fault}")


def only_tested_ops_see_other_layouts(program: Program) -> None:
    if program.restrided:
        raise CheckError(f"nothing restores the strides of {min(program.restrided)}")
    free = program.outputs_in_any_layout
    for node in filter(program.in_other_layout.__contains__, program.graph.nodes):
        for user in node.users:
            is_in_place_again = user in program.were_in_place and name_of(user).endswith("_")
            is_known = is_tested(user) or is_size_query(user) or is_in_place_again
            if not (is_known or (user.op == "output" and node in free)):
                raise CheckError(f"{user} is not tested in the layout of {node}")


def backward_is_as_in_stock(program: Program) -> None:
    for norm in program.norms():
        for name in operands_that_may_change(program, norm):
            raise CheckError(f"{norm} saves its {name}, which may change before backward")
    for conv in program.mends_weight_gradient:
        raise CheckError(f"{conv} gives its weight a gradient in another layout")
    for input in with_new_shares(program):
        raise CheckError(f"{input} may share its gradient")
