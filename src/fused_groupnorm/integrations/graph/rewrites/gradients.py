"""Undoes what the other rewrites would change about backward, as far as a caller can see."""

from .. import autograd_ops
from ..gradient_flow import shared_gradients
from ..program import Program, readers
from ..values import value_of


def separate_gradients(program: Program) -> None:
    """Gives an input a gradient of its own, if it would share one that it does not in stock.

    Two biases that are now added to each other get one gradient, for example. Both ``.grad`` would
    be that memory, and each later backward pass would add to it twice.
    """
    separated = set()
    for input, shares in shared_gradients(program.graph).items():
        new = {share.other for share in shares - program.shared_in_stock[input]}
        users = [user for user in readers(input) if user.op != "output"]
        if new <= separated or not users or program.memory.is_written_after(input, input):
            continue
        separated.add(input)
        for user in users:  # each on its own, since they may run under different grad modes
            own = program.call(user, value_of(input), autograd_ops.with_own_gradient, input)
            user.replace_input_with(input, own)
