"""Adapters for diffusers' blocks, which are recognised by name, without importing diffusers."""

import sys
from typing import Any

import torch
from torch import Tensor, nn

from ..compat import convolve
from ..quirks.source import fingerprint
from . import final_norm
from .adapter import Adapter, Pairs, one_of
from .guards import gets_kernels, is_plain, trust
from .layouts import keeps_channels_last
from .steps import (
    convolve_apart,
    convolve_for,
    does_nothing,
    fusable_activation,
    has_movable_bias,
    is_plain_convolution,
    is_plain_norm,
    norm_act,
)
from .swapping import is_swapped, stock_class

_CAUSAL_CONVOLUTION = "c4b164d501ef"
# The versions of ResnetBlock2D.forward differ only in whether they make the shortcut's input
# contiguous: in inference, and in training.
_RESNET_VERSIONS = {
    "c1476035b694": (False, False),
    "f8d16f338dad": (True, True),
    "d0531ea32148": (False, True),
}
_copies_for_shortcut: dict[type, tuple[bool, bool]] = {}


def _is_unwatched(block: Any) -> bool:
    """Whether only code that we know runs between the block's input and its final sum."""
    return (
        is_plain_norm(block.norm1)
        and is_plain_norm(block.norm2)
        and fusable_activation(block.nonlinearity) is not None
        and is_plain_convolution(block.conv1)
        and is_plain_convolution(block.conv2)
        and does_nothing(block.dropout)
    )


def _hides_layout(block: Any, input: Tensor) -> bool:
    """Whether the block may stay channels-last inside: its sum takes the input's layout anyway.

    Not with gradients, since those of the convolutions' weights would show it.
    """
    if input.is_contiguous() or torch.is_grad_enabled() or keeps_channels_last(block.norm1):
        return False
    return _is_unwatched(block)


def _shortcut_input(block: Any, input: Tensor) -> Tensor:
    in_inference, in_training = _copies_for_shortcut.get(stock_class(type(block)), (False, False))
    copies = in_training if block.training else in_inference
    return input.contiguous() if copies and not keeps_channels_last(block.norm1) else input


def _joined(block: Any, skip: Tensor, hidden: Tensor) -> Tensor:
    """Returns ``skip + hidden``, ordered for the wanted layout: a sum takes its first term's."""
    return hidden + skip if keeps_channels_last(block.norm1) else skip + hidden


def _second_norm(block: Any, hidden: Tensor, conv: Any, **options: Any) -> Any:
    """Runs the second norm, its activation and the dropout, and returns the input of ``conv``."""
    norm, activation, dropout = block.norm2, block.nonlinearity, block.dropout
    if does_nothing(dropout):
        return norm_act(norm, activation, hidden, consumer=conv, **options)
    return dropout(norm_act(norm, activation, hidden, consumer=None, **options))


def _second_half(block: Any, input: Tensor, hidden: Tensor, **options: Any) -> Any:
    """Runs the block from its second norm to the sum with its input."""
    conv, shortcut = block.conv2, block.conv_shortcut
    hidden = _second_norm(block, hidden, conv, **options)
    if shortcut is None:
        return _joined(block, input, conv(hidden))
    input = _shortcut_input(block, input)
    if has_movable_bias(shortcut) and has_movable_bias(conv):  # one pass for both biases
        hidden = convolve(conv, hidden, conv.bias + shortcut.bias)
        return _joined(block, convolve(shortcut, input, None), hidden)
    hidden = conv(hidden)
    return _joined(block, shortcut(input), hidden)


