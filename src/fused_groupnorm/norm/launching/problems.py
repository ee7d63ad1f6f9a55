"""Describes a call's tensors to the planner."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..planner.problem import (
    ABSENT,
    MAX_CHANNELS,
    MAX_ELEMENTS,
    NO_PADDING,
    Border,
    Norm,
    Padding,
    Problem,
    Streams,
)
from ..spec.activations import DEFINITIONS, Activation
from ..spec.form import UNSET, Form
from .family import Family
from .streams import SCALARS

_BORDERS = {
    UNSET: Border.UNSET,
    "constant": Border.ZEROS,
    "replicate": Border.REPLICATE,
    "reflect": Border.REFLECT,
}


def forward_problem(
    input: Tensor,
    memory_format: torch.memory_format,
    families: Mapping[str, Family],
    streams: Streams,
    num_groups: int,
    activation: Activation,
    out_dtype: torch.dtype,
    form: Form,
) -> Problem:
    if input.shape[1] > MAX_CHANNELS or input.numel() > MAX_ELEMENTS:
        raise RuntimeError(
            f"Expected input to have at most {MAX_CHANNELS} channels and {MAX_ELEMENTS} "
            f"elements, but got shape {list(input.shape)}"
        )
    family_types: dict[str, Any] = {
        name: SCALARS[family.dtype] if family.is_compiled_in else ABSENT
        for name, family in families.items()
    }
    has_slope = "slope" in families["modulation"].names
    spatial = math.prod(input.shape[2:])
    is_padded = any(form.pad) or form.pad_mode == UNSET  # only padded stores can keep frames
    return Problem(
        samples=input.shape[0],
        channels=input.shape[1],
        spatial=spatial,
        groups=num_groups,
        # Without a spatial extent the layouts are the same, and this one has vectors.
        channels_last=memory_format != torch.contiguous_format or spatial == 1,
        input=SCALARS[input.dtype],
        result=SCALARS[out_dtype],
        activation="PReLU" if has_slope else DEFINITIONS[activation.name].struct,
        streams=streams,
        padding=padding_of(form, input.shape) if is_padded else NO_PADDING,
        norm=Norm[form.norm.upper()],
        **family_types,
    )


def padding_of(form: Form, shape: Sequence[int]) -> Padding:
    sizes: Any = (1, 1, *shape[2:])[-3:]
    return Padding(_BORDERS[form.pad_mode], sizes, tuple(form.margins(5)[-3:]))
