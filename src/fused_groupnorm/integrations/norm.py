"""What an ``nn.GroupNorm`` becomes. Pickles name these classes: do not move or rename them."""

from typing import Any

from torch import Tensor, nn

from .. import modules
from ..functional import group_norm
from .guards import is_trusted, trust


def normalize(norm: nn.GroupNorm, input: Tensor, **options: Any) -> Tensor:
    """Reads the norm's parameters, which offloading allows only in its own call or a plain one."""
    if (group := _process_group(norm)) is not None:
        options["process_group"] = group
    return group_norm(input, norm.num_groups, norm.weight, norm.bias, norm.eps, **options)


def _process_group(module: nn.Module) -> Any:
    # Blocks have none. Nor has a norm whose wrapper keeps calling our forward after unfuse.
    return getattr(module, "process_group", None)


def refuse_if_sharded(module: nn.Module) -> None:
    """For a module about to run a monkey-patch, which would take statistics of one shard only."""
    if _process_group(module) is not None:
        raise RuntimeError(
            f"{type(module).__name__}.forward was monkey-patched after fuse(), "
            "and the patch cannot honour process_group"
        )


class GroupNorm(modules.GroupNorm):
    """Called alone it only normalises. A parent that knows what follows fuses that in."""

    _stock_class = nn.GroupNorm

    def forward(self, input: Tensor) -> Tensor:  # type: ignore[override, unused-ignore]
        if is_trusted(nn.GroupNorm):
            return normalize(self, input)
        refuse_if_sharded(self)
        return nn.GroupNorm.forward(self, input)


class TokenGroupNorm(GroupNorm):
    """For ``[N, S, C]`` tokens that are transposed for the norm, and back again after it."""

    _stock_class = nn.GroupNorm

    def forward(self, input: Tensor) -> Tensor:  # type: ignore[override, unused-ignore]
        if isinstance(input, Tensor) and input.dim() == 3 and input.stride(1) == 1:
            # At rank 4 these strides count as channels-last, so neither side needs a copy.
            return GroupNorm.forward(self, input.unsqueeze(2)).squeeze(2)
        return GroupNorm.forward(self, input)


trust(GroupNorm)
