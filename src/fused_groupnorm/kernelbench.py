"""The module under the name and argument order that KernelBench uses."""

from .modules import GroupNormSiLU

__all__ = ["ModelNew"]


class ModelNew(GroupNormSiLU):
    """``GroupNormSiLU``, but the number of channels comes first."""

    def __init__(
        self, num_channels: int, num_groups: int, eps: float = 1e-5, affine: bool = True
    ) -> None:
        super().__init__(num_groups, num_channels, eps, affine)
