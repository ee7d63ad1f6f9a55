"""Tensors in pinned host memory that the GPU's kernels read and write as if they were its own.

PyTorch takes them for GPU tensors, so a frame cache can wait there between two of a model's chunks.
Its own pinned memory would be rounded up to a power of two, and never be given back.
"""

import bisect
import contextlib
import mmap
import threading
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

_SMALLEST_SLAB, _ALIGNMENT = 2**28, 4096
_PORTABLE_AND_MAPPED = 3  # flags of cudaHostRegister
_MEMORY_INFO = Path("/proc/meminfo")

_lock = threading.RLock()
_pools = weakref.WeakValueDictionary[Any, "Pool"]()


class PinningError(torch.OutOfMemoryError):
    """It is the host that is short of memory."""


def available_bytes() -> int | None:
    """What is pinned already counts. None where the system does not say."""
    lines = _MEMORY_INFO.read_text().splitlines() if _MEMORY_INFO.exists() else []
    free = next((int(x.split()[1]) * 1024 for x in lines if x.startswith("MemAvailable:")), None)
    with _lock:
        return free and free + sum(pool.pinned_bytes for pool in _pools.values())


def pool_for(device: torch.device) -> "Pool":
    """A pool lives, and stays pinned, while it or one of its tensors is held."""
    key = device, torch.cuda.current_stream(device) if device.type == "cuda" else None
    with _lock:
        return _pools.setdefault(key, Pool(device))


def holds_any(values: Sequence[object]) -> bool:
    """Whether one of these is a tensor in a pool."""
    if not _pools:
        return False
    with _lock:
        slabs = [slab for pool in _pools.values() for slab in pool.slabs]
    return any(slab.holds(x.data_ptr()) for x in values if type(x) is Tensor for slab in slabs)


class Pool:
    """Its memory is reused without waiting, so all its tensors belong to one stream."""

    def __init__(self, device: torch.device) -> None:
        self.slabs: list[_Slab] = []
        self._device = device

    @property
    def pinned_bytes(self) -> int:
        return sum(slab.size for slab in self.slabs)

    def empty(self, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        size = -(-shape.numel() * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
        with _lock:
            slab = next((slab for slab in self.slabs if slab.has_room_for(size)), None)
            if slab is None:
                slab = _Slab(max(_SMALLEST_SLAB // size, 1) * size, self._device)
                self.slabs.append(slab)
            block = _Block(self, slab, size)
        return _bytes_of(block, self._device).view(dtype)[: shape.numel()].view(shape)


class _Slab:
    def __init__(self, size: int, device: torch.device) -> None:
        self.size, self._free = size, [(0, size)]  # the free ranges, in order
        self.freed: list[tuple[int, int]] = []  # a finalizer may add one at any time
        pages = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
        with contextlib.suppress(AttributeError, OSError):  # not every system has large pages
            pages.madvise(mmap.MADV_HUGEPAGE)  # which are pinned twice as fast
        memory = torch.frombuffer(pages, dtype=torch.uint8).zero_()  # on all of PyTorch's threads
        self.start = memory.data_ptr()
        _pin(self.start, size, device)
        weakref.finalize(self, _unpin, self.start, device, memory).atexit = False

    def holds(self, address: int) -> bool:
        return 0 <= address - self.start < self.size

    def has_room_for(self, size: int) -> bool:
        while self.freed:
            bisect.insort(self._free, self.freed.pop())
        joined = self._free[:1]
        for start, end in self._free[1:]:
            joined.append((joined.pop()[0] if joined[-1][1] == start else start, end))
        self._free = joined
        return any(end - start >= size for start, end in self._free)

    def take(self, size: int) -> int:
        place = next(i for i, (start, end) in enumerate(self._free) if end - start >= size)
        start, end = self._free[place]
        self._free[place] = start + size, end
        return start


class _Block:
    """The owner of one tensor's memory, which PyTorch holds for as long as it needs that."""

    def __init__(self, pool: Pool, slab: _Slab, size: int) -> None:
        offset = slab.take(size)
        self._pool, self.address, self.size = pool, slab.start + offset, size
        weakref.finalize(self, slab.freed.append, (offset, offset + size))

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {
            "shape": (self.size,),
            "typestr": "|u1",
            "data": (self.address, False),
            "version": 2,
        }


def _bytes_of(block: _Block, device: torch.device) -> Tensor:
    return torch.as_tensor(block, device=device)


def _pin(address: int, size: int, device: torch.device) -> None:
    with torch.cuda.device(device):
        status = torch.cuda.cudart().cudaHostRegister(address, size, _PORTABLE_AND_MAPPED)
    if int(status):
        raise PinningError(f"{size >> 20} MiB more of host memory could not be pinned")


def _unpin(address: int, device: torch.device, memory: Tensor) -> None:
    """``memory`` is freed when this returns."""
    torch.cuda.synchronize(device)
    torch.cuda.cudart().cudaHostUnregister(address)
