"""Swaps the classes of a whole model's modules, and swaps them back."""

from typing import Any

from torch import nn

from .. import modules
from ..norm.sharding.distributed import check_stored_process_group
from ..report import Report
from .guards import trust_pytorch
from .survey import ALREADY_OURS, Survey
from .swapping import is_swapped, stock_class, swap


def swap_modules(named: dict[str, nn.Module], process_group: Any) -> tuple[Report, set[nn.Module]]:
    """Swaps the modules' classes. Returns the report, and the norms that were converted."""
    check_stored_process_group(process_group)
    trust_pytorch()
    survey = Survey(named)
    if process_group is not None:
        _check_no_norm_is_left_out(named, survey, process_group)
    for module, cls in survey.classes.items():
        swap(module, cls)
        if process_group is not None and isinstance(module, modules.GroupNorm):
            module.process_group = process_group
    return survey.report, survey.norms


def unswap_modules(named: dict[str, nn.Module]) -> None:
    """Gives the modules their stock classes back. Changes nothing if it raises."""
    for name, module in named.items():
        if hasattr(type(module), "_stock_class") and not is_swapped(module):
            raise ValueError(
                f"cannot unfuse {name or 'the model'}: its class was changed again after fuse(), "
                f"to {type(module).__name__}. Undo that first"
            )
    for module in filter(is_swapped, named.values()):
        if isinstance(module, modules.GroupNorm):
            vars(module).pop("process_group", None)
        swap(module, stock_class(type(module)))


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
