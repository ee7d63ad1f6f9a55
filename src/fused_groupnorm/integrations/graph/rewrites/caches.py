"""Frees cached frames as soon as they have been read. frame_caches.py says why that is safe."""

from torch.fx import Node

from .. import copies, frame_caches
from ..calls import input_of, name_of
from ..program import HAS_HANDLER, Program


def release_old_caches(program: Program) -> None:
    if not program.permissions.frees_caches:
        return
    # The model may handle an error up to there, and stock code would then need all its caches.
    handled = [node for node in program.graph.nodes if node.meta.get(HAS_HANDLER)][-1:]
    for input in program.graph.find_nodes(op="placeholder"):
        if any(_joins_in_front(user, input) for user in input.users):
            last = program.memory.last_reader(input)
            if last is not None:
                program.call(max([last, *handled]).next, None, frame_caches.release, input)


def _joins_in_front(user: Node, input: Node) -> bool:
    if name_of(user) == "cat" or user.target is copies.joined:
        return user.all_input_nodes[0] is input and input_of(user) is not input
    return user.kwargs.get("front") is input
