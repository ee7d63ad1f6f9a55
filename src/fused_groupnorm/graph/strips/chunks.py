"""Keeps the strips that later sweeps read: on the GPU while there is room, or else on the host."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from ..ops.orders import Order
from .host_memory import Pool
from .words import WORD, in_words


@dataclass
class _Chunk:
    start: int
    end: int
    memory: Tensor  # its dimensions are in the order of memory, and its elements may be words
    gpu_bytes: int  # 0 on the host


class _Format(NamedTuple):
    """What all chunks of a tensor have in common."""

    dtype: torch.dtype
    order: Order
    inverse: Order
    dim: int  # of the rows, in that order
    has_words: bool

    @staticmethod
    def of(strip: Tensor, dim: int) -> "_Format":
        order = order_of(strip)
        has_words = (
            order[-1] != dim and strip.shape[order[-1]] * strip.itemsize % WORD.itemsize == 0
        )
        inverse = tuple(map(order.index, range(len(order))))
        return _Format(strip.dtype, order, inverse, inverse[dim], has_words)


class Chunks:
    def __init__(self, pool: Pool) -> None:
        self._pool, self._gpu_bytes = pool, 0
        self._of: dict[Node, list[_Chunk]] = {}
        self._formats: dict[Node, _Format] = {}

    def add(self, node: Node, dim: int, start: int, end: int, strip: Tensor) -> None:
        if not start:
            self._of[node], self._formats[node] = [], _Format.of(strip, dim)
        form = self._formats[node]
        memory = strip.permute(form.order)
        if form.has_words and (memory := in_words(memory)).dtype != WORD:
            memory = in_words(memory.clone(memory_format=torch.contiguous_format))
        self._of[node].append(_Chunk(start, end, memory, memory.untyped_storage().nbytes()))
        self._gpu_bytes += self._of[node][-1].gpu_bytes

    def read(self, node: Node, start: int, end: int) -> Tensor:
        """These rows, on the GPU."""
        form = self._formats[node]
        chunks = [chunk for chunk in self._of[node] if chunk.start < end and start < chunk.end]
        parts = []
        for chunk in chunks:
            top, bottom = max(start, chunk.start), min(end, chunk.end)
            parts.append(chunk.memory.narrow(form.dim, top - chunk.start, bottom - top))
        is_ready = len(chunks) == 1 and chunks[0].gpu_bytes
        memory = parts[0] if is_ready else torch.cat(parts, form.dim)
        return memory.view(form.dtype).permute(form.inverse)

    def drop(self, node: Node, above: float = float("inf")) -> None:
        """Frees the node's chunks that end at or above this row."""
        chunks = self._of.get(node, [])
        while chunks and chunks[0].end <= above:
            self._gpu_bytes -= chunks.pop(0).gpu_bytes

    def shrink_to(self, gpu_bytes: int, next_read: Callable[[Node, int], int]) -> None:
        """Moves chunks to the host. ``next_read`` gives a step, from a node and a chunk's end."""
        if self._gpu_bytes <= gpu_bytes:
            return
        present = [(node, c) for node, chunks in self._of.items() for c in chunks if c.gpu_bytes]
        present.sort(key=lambda pair: (next_read(pair[0], pair[1].end), pair[1].start))
        while present and self._gpu_bytes > gpu_bytes:
            _, chunk = present.pop()
            on_host = self._pool.empty(chunk.memory.shape, chunk.memory.dtype)
            chunk.memory = on_host.copy_(chunk.memory)
            self._gpu_bytes -= chunk.gpu_bytes
            chunk.gpu_bytes = 0

    def clear(self) -> None:
        self._of.clear()


def order_of(tensor: Tensor) -> Order:
    strides, shape = tensor.stride(), tensor.shape
    return tuple(sorted(range(tensor.dim()), key=lambda dim: (-strides[dim], shape[dim] == 1)))
