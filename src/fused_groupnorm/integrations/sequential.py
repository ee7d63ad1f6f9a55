"""What an ``nn.Sequential`` becomes. Pickles name this class: do not move or rename it."""

from typing import Any

from torch import nn

from ..recomputation import as_in_first_run
from .adapter import Pairs
from .guards import activation_name, is_trusted
from .norm import GroupNorm
from .steps import convolve_for, does_nothing, norm_act
from .swapping import Swapped


class Sequential(nn.Sequential, metaclass=Swapped):
    """Fuses norms with adjacent layers, found in each call, so that it may be sliced and edited."""

    _stock_class = nn.Sequential

    def forward(self, input: Any) -> Any:
        if not as_in_first_run(self, is_trusted(nn.Sequential)):
            return nn.Sequential.forward(self, input)  # type: ignore[no-untyped-call]
        layers: list[Any] = [*self, None]
        index, bias = 0, None
        while index < len(layers) - 1:
            layer, following = layers[index], layers[index + 1]
            index += 1
            if bias is not None or type(layer) is GroupNorm:
                activation = following if activation_name(following) else None
                index += activation is not None
                consumer = index
                while does_nothing(layers[consumer]):
                    consumer += 1
                input = norm_act(layer, activation, input, add=bias, consumer=layers[consumer])
                bias = None
            else:
                input, bias = convolve_for(following, layer, input)
        return input


def pairs(sequential: Any) -> Pairs:
    layers: list[Any] = list(sequential)
    return [
        (layer, following)
        for layer, following in zip(layers, [*layers[1:], None], strict=False)
        if isinstance(layer, nn.GroupNorm)
    ]
