"""Layers whose weights a manager lends for one op, by ComfyUI's protocol."""

import torch
import torch.nn.functional as F
from torch import nn

lent = []  # the layers whose weights are out


def cast_bias_weight(
    layer, input=None, dtype=None, device=None, bias_dtype=None, offloadable=False
):
    assert not lent
    lent.append(layer)
    torch.compiler.disable(id)(layer)  # as a call through ctypes would, this breaks a graph
    dtype = dtype or input.dtype
    weight, bias = (each.to(dtype, copy=True) for each in (layer.weight, layer.bias))
    for patch in layer.weight_function:
        weight = patch(weight)
    return weight, bias, "a receipt"


def uncast_bias_weight(layer, weight, bias, receipt):
    if receipt is not None:
        lent.remove(layer)
        weight.fill_(torch.nan)
        bias.fill_(torch.nan)


class Managed:
    comfy_cast_weights, weight_function, bias_function = True, (), ()

    def forward(self, input):
        weight, bias, receipt = cast_bias_weight(self, input, offloadable=True)
        result = self.op(input, weight, bias)
        uncast_bias_weight(self, weight, bias, receipt)
        return result


class Conv2d(Managed, nn.Conv2d):
    def op(self, input, weight, bias):
        return F.conv2d(input, weight, bias, padding=weight.shape[-1] // 2)


class GroupNorm(Managed, nn.GroupNorm):
    def op(self, input, weight, bias):
        return F.group_norm(input, self.num_groups, weight, bias)