def _sum(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    if first is None or second is None:
        return second if first is None else first
    return first + second


def _projected(block: Any, temb: Tensor | None) -> Any:
    return block.time_emb_proj(temb if block.skip_time_act else block.nonlinearity(temb))


def _as_image(channels: Any) -> Any:
    return channels.view(*channels.shape, 1, 1)


def _resnet_2d(
    stock: Any, block: Any, input_tensor: Tensor, temb: Tensor | None, *args: Any, **kwargs: Any
) -> Any:
    mode = block.time_embedding_norm
    is_misused = args or kwargs or (temb is None and mode == "scale_shift")  # it warns or raises
    if is_misused or not gets_kernels(block, input_tensor):
        return stock(block, input_tensor, temb, *args, **kwargs)

    activation, conv, projection = block.nonlinearity, block.conv1, block.time_emb_proj
    resample = block.downsample if block.upsample is None else block.upsample
    consumer = conv if resample is None else None
    any_layout = resample is None and _hides_layout(block, input_tensor)
    hidden = norm_act(
        block.norm1, activation, input_tensor, consumer=consumer, any_layout=any_layout
    )
    if resample is not None:
        if block.upsample is not None and hidden.shape[0] >= 64:
            # diffusers keeps large batches away from PyTorch's channels-last upsampling.
            input_tensor, hidden = input_tensor.contiguous(), hidden.contiguous()
        input_tensor, hidden = resample(input_tensor), resample(hidden)
    embedding: Any = temb
    scale = shift = None
    if mode == "default" and projection is not None:
        # The usual block. Summing before shaping spares autograd two nodes, and UNets wait for it.
        hidden, bias = convolve_apart(block.norm2, conv, hidden)
        add = _as_image(_sum(bias, _projected(block, temb)))
    else:
        hidden, add = convolve_for(block.norm2, conv, hidden)
        if projection is not None:
            embedding = _as_image(_projected(block, temb))
        if mode == "scale_shift":
            scale, shift = embedding.chunk(2, dim=1)
        elif mode == "default":
            add = _sum(add, embedding)

    terms = {"add": add, "scale": scale, "shift": shift}
    output = _second_half(block, input_tensor, hidden, any_layout=any_layout, **terms)
    return output if block.output_scale_factor == 1 else output / block.output_scale_factor


def _decoder_level(stock: Any, level: Any, hidden_states: Tensor, temb: Any = None) -> Any:
    """Runs a VAE's resnets. Each defers its last biases to the next, and the last adds them all."""
    resnets = list(level.resnets)
    if not (
        temb is None
        and gets_kernels(level, hidden_states)
        and all(_can_owe(block, index == 0) for index, block in enumerate(resnets))
    ):
        return stock(level, hidden_states, temb)
    stream, owed, any_layout = hidden_states, None, not torch.is_grad_enabled()
    for index, block in enumerate(resnets):
        conv, shortcut = block.conv2, block.conv_shortcut
        add = None if owed is None else owed.view(-1, 1, 1)
        hidden = norm_act(
            *(block.norm1, block.nonlinearity, stream),
            add=add,
            consumer=block.conv1,
            any_layout=any_layout,
        )
        hidden, add = convolve_for(block.norm2, block.conv1, hidden)
        hidden = _second_norm(block, hidden, conv, add=add, any_layout=any_layout)
        if shortcut is not None:
            stream = convolve(shortcut, _shortcut_input(block, stream), None)
            owed = shortcut.bias
        owed = _sum(owed, conv.bias)
        bias = owed if index == len(resnets) - 1 else None
        stream = _joined(block, stream, convolve(conv, hidden, bias))
    for upsampler in () if level.upsamplers is None else level.upsamplers:
        stream = upsampler(stream)
    return stream


def _can_owe(block: Any, is_first: bool) -> bool:
    """Whether this is a hook-free VAE resnet whose last biases can be deferred to the next."""
    return (
        type(block).__name__ == "ResnetBlock2D"
        and is_swapped(block)
        and is_plain(block)
        and _is_unwatched(block)
        and block.time_emb_proj is None
        and block.time_embedding_norm != "scale_shift"
        and block.upsample is None
        and block.downsample is None
        and block.output_scale_factor == 1
        and block.conv2.bias is not None
        and (block.conv_shortcut is None or (is_first and has_movable_bias(block.conv_shortcut)))
    )


def _temporal_resnet(stock: Any, block: Any, input_tensor: Tensor, temb: Tensor | None) -> Any:
    if not gets_kernels(block, input_tensor):
        return stock(block, input_tensor, temb)
    activation, conv, projection = block.nonlinearity, block.conv1, block.time_emb_proj
    any_layout = _hides_layout(block, input_tensor)
    hidden = norm_act(block.norm1, activation, input_tensor, consumer=conv, any_layout=any_layout)
    hidden, add = convolve_for(block.norm2, conv, hidden)
    if projection is not None:
        add = _sum(add, projection(activation(temb)).transpose(1, 2)[..., None, None])
    return _second_half(block, input_tensor, hidden, add=add, any_layout=any_layout)


def _hunyuan_resnet(stock: Any, block: Any, hidden_states: Tensor) -> Any:
    if not gets_kernels(block, hidden_states):
        return stock(block, hidden_states)
    input = hidden_states.contiguous()  # the layout that the causal padding works in
    first, second, shortcut = block.conv1, block.conv2, block.conv_shortcut
    conv = _padded_convolution(first)
    hidden, add = norm_act(block.norm1, block.nonlinearity, input, consumer=conv), None
    if conv is None:
        hidden = first(hidden)
    else:
        hidden = nn.functional.pad(hidden, first.time_causal_padding, first.pad_mode)
        hidden, add = convolve_for(block.norm2, conv, hidden)
    hidden = _second_norm(block, hidden, _padded_convolution(second), add=add)
    return second(hidden) + (input if shortcut is None else shortcut(input))


def _padded_convolution(module: Any) -> Any:
    """The convolution in a HunyuanVideoCausalConv3d, if that is sure to do nothing but pad."""
    return module.conv if hasattr(module, "time_causal_padding") and is_plain(module) else None


def _tokens_to_image(
    stock: Any,
    block: Any,
    hidden_states: Tensor,
    residual: Tensor,
    batch_size: int,
    height: int,
    width: int,
    inner_dim: int,
) -> Any:
    """Runs the end of a Transformer2DModel without stock's copy out of channels-last."""
    is_last = keeps_channels_last(block.norm) and gets_kernels(block, residual)
    if not is_last or residual.stride(1) != 1:
        return stock(block, hidden_states, residual, batch_size, height, width, inner_dim)
    is_linear = block.use_linear_projection
    tokens = block.proj_out(hidden_states) if is_linear else hidden_states
    image = tokens.reshape(batch_size, height, width, inner_dim).movedim(3, 1)
    return residual + (image if is_linear else block.proj_out(image))


def _resnet_pairs(block: Any) -> Pairs:
    return [(block.norm1, block.nonlinearity), (block.norm2, block.nonlinearity)]


_ADAPTERS = {
    "ResnetBlock2D": Adapter(_resnet_2d, one_of(*_RESNET_VERSIONS), _resnet_pairs),
    "TemporalResnetBlock": Adapter(_temporal_resnet, one_of("7ff68d8266bb"), _resnet_pairs),
    "HunyuanVideoResnetBlockCausal3D": Adapter(
        _hunyuan_resnet, one_of("ef0c7ed91825"), _resnet_pairs
    ),
    "UpDecoderBlock2D": Adapter(_decoder_level, one_of("55301d64c3ff"), lambda level: []),
    "Transformer2DModel": Adapter(
        _tokens_to_image,
        one_of("482eceaf9360"),
        lambda block: [],
        method="_get_output_for_continuous_inputs",
    ),
}


def adapter_for(cls: Any) -> Adapter | None:
    if (
        cls.__name__ == "ResnetBlock2D"
        and (version := fingerprint(cls.forward)) in _RESNET_VERSIONS
    ):
        _copies_for_shortcut[cls] = _RESNET_VERSIONS[version]
    if cls.__name__ == "HunyuanVideoResnetBlockCausal3D":
        conv = getattr(sys.modules[cls.__module__], "HunyuanVideoCausalConv3d", None)
        if conv is not None and fingerprint(conv.forward) == _CAUSAL_CONVOLUTION:
            trust(conv, calls=[(nn.functional, "pad")])
    return _ADAPTERS.get(cls.__name__, final_norm.ADAPTER if final_norm.builds_one(cls) else None)


def token_norm(module: nn.Module) -> nn.Module | None:
    """Returns a diffusers attention layer's norm, which gets transposed tokens, or else None."""
    cls = type(module)
    is_attention = cls.__name__ == "Attention" and cls.__module__.startswith("diffusers.")
    return getattr(module, "group_norm", None) if is_attention else None
