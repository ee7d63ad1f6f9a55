"""``fuse`` and ``unfuse``."""

import collections
import numbers
from collections.abc import Container
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from .. import integrations, quirks
from ..channels_last import choice, weights
from ..report import Report
from .models import named_modules, roots_of
from .traced import attach, binding


def fuse(
    model: object,
    *,
    graph: bool = False,
    channels_last: bool = False,
    process_group: Any = None,
    memory_limit: int | None = None,
) -> Report:
    """Rewrites a model in place to use the fused kernel. Its parameters stay the same objects.

    Args:
        model: An ``nn.Module`` or a diffusers pipeline.
        graph: Rewrite the graphs that ``torch.compile`` traces, and no class. This fuses more, in
            any model, and takes some seconds in the first call.
        channels_last: Also store convolution weights, and so activations, in channels-last.
        process_group: Every norm takes its statistics over the spatial shards of this group.
        memory_limit: The most bytes that a call may allocate on the GPU in inference. One that
            needs more runs in strips, with the same result. It needs ``graph=True``.

    Returns:
        A report to print: which norms were fused, which only got the kernel, which were skipped.
        With ``graph=True`` it fills as the model runs.
    """
    if memory_limit is not None:
        memory_limit = _checked_limit(memory_limit, graph)
    roots, named = roots_of(model), named_modules(model)
    if channels_last and any(isinstance(m, DistributedDataParallel) for m in named.values()):
        raise ValueError(
            "channels_last=True would make DistributedDataParallel misread the gradients, since it "
            "has laid them out already. Call fuse() before wrapping the model"
        )
    if not graph:
        report, norms = integrations.swap_modules(named, process_group)
    elif process_group is None:
        report, norms = (
            attach.attach(roots, named, memory_limit),
            quirks.norm_modules(named.values()),
        )
    else:
        raise ValueError("graph=True does not support process_group. Leave one of the two out")
    if channels_last:
        _apply_channels_last(roots, norms, report)
    return report


def unfuse(model: object) -> None:
    """Undoes ``fuse``, with all its options."""
    named = named_modules(model)
    integrations.unswap_modules(named)
    for module in named.values():
        binding.unbind(module)
        weights.restore(module)
        choice.forget_choice(module)


def _checked_limit(limit: Any, graph: bool) -> int:
    if isinstance(limit, bool) or not isinstance(limit, numbers.Integral):
        raise TypeError(f"memory_limit must be an integer number of bytes, but got {limit!r}")
    if limit <= 0:
        raise ValueError(f"memory_limit must be positive, but got {limit}")
    if not graph:
        raise ValueError("memory_limit needs graph=True")
    return int(limit)


def _apply_channels_last(
    roots: dict[str, nn.Module], converted: Container[nn.Module], report: Report
) -> None:
    """Moves the weights of each model that has a converted norm. A stock norm would undo it."""
    for name, root in roots.items():
        unapplied = f"channels_last=True was not applied to {name or 'the model'}"
        norms = [module for module in root.modules() if module in converted]
        if not norms:
            if weights.has_convolutions(root) or len(roots) == 1:
                report.notes.append(f"{unapplied}: none of its norms was converted.")
            continue
        if not weights.has_convolutions(root):
            report.notes.append(f"{unapplied}: it has no 2-D or 3-D convolution.")
            continue
        reasons = collections.Counter(map(weights.to_channels_last, root.modules()))
        report.notes.extend(
            f"{unapplied} in {count} convolution(s): {reason}."
            for reason, count in reasons.items()
            if reason is not None
        )
        for norm in norms:
            choice.choose_channels_last(norm)
