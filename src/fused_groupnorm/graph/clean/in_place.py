"""Makes in-place arithmetic out-of-place where nothing can tell, so that it can be matched."""

from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from ..analysis.calls import arguments_of, name_of
from ..analysis.values import known, value_of
from ..program import Program

_OUT_OF_PLACE: dict[str, Any] = {
    "add_": torch.add,
    "sub_": torch.sub,
    "mul_": torch.mul,
    "div_": torch.div,
    "addcmul_": torch.addcmul,
    "sigmoid_": torch.sigmoid,
    "relu_": torch.relu,
    "relu6_": F.relu6,
    "hardtanh_": F.hardtanh,
    "leaky_relu_": F.leaky_relu,
    "elu_": F.elu,
    "silu_": F.silu,
    "mish_": F.mish,
}


def make_out_of_place(program: Program) -> None:
    # All are chosen first, since each change outdates the account of memory.
    for node in [node for node in program.nodes(*_OUT_OF_PLACE) if _is_unseen(program, node)]:
        arguments = arguments_of(node, name_of(node))
        arguments.pop("inplace", None)
        target, value, dtype = arguments.pop("input"), known(node), _computed_dtype(node)
        # Dynamo may go on using the tensor's old name for its new contents.
        for user in [user for user in target.users if node < user]:
            user.replace_input_with(target, node)
        function = _OUT_OF_PLACE[name_of(node)]
        result = program.call(node, value._replace(dtype=dtype), function, target, **arguments)
        program.were_in_place.add(result)
        if dtype != value.dtype:
            program.restrided.add(result)
            result = program.call(node, value, "to", result, value.dtype)
        program.replace(node, result)


def _is_unseen(program: Program, node: Node) -> bool:
    target: Any = arguments_of(node, name_of(node)).get("input")
    value = value_of(target)
    return (
        bool(value and value.is_float and value.order and value_of(node))
        and all(map(value_of, node.all_input_nodes))
        and program.memory.is_last_to_share(target, node)
    )


def _computed_dtype(node: Node) -> torch.dtype:
    """The dtype that an in-place op computes in, before it rounds to its target's."""
    dtype = known(node).dtype
    for operand in map(known, node.all_input_nodes):
        dtype = torch.promote_types(dtype, operand.dtype) if operand.rank else dtype
    return dtype
