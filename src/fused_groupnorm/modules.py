"""``GroupNorm`` and ``GroupNormSiLU``, the ``nn.Module`` forms of ``group_norm``."""

from typing import TYPE_CHECKING, Any, NoReturn, Optional

import torch
from torch import Tensor, nn

from .functional import group_norm
from .norm.sharding.distributed import check_stored_process_group
from .norm.spec.activations import DEFAULT_NEGATIVE_SLOPE, DEFINITIONS, checked_activation

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class _GroupInState:
    """Wraps a process group in a module's state, so that copies share it and pickling raises."""

    def __init__(self, group: "ProcessGroup") -> None:
        self.group = group

    def __deepcopy__(self, memo: object) -> "_GroupInState":
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "cannot pickle a GroupNorm that has a process_group, which exists only in this "
            "process. Save its state_dict(), or set its process_group to None first"
        )


class GroupNorm(nn.GroupNorm):
    """``nn.GroupNorm``, with its arguments and state dict, followed by an optional activation."""

    __constants__ = [  # noqa: RUF012
        *nn.GroupNorm.__constants__,
        *("activation", "negative_slope", "process_group"),
    ]
    # Defaults for a module that lacks these attributes, such as one from an older pickle.
    activation: str | None = None
    negative_slope: float = DEFAULT_NEGATIVE_SLOPE
    process_group: "ProcessGroup | None" = None

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
        activation: str | None = None,
        negative_slope: float = DEFAULT_NEGATIVE_SLOPE,
        process_group: "ProcessGroup | None" = None,
    ) -> None:
        asked = checked_activation(activation, negative_slope)
        check_stored_process_group(process_group)
        super().__init__(num_groups, num_channels, eps, affine, device, dtype)
        self.activation, self.negative_slope = asked
        self.process_group = process_group
        if not bias:  # nn.GroupNorm lacks this argument in the older releases that we support
            self.register_parameter("bias", None)

    def reset_parameters(self) -> None:
        if self.weight is not None:
            nn.init.ones_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(
        self,
        input: Tensor,
        # TorchScript cannot compile keyword-only arguments, nor torch.fx 2.7 print "| None".
        add: Optional[Tensor] = None,  # noqa: UP045
        scale: Optional[Tensor] = None,  # noqa: UP045
        shift: Optional[Tensor] = None,  # noqa: UP045
        out_dtype: Optional[torch.dtype] = None,  # noqa: UP045
    ) -> Tensor:
        """See ``group_norm``."""
        return group_norm(
            input,
            self.num_groups,
            self.weight,
            self.bias,
            self.eps,
            activation=self.activation,
            negative_slope=self.negative_slope,
            add=add,
            scale=scale,
            shift=shift,
            out_dtype=out_dtype,
            process_group=self.process_group,
        )

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        if self.process_group is not None:
            state["process_group"] = _GroupInState(self.process_group)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if isinstance(held := state.get("process_group"), _GroupInState):
            self.process_group = held.group

    def __prepare_scriptable__(self) -> "GroupNorm":
        if self.process_group is not None:
            raise NotImplementedError("TorchScript cannot compile a GroupNorm with a process_group")
        return self

    def extra_repr(self) -> str:
        has_slope = DEFINITIONS[self.activation].has_negative_slope
        return (
            f"{self.num_groups}, {self.num_channels}, eps={self.eps}, affine={self.affine}, "
            f"bias={self.bias is not None}, activation={self.activation!r}"
        ) + (f", negative_slope={self.negative_slope}" if has_slope else "")


class GroupNormSiLU(GroupNorm):
    """``GroupNorm`` with ``activation="silu"``."""

    activation = "silu"  # pickles from version 0.1 have no attribute of their own

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
        process_group: "ProcessGroup | None" = None,
    ) -> None:
        super().__init__(
            *(num_groups, num_channels, eps, affine, device, dtype),
            bias=bias,
            activation="silu",
            process_group=process_group,
        )

    def forward(self, input: Tensor) -> Tensor:  # type: ignore[override]
        return group_norm(
            input,
            self.num_groups,
            self.weight,
            self.bias,
            self.eps,
            activation=self.activation,
            negative_slope=self.negative_slope,
            process_group=self.process_group,
        )
