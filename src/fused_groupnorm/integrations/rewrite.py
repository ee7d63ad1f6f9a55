"""``fuse`` and ``unfuse``."""

import collections
from collections.abc import Container
from typing import Any

from torch import nn

from .. import modules
from ..sharding.distributed import check_stored_process_group
from . import layouts, weight_layout
from .graph import attach, binding
from .graph.ledger import norm_modules
from .guards import trust_pytorch
from .models import named_modules, roots_of
from .report import Report
from .survey import ALREADY_OURS, Survey
from .swapping import is_swapped, stock_class, swap


def fuse(
    model: object, *, graph: bool = False, channels_last: bool = False, process_group: Any = None
) -> Report:
    """Rewrites a model in place to use the fused kernel. Its parameters stay the same objects.

    Args:
        model: An ``nn.Module`` or a diffusers pipeline.
        graph: Rewrite the graphs that ``torch.compile`` traces, and no class. This fuses more, in
            any model, and takes some seconds in the first call.
        channels_last: Also store convolution weights, and so activations, in channels-last.
        process_group: Every norm takes its statistics over the spatial shards of this group.

    Returns:
        A report to print: which norms were fused, which only got the kernel, which were skipped.
        With ``graph=True`` it fills as the model runs.
    """
    named = named_modules(model)
    if graph:
        return _fuse_graphs(roots_of(model), named, channels_last, process_group)
    check_stored_process_group(process_group)
    trust_pytorch()
    survey = Survey(named)
    if process_group is not None:
        _check_no_norm_is_left_out(named, survey, process_group)
    for module, cls in survey.classes.items():
        swap(module, cls)
        if process_group is not None and isinstance(module, modules.GroupNorm):
            module.process_group = process_group
    if channels_last:
        _apply_channels_last(roots_of(model), survey.norms, survey.report)
    return survey.report


def unfuse(model: object) -> None:
    """Undoes ``fuse``, with all its options."""
    named = named_modules(model)
    for name, module in named.items():
        if hasattr(type(module), "_stock_class") and not is_swapped(module):
            raise ValueError(
                f"cannot unfuse {name or 'the model'}: its class was changed again after fuse(), "
                f"to {type(module).__name__}. Undo that first"
            )
    for module in named.values():
        binding.unbind(module)
        weight_layout.restore(module)
        layouts.forget_choice(module)
        if is_swapped(module):
            if isinstance(module, modules.GroupNorm):
                vars(module).pop("process_group", None)
            swap(module, stock_class(type(module)))


def _fuse_graphs(
    roots: dict[str, nn.Module], named: dict[str, nn.Module], channels_last: bool, group: Any
) -> Report:
    if group is not None:
        raise ValueError("graph=True does not support process_group. Leave one of the two out")
    report = attach.attach(roots, named)
    if channels_last:
        _apply_channels_last(roots, norm_modules(named.values()), report)
    return report


def _apply_channels_last(
    roots: dict[str, nn.Module], converted: Container[nn.Module], report: Report
) -> None:
    """Only to models with a converted norm: PyTorch's own may turn the layout back each time."""
    for name, root in roots.items():
        unapplied = f"channels_last=True was not applied to {name or 'the model'}"
        norms = [module for module in root.modules() if module in converted]
        if not norms:
            if weight_layout.has_convolutions(root) or len(roots) == 1:
                report.notes.append(f"{unapplied}: none of its norms was converted.")
            continue
        if not weight_layout.has_convolutions(root):
            report.notes.append(f"{unapplied}: it has no 2-D or 3-D convolution.")
            continue
        reasons = collections.Counter(map(weight_layout.to_channels_last, root.modules()))
        report.notes.extend(
            f"{unapplied} in {count} convolution(s): {reason}."
            for reason, count in reasons.items()
            if reason is not None
        )
        for norm in norms:
            layouts.choose_channels_last(norm)


def _check_no_norm_is_left_out(named: dict[str, nn.Module], survey: Survey, group: Any) -> None:
    left_out = dict(survey.report.skipped)
    for name, module in named.items():
        cls = survey.classes.get(module, nn.Module)
        if issubclass(cls, nn.GroupNorm) and not issubclass(cls, modules.GroupNorm):
            left_out[name] = f"{cls.__name__} has a forward of its own, which may reshape its input"
    for name, reason in left_out.items():
        if reason == ALREADY_OURS:
            if getattr(named[name], "process_group", None) is group:
                continue
            reason += ", built without this process_group"
        raise ValueError(
            f"process_group cannot reach {name or 'the model'}, which would normalise each shard "
            f"alone: {reason}"
        )
