"""Moves what follows a norm into it: casts, a scale and shift, and the activation."""

from typing import Any, NamedTuple

from torch.fx import Node

from ...norm.spec.form import GROUP
from ..analysis.calls import (
    CASTS,
    CONVOLUTIONS,
    NORM,
    RESHAPES,
    arguments_of,
    input_of,
    is_number,
    name_of,
    operands_of,
    other_operand,
)
from ..analysis.dtypes import narrows, undoes_rounding
from ..analysis.norm_call import NormCall
from ..analysis.values import known, value_of
from ..program import Program, only_reader, readers

IN_THE_KERNEL = "silu", "relu", "relu6", "leaky_relu", "elu", "gelu", "mish"
_KEEP_ONLY_THEIR_RESULT = "relu", "relu6", "leaky_relu", "elu"  # for backward, if run in place


class _Activation(NamedTuple):
    result: Node
    options: dict[str, Any]  # of the norm


def absorb_epilogues(program: Program) -> None:
    for norm in program.norms():
        absorb_epilogues_of(program, norm)


def absorb_epilogues_of(program: Program, norm: Node) -> None:
    while any(
        step(program, norm) for step in (_absorb_cast, _absorb_modulation, _absorb_activation)
    ):
        pass


def absorb_slopes(program: Program) -> None:
    """PReLU's weight is an operand, which only GroupNorm's own kernel takes."""
    for norm in program.norms():
        call, prelu = NormCall.of(norm), only_reader(norm)
        weight: Any = arguments_of(prelu, "prelu").get("weight")
        has_room = call.kind == GROUP and call.has_room_for("scale")
        if not (prelu and has_room and value_of(weight) and weight is not norm):
            continue
        if not (_may_become(program, norm, prelu) and program.move_norm(norm, prelu)):
            continue
        ones = (1,) * (known(norm).rank - 2)
        value = known(weight)._replace(shape=(known(weight).elements, *ones), order=None)
        program.extend_norm(norm, slope=program.call(norm, value, "view", weight, -1, *ones))
        _become(program, [norm], prelu)


def _absorb_cast(program: Program, norm: Node) -> bool:
    chain = reshapes_after(norm)
    cast = only_reader(chain[-1])
    if cast is None or name_of(cast) not in CASTS or input_of(cast) is not chain[-1]:
        return False
    if NormCall.of(norm).returns_sum or not _may_become(program, norm, cast):
        return False
    if narrows(known(norm).dtype, known(cast).dtype):
        program.narrowed.add(norm)
    _become(program, chain, cast)
    program.note_absorbed(norm, "the cast after it")
    return True


def _absorb_modulation(program: Program, norm: Node) -> bool:
    user = only_reader(norm)
    terms = {} if user is None else _modulation_by(user, norm)
    if not (user and terms and NormCall.of(norm).has_room_for(*terms)):
        return False
    what = "the scale" if "factor" in terms else "the shift"
    if not all(map(value_of, terms.values())):
        return False
    if why := _why_no_kernel(norm, terms) or _why_more_memory(norm, user, terms):
        program.note_left_out(norm, what, why)
        return False
    # The terms may be computed after the norm, which then has to wait for them.
    if not (
        _may_become(program, norm, user)
        and len(norm.users) == 1
        and program.memory.can_move_read(norm.all_input_nodes, norm, user)
    ):
        program.note_left_out(norm, what, "something changes between the two")
        return False
    for name in terms:
        program.note_absorbed(norm, "the scale" if name == "factor" else "the shift")
    if scale := _less_one(program, terms.get("factor"), user):
        terms["scale"] = scale
        del terms["factor"]
    user.prepend(norm)
    program.extend_norm(norm, **terms)
    _become(program, [norm], user)
    return True


def _is_residual(norm: Node, terms: dict[str, Node]) -> bool:
    return terms.keys() == {"shift"} and not known(terms["shift"]).is_per_channel(known(norm))


def _why_no_kernel(norm: Node, terms: dict[str, Node]) -> str:
    call = NormCall.of(norm)
    result = known(norm)
    if call.kind != GROUP and not _is_residual(norm, terms):
        return "the RMS kernel has only a weight, a bias and a shift of full size"
    given: dict[str, Any] = {"scale": call.scale, "factor": call.factor, **terms}
    values = {name: known(term) for name, term in given.items() if term}
    full = {name for name, value in values.items() if not value.is_per_channel(result)}
    for value in (values[name] for name in full):
        if not value.is_float or (value.shape, value.device) != (result.shape, result.device):
            return "it is neither per channel nor of full size"
    if full and "shift" in values.keys() - full:
        return "it is per channel, after a scale of full size"
    return ""


