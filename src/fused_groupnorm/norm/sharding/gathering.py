"""The one collective of a call across ranks: an all-gather that checks that the ranks agree.

Each message starts with a header that describes the sender's call, so checking takes no collective
of its own. Messages of different sizes would abort the process before anyone read a header. So all
messages on a process group have one size, which grows only once every rank has asked for that.
"""

import collections
import struct
import weakref
from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ... import compat

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_HEADERS_REMEMBERED = 1024


class Header(NamedTuple):
    """What the ranks must agree on. An error names the first field that differs."""

    is_backward: bool = False
    batch_size: int = 0
    channels: int = 0
    has_valid_arguments: bool = False
    num_groups: int = 0
    eps: float = 0.0
    is_float64: bool = False
    needs_gradients: bool = False


_HEADER = struct.Struct("=?qq?qd??28x")  # padded to keep what follows aligned
_FIELD_NAMES = (
    "the order of calls (whether this is a backward pass)",
    "the batch size",
    "the number of channels",
    "whether the arguments are valid",
    "num_groups",
    "eps",
    "whether the input's dtype is float64",
    "whether gradients are needed",
)


class _GroupState:
    """This rank's state for one process group: the message size, and the headers it has seen."""

    def __init__(self) -> None:
        self.room = 0  # bytes after the header; the same on every rank
        self.agreed: dict[tuple[Header, int, torch.device], Tensor] = {}  # headers as bytes
        self.unread: collections.deque[tuple[torch.cuda.Event, Tensor]] = collections.deque()


_channels: "weakref.WeakKeyDictionary[ProcessGroup, _GroupState]" = weakref.WeakKeyDictionary()


def gather(stack: Tensor, header: Header, group: "ProcessGroup") -> Tensor:
    """Every rank's ``stack``, joined on the first dimension. Raises if their headers differ."""
    if not _can_be_read(stack, group):
        return _all_gather(stack, group).flatten(0, 1)
    channel = _channels.setdefault(group, _GroupState())
    payload = stack.reshape(-1).view(torch.uint8)
    size = len(payload)
    key = header, size, stack.device
    packed = channel.agreed.get(key)
    must_wait = packed is None or _waits_anyway(stack, group)
    if packed is None:
        packed = torch.tensor(list(_HEADER.pack(*header)), dtype=torch.uint8, device=stack.device)

    sent = payload if size <= channel.room else payload[:0]
    padding = [payload.new_zeros(channel.room - len(sent))] if len(sent) < channel.room else []
    messages = _all_gather(torch.cat([packed, sent, *padding]), group)
    headers, payloads = messages[:, : _HEADER.size], messages[:, _HEADER.size :][:, :size]
    # After the collective, since raising before it would leave the other ranks waiting.
    _check_what_has_arrived(channel)
    if must_wait:
        _check(headers)
        if size > channel.room:
            channel.room, payloads = size, _all_gather(payload, group)
        if len(channel.agreed) >= _HEADERS_REMEMBERED:
            channel.agreed.clear()
        channel.agreed[key] = packed
    else:
        # The host goes on, and a later call raises. Until then, bytes of 255 make the result NaN.
        payloads = torch.where((headers == packed).all(), payloads, 255)
        copy = headers.to("cpu", non_blocking=True)
        channel.unread.append((torch.cuda.current_stream(stack.device).record_event(), copy))
    shape = group.size() * len(stack), *stack.shape[1:]
    return (
        payloads.contiguous().view(-1).view(stack.dtype).view(shape)
        if size
        else stack.new_empty(shape)
    )


def _can_be_read(stack: Tensor, group: "ProcessGroup") -> bool:
    """Whether the host can read gathered headers: not in a CUDA graph capture or a dry run."""
    is_capturing = stack.is_cuda and torch.cuda.is_current_stream_capturing()
    is_dry_run = stack.is_meta or isinstance(stack, compat.FakeTensor) or group.name() == "fake"
    return not (is_dry_run or is_capturing)


def _waits_anyway(stack: Tensor, group: "ProcessGroup") -> bool:
    return not (stack.is_cuda and "nccl" in dist.get_backend(group))


def _check_what_has_arrived(channel: _GroupState) -> None:
    while channel.unread and channel.unread[0][0].query():
        _check(channel.unread.popleft()[1], "in an earlier call, whose result is NaN")


def _check(headers: Tensor, when: str = "in this call") -> None:
    first, *others = (bytes(row) for row in headers.tolist())
    for rank, other in enumerate(others, 1):
        if other == first:
            continue
        for name, *values in zip(
            _FIELD_NAMES, _HEADER.unpack(first), _HEADER.unpack(other), strict=True
        ):
            if repr(values[0]) != repr(values[1]):
                raise RuntimeError(
                    f"The ranks of group_norm's process_group disagree on {name} {when}: "
                    f"{values[0]} on rank 0 of the group, but {values[1]} on rank {rank}"
                )


def _all_gather(tensor: Tensor, group: "ProcessGroup") -> Tensor:
    """Returns every rank's tensor, stacked along a new first dimension."""
    gathered = tensor.new_empty(group.size() * len(tensor), *tensor.shape[1:])
    compat.all_gather(gathered, tensor, group)
    return gathered.view(group.size(), *tensor.shape)
