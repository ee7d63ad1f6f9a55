"""Shares a memory limit between the tensors that are kept and the strip that is computed."""

import bisect
from typing import NamedTuple

from torch.fx import Node

from ..ops import attention_ops
from .examples import bytes_in, storages_in
from .schedule import Schedule, Step

_RESERVED_SHARE = 16  # of the limit, for the allocator's rounding and the libraries' workspaces
_LEAST_SHARE, _MOST_SHARE = 8, 3  # of the limit, for one strip
_ROWS_IN_TILE = 16  # of our convolution
_SHARE_FOR_HOST = 256  # a frame cache that takes more than this part of the limit leaves the GPU


class Budget(NamedTuple):
    """Bytes and rows for each step of a schedule."""

    heights: list[int]  # of its strips
    left_to_chunks: list[int]  # on the GPU, while it runs
    spare: list[int]  # what a whole op may take beyond its least
    on_host: frozenset[Node]  # results that stay in host memory
    host_bytes: int


def usable(limit: int) -> int:
    return limit - limit // _RESERVED_SHARE


def limit_for(used: int) -> int:
    """The least limit of which so much is usable."""
    return -(-used * _RESERVED_SHARE // (_RESERVED_SHARE - 1))


def results_on_host(schedule: Schedule, caches: set[Node], limit: int) -> frozenset[Node]:
    large = (x for x in caches if bytes_in(schedule.examples[x]) > limit // _SHARE_FOR_HOST)
    return frozenset(schedule.whole.intersection(large))


def least_bytes(schedule: Schedule, on_host: frozenset[Node], height: int = 1) -> tuple[int, Step]:
    """What strips of this height would take, and the step that takes it."""
    pairs = zip(_whole_bytes(schedule, on_host), schedule.steps, strict=True)
    return max(
        ((whole + _working(schedule, s, height), s) for whole, s in pairs), key=lambda p: p[0]
    )


def budget_for(schedule: Schedule, on_host: frozenset[Node], limit: int, held: int) -> Budget:
    """``held`` is the part of the limit that earlier graphs of the call have taken."""
    heights, left, spare, host_bytes = [], [], [], 0
    wholes, chunks = _whole_bytes(schedule, on_host), _chunk_bytes(schedule)
    for step, whole, chunked in zip(schedule.steps, wholes, chunks, strict=True):
        room = usable(limit) - held - whole
        # Low strips take longer, but less so than a trip to the host.
        wanted = min(max((room - chunked) // 2, limit // _LEAST_SHARE), limit // _MOST_SHARE)
        wanted = min(max(wanted, _working(schedule, step, _ROWS_IN_TILE)), room)
        wanted = room if schedule.buffers else wanted
        heights.append(_height(schedule, step, wanted))
        working = _working(schedule, step, heights[-1])
        is_attention = step.node.target is attention_ops.wide_attention and not step.is_sweep
        spare.append(max(room - chunked - working, wanted - working, 0) * is_attention)
        left.append(room - working - spare[-1])
        host_bytes = max(host_bytes, chunked - left[-1])
    host_bytes += sum(bytes_in(schedule.examples[node]) for node in on_host)
    return Budget(heights, left, spare, on_host, host_bytes)


def _height(schedule: Schedule, step: Step, room: int) -> int:
    if not step.is_sweep:
        return 0
    rows = schedule.rows_of(step.node if step.node in schedule.local else step.norms[0])
    if _working(schedule, step, rows) <= room:
        return rows
    most = max(
        bisect.bisect(range(1, rows + 1), room, key=lambda h: _working(schedule, step, h)), 1
    )
    if most == rows or most < _ROWS_IN_TILE:
        return most
    strips = -(-rows // (most // _ROWS_IN_TILE * _ROWS_IN_TILE))
    return -(-rows // (strips * _ROWS_IN_TILE)) * _ROWS_IN_TILE


def _working(schedule: Schedule, step: Step, height: int) -> int:
    if not step.is_sweep:
        return schedule.bytes_beside_whole(step.node)
    node = step.node if step.node in schedule.local else step.norms[0]
    return schedule.bytes_of_strip(node, min(height, schedule.rows_of(node)))


def _whole_bytes(schedule: Schedule, on_host: frozenset[Node]) -> list[int]:
    """For each step, the whole tensors that are alive, its own result included."""
    examples, alive, totals = schedule.examples, dict[Node, dict[int, int]](), []
    inputs = schedule.output.graph.find_nodes(op="placeholder")
    given = {key for node in inputs for key, _ in storages_in(examples[node])}
    for place, step in enumerate(schedule.steps):
        node = step.node
        alive.pop(schedule.overwrites.get(node, node), None)
        if node in schedule.whole and node not in on_host:  # it gets memory of its own
            alive[node] = {key: bytes_in(examples[node]) for key, _ in storages_in(examples[node])}
        elif not step.is_sweep:
            alive[node] = {k: size for k, size in storages_in(examples[node]) if k not in given}
        totals.append(sum({k: size for own in alive.values() for k, size in own.items()}.values()))
        alive = {x: own for x, own in alive.items() if schedule.last_step.get(x, 0) > place}
    return totals


def _chunk_bytes(schedule: Schedule) -> list[int]:
    """For each step, the chunks that are alive at its start or at its end, whichever are more."""
    alive, totals = set[Node](), []
    for place, step in enumerate(schedule.steps):
        before = sum(bytes_in(schedule.examples[node]) for node in alive)
        alive |= schedule.chunked & {step.node}
        alive = {node for node in alive if schedule.last_step.get(node, 0) > place}
        totals.append(max(before, sum(bytes_in(schedule.examples[node]) for node in alive)))
    return totals
