"""``fuse`` and ``unfuse``."""

from typing import Any

from torch import nn

from . import diffusers, weight_layout
from .classes import stock_class
from .plan import ALREADY_OURS, Plan
from .report import Report
from .wrappers import change_class


def fuse(model: object, *, channels_last: bool = False, process_group: Any = None) -> Report:
    """Rewrites a model in place to use the fused kernel. Its parameters stay the same objects.

    Args:
        model: An ``nn.Module`` or a diffusers pipeline.
        channels_last: Also store convolution weights, and so activations, in channels-last.
        process_group: Every norm takes its statistics over the spatial shards of this group.

    Returns:
        A report to print: which norms were fused, which only got the kernel, which were skipped.
    """
    named = _named_modules(model)
    plan = Plan(named)
    if process_group is not None:
        _check_no_norm_is_left_out(named, plan.report, process_group)
    for module, cls in plan.classes.items():
        change_class(module, cls)
        if process_group is not None and isinstance(module, nn.GroupNorm):
            module.process_group = process_group
    if channels_last:
        for root in _roots(model).values():
            if any(module in plan.classes for module in root.modules()):
                root.apply(weight_layout.to_channels_last)
    return plan.report


def unfuse(model: object) -> None:
    """Undoes ``fuse``, with its ``channels_last`` and ``process_group``."""
    named = _named_modules(model)
    for name, module in named.items():
        if hasattr(type(module), "_stock_class") and stock_class(module) is type(module):
            raise ValueError(
                f"cannot unfuse {name or 'the model'}: its class was changed again after fuse(), "
                f"to {type(module).__name__}. Undo that first"
            )
    for module in named.values():
        weight_layout.restore(module)
        if stock_class(module) is not type(module):
            if isinstance(module, nn.GroupNorm):
                vars(module).pop("process_group", None)
            change_class(module, stock_class(module))


def _roots(model: object) -> dict[str, nn.Module]:
    roots = {"": model} if isinstance(model, nn.Module) else diffusers.pipeline_models(model)
    if roots is None:
        raise TypeError(
            f"model must be an nn.Module or a diffusers pipeline, not {type(model).__name__}"
        )
    return roots


def _named_modules(model: object) -> dict[str, nn.Module]:
    seen: set[nn.Module] = set()
    return {
        name: module
        for prefix, root in _roots(model).items()
        for name, module in root.named_modules(seen, prefix)
    }


def _check_no_norm_is_left_out(named: dict[str, nn.Module], report: Report, group: Any) -> None:
    for name, reason in report.skipped.items():
        if reason == ALREADY_OURS:
            if getattr(named[name], "process_group", None) is group:
                continue
            reason += ", built without this process_group"
        raise ValueError(
            f"process_group cannot reach {name or 'the model'}, which would normalise each shard "
            f"alone: {reason}"
        )
