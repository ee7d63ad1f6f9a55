"""What an ``nn.Sequential`` becomes. Pickles name this class: do not move or rename it."""

from typing import Any

from torch import nn

from .adapter import Pairs
from .guards import activation_name, is_trusted
from .steps import convolve_for, does_nothing, is_plain_norm, norm_act


class Sequential(nn.Sequential):
    """Finds its neighbours anew in each call, so it may be sliced, indexed and edited."""

    _stock_class = nn.Sequential

    def forward(self, input: Any) -> Any:
        if not is_trusted(nn.Sequential):
            return nn.Sequential.forward(self, input)  # type: ignore[no-untyped-call]
        layers: list[Any] = [*self._modules.values(), None]
        index, bias = 0, None
        while index < len(layers) - 1:
            layer, following = layers[index], layers[index + 1]
            index += 1
            if is_plain_norm(layer):
                activation = following if activation_name(following) else None
                index += activation is not None
                while does_nothing(layers[index]):
                    index += 1
                input = norm_act(layer, activation, input, add=bias, consumer=layers[index])
                bias = None
            else:
                input, bias = convolve_for(following, layer, input)
        return input


def pairs(sequential: nn.Module) -> Pairs:
    layers: list[Any] = list(sequential._modules.values())
    return [
        (layer, following)
        for layer, following in zip(layers, [*layers[1:], None], strict=False)
        if isinstance(layer, nn.GroupNorm)
    ]
