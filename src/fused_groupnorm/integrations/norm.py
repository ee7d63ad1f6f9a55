"""What an ``nn.GroupNorm`` becomes. Pickles name these classes: do not move or rename them."""

from typing import Any

import torch
from torch import Tensor, nn

from .. import compat, context, modules
from ..functional import group_norm
from ..recomputation import as_in_first_run
from . import layouts
from .guards import gets_kernels, has_hooks, is_ordinary, is_trusted
from .swapping import EqualsStock


def normalize(norm: Any, input: Tensor, **options: Any) -> Tensor:
    """Runs ``group_norm`` with the norm's parameters. If offloaded, they exist only in its call."""
    return normalize_with(norm, input, norm.num_groups, norm.weight, norm.bias, norm.eps, **options)


def normalize_with(
    norm: nn.Module, input: Tensor, *arguments: Any, any_layout: bool = False, **options: Any
) -> Tensor:
    """Runs ``group_norm`` in stock's layout, unless the user or ``any_layout`` allows another."""
    if (group := _process_group(norm)) is not None:
        options["process_group"] = group
    if not (any_layout or layouts.keeps_channels_last(norm)) and is_ordinary(input):
        input = layouts.as_stock_reads(input)
    return group_norm(input, *arguments, **options)


def has_ordinary_parameters(module: Any) -> bool:
    """Whether weight and bias are ordinary. Avoids ``getattr``, which runs parametrizations."""
    parameters, own = compat.own_parameters(module), module.__dict__
    weight = parameters.get("weight", own.get("weight"))
    bias = parameters.get("bias", own.get("bias"))
    return (weight is None or is_ordinary(weight)) and (bias is None or is_ordinary(bias))


def replaces_stock(norm: nn.Module, input: Any) -> bool:
    """Whether a norm, called alone, should use our function, as a sharded one always must."""
    if _process_group(norm) is not None:
        if not is_trusted(nn.GroupNorm):
            refuse_if_sharded(norm)
        return True
    if not as_in_first_run(norm, is_trusted(nn.GroupNorm)):
        return False
    is_dtensor = hasattr(type(input), "device_mesh")
    return is_dtensor or (is_better_than_stock(norm, input) and has_ordinary_parameters(norm))


def is_better_than_stock(norm: nn.Module, input: Any) -> bool:
    """Whether to use our function: if a kernel runs, or if ``channels_last=True`` would lead to
    PyTorch's CPU kernel for that layout, which cancels at large means and can crash in backward.
    """
    if gets_kernels(norm, input):
        return True
    is_last_on_cpu = (
        layouts.keeps_channels_last(norm)
        and is_ordinary(input)
        and input.is_cpu
        and not (context.needs_stock_ops() or input.is_contiguous())
    )
    return as_in_first_run(norm, is_last_on_cpu)


def _process_group(module: nn.Module) -> Any:
    # A norm of another class may have an attribute of this name for its own ends.
    return module.process_group if isinstance(module, modules.GroupNorm) else None


def refuse_if_sharded(module: nn.Module) -> None:
    """Raises if the module has a process group, which a monkey-patched forward would ignore."""
    if _process_group(module) is not None:
        raise RuntimeError(
            f"{type(module).__name__}.forward or a function that it calls was monkey-patched "
            "after fuse(), and the patch cannot honour process_group"
        )


class GroupNorm(modules.GroupNorm, metaclass=EqualsStock):
    """A swapped ``nn.GroupNorm``. It only normalises, unless its parent fuses in what follows."""

    _stock_class = nn.GroupNorm

    def forward(self, input: Tensor) -> Tensor:  # type: ignore[override, unused-ignore]
        if replaces_stock(self, input):
            return normalize(self, input)
        return nn.GroupNorm.forward(self, input)


class TokenGroupNorm(GroupNorm):
    """A swapped norm of ``[N, S, C]`` tokens, which are transposed before it and back after it."""

    _stock_class = nn.GroupNorm

    def forward(self, input: Tensor) -> Tensor:  # type: ignore[override, unused-ignore]
        if not replaces_stock(self, input):
            return nn.GroupNorm.forward(self, input)
        # Only linear layers read the result, but its layout would show in their gradients.
        is_unseen = not (torch.is_grad_enabled() or has_hooks(self))
        is_transposed = is_ordinary(input) and input.dim() == 3 and input.stride(1) == 1
        if is_transposed and (is_unseen or layouts.keeps_channels_last(self)):
            # At rank 4 these strides count as channels-last, so neither side needs a copy.
            return normalize(self, input.unsqueeze(2), any_layout=True).squeeze(2)
        return normalize(self, input)
