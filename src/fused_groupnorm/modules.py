"""The module forms."""

import torch
from torch import Tensor, nn

from .activations import check_activation
from .functional import group_norm


class GroupNorm(nn.GroupNorm):
    """``nn.GroupNorm``, with its arguments and state dict, followed by an optional activation."""

    __constants__ = [*nn.GroupNorm.__constants__, "activation"]  # noqa: RUF012
    activation: str | None = None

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
    ) -> None:
        check_activation(activation)
        super().__init__(num_groups, num_channels, eps, affine, device, dtype)
        self.activation = activation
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
        add: Tensor | None = None,  # not keyword-only, which TorchScript cannot compile
        scale: Tensor | None = None,
        shift: Tensor | None = None,
        out_dtype: torch.dtype | None = None,
    ) -> Tensor:
        """See ``group_norm``."""
        return group_norm(
            input,
            self.num_groups,
            self.weight,
            self.bias,
            self.eps,
            activation=self.activation,
            add=add,
            scale=scale,
            shift=shift,
            out_dtype=out_dtype,
        )

    def extra_repr(self) -> str:
        return (
            f"{self.num_groups}, {self.num_channels}, eps={self.eps}, affine={self.affine}, "
            f"bias={self.bias is not None}, activation={self.activation!r}"
        )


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
    ) -> None:
        super().__init__(
            num_groups, num_channels, eps, affine, device, dtype, bias=bias, activation="silu"
        )

    def forward(self, input: Tensor) -> Tensor:  # type: ignore[override]
        return group_norm(
            input, self.num_groups, self.weight, self.bias, self.eps, activation=self.activation
        )
