"""What a graph must know of the model's call to keep it within ``memory_limit``.

An autoencoder's ``decode`` may run several graphs, and joins their results in its own Python.
"""

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ... import compat, quirks
from ...graph.outcomes import Outcome
from ...graph.strips.examples import bytes_in
from . import running

COPIES_OF_RESULT = 2  # the parts, and what is joined of them


@dataclass
class _Account:
    given: set[int]  # the storages that the call did not allocate
    depth: int = 0  # of the traced calls in it
    returned_bytes: int = 0


_account = ContextVar[_Account | None]("account", default=None)


@contextlib.contextmanager
def counting(module: nn.Module, arguments: Any) -> Iterator[_Account]:
    """Opens an account, unless an outer call has one."""
    account = _account.get() or _Account(_storages_in([arguments, list(module.buffers())]))
    token = _account.set(account)
    try:
        yield account
    finally:
        _account.reset(token)


def _storages_in(values: Any) -> set[int]:
    return set(map(compat.storage_identity, compat.tensors_in(values)))


def counted(module: nn.Module, arguments: Any, run: Any) -> Any:
    """Makes a traced call, whose result counts against the limit for the rest of the outer one."""
    with counting(module, arguments) as account:
        account.depth += 1
        try:
            result = run()
        finally:
            account.depth -= 1
        if not account.depth:
            account.returned_bytes += bytes_in(compat.tensors_in([result])[:1])
        return result


class Caller:
    """The call that is running, as its graph sees it."""

    def __init__(self) -> None:
        self._reporter = running.current().reporter
        self.limit = self._reporter.ledger.memory_limit
        self.needs = self._reporter.ledger.needs

    def held_bytes(self, inputs: Sequence[Tensor]) -> int:
        account = _account.get() or _Account(set())
        sizes = {compat.storage_identity(x): x.untyped_storage().nbytes() for x in inputs}
        own = sum(size for storage, size in sizes.items() if storage not in account.given)
        return own + COPIES_OF_RESULT * account.returned_bytes

    def evictable_bytes(self, device: torch.device) -> int:
        return quirks.evictable_bytes(device)

    def note(self, text: str) -> None:
        self._reporter.note_memory(text)

    def is_first_with(self, graph: object, sizes: object) -> bool:
        return self._reporter.is_first_with(graph, sizes)

    def record(self, outcomes: list[Outcome], arguments: Sequence[object]) -> None:
        for ledger, name in self._reporter.places:
            ledger.record(outcomes, arguments, name)