def _why_more_memory(norm: Node, total: Node, terms: dict[str, Node]) -> str:
    """Backward needs a full-size shift, where stock may keep no tensor in its place."""
    call, result = NormCall.of(norm), known(norm)
    if not (_is_residual(norm, terms) and known(total).requires_grad) or call.scale or call.factor:
        return ""
    is_kept = any(name_of(user) in (NORM, *CONVOLUTIONS) for user in terms["shift"].users)
    activation = activation_of(total)
    keeps_sum = activation and activation.options["activation"] not in _KEEP_ONLY_THEIR_RESULT
    keeps_wider_input = known(call.input).dtype.itemsize < result.dtype.itemsize
    return "" if is_kept or keeps_sum or keeps_wider_input else "backward would have to keep it"


def _absorb_activation(program: Program, norm: Node) -> bool:
    chain = reshapes_after(norm)
    found = activation_of(chain[-1]) if NormCall.of(norm).has_room_for("activation") else None
    if found is None or not _may_become(program, norm, found.result):
        return False
    slope = found.options.get("negative_slope")
    if isinstance(slope, Node) and norm < slope:  # Dynamo reads a dynamic float where it is needed
        if any(input.op != "placeholder" for input in slope.all_input_nodes):
            return False
        norm.prepend(slope)
    program.extend_norm(norm, **found.options)
    _become(program, chain, found.result)
    return True


def reshapes_after(norm: Node) -> list[Node]:
    """The norm, then each reshape that is the only reader of the one before."""
    chain = [norm]
    while (user := only_reader(chain[-1])) and name_of(user) in (*RESHAPES, "getitem"):
        value = value_of(user)
        if not value or value.elements != known(norm).elements:
            break
        if [node for node in user.all_input_nodes if value_of(node)] != [input_of(user)]:
            break
        chain.append(user)
    return chain


def _may_become(program: Program, norm: Node, result: Node) -> bool:
    before, after = known(norm), value_of(result)
    if not (after and after.is_float and after.order is not None and after.device == before.device):
        return False
    if undoes_rounding(norm in program.narrowed, before.dtype, after.dtype):
        return False
    return not program.memory.has_barrier(norm, result)


def _become(program: Program, chain: list[Node], result: Node) -> None:
    """The norm at the start of the chain now computes ``result``, up to those reshapes."""
    dtype = known(result).dtype
    program.substitute(chain[0], out_dtype=dtype)
    for node in chain:
        program.set_dtype(node, dtype)
    program.replace(result, chain[-1])


def _modulation_by(user: Node, norm: Node) -> dict[str, Any]:
    if given := arguments_of(user, "addcmul"):
        shift, *factors = given["input"], given["tensor1"], given["tensor2"]
        others = [factor for factor in factors if factor is not norm]
        is_plain = is_number(given["value"], 1) and len(others) == 1 and shift is not norm
        return {"factor": others[0], "shift": shift} if is_plain else {}
    terms = {"factor": other_operand(user, "mul", norm), "shift": other_operand(user, "add", norm)}
    return {name: term for name, term in terms.items() if isinstance(term, Node)}


def _less_one(program: Program, factor: Any, place: Node) -> Node | None:
    """``scale``, if the factor is ``1 + scale``. That saves an op, and a rounding."""
    operands = operands_of(factor, "add")
    for one, scale in (operands, operands[::-1]) if operands else ():
        value = value_of(scale)
        if is_number(one, 1) and value and value.is_float:
            return scale if program.memory.can_move_read([scale, factor], factor, place) else None
    return None


def activation_of(z: Node) -> _Activation | None:
    """The activation that is all that reads ``z``."""
    users = readers(z)
    if len(users) == 2:
        return _gated_activation(z, *users)
    given = arguments_of(users[0], *IN_THE_KERNEL, "hardtanh") if users else {}
    if len(users) != 1 or given.get("input") is not z:
        return None
    options = {"activation": name_of(users[0])}
    if "max_val" in given:  # which is how nn.ReLU6 calls it
        if not (is_number(given["min_val"], 0) and is_number(given["max_val"], 6)):
            return None
        options["activation"] = "relu6"
    if not is_number(given.get("alpha", 1), 1):
        return None
    if given.get("approximate") == "tanh":
        options["activation"] = "gelu_tanh"
    if "negative_slope" in given:
        options["negative_slope"] = given["negative_slope"]
    return _Activation(users[0], options)


def _gated_activation(z: Node, first: Node, product: Node) -> _Activation | None:
    """``z * sigmoid(z)``, or ``z * tanh(softplus(z))``."""
    gate = other_operand(product, "mul", z)
    if not isinstance(gate, Node) or only_reader(gate) is not product:
        return None
    if gate is first and name_of(gate) == "sigmoid":
        return _Activation(product, {"activation": "silu"})
    softplus = arguments_of(first, "softplus")
    if (
        softplus
        and is_number(softplus["beta"], 1)
        and is_number(softplus["threshold"], 20)
        and name_of(gate) == "tanh"
        and only_reader(first) is gate
    ):
        return _Activation(product, {"activation": "mish"})
    return None
