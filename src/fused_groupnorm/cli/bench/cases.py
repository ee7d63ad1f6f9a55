"""The benchmark's cases: a shape, a number of groups, a dtype and a layout each."""

import csv
import math
from dataclasses import dataclass
from importlib import resources

import torch
from torch import Tensor

from ...norm.launching.signature import Signature
from ...norm.planner.problem import MAX_CHANNELS, MAX_ELEMENTS, Problem, round_up
from ...norm.spec.activations import Activation
from ...norm.spec.operands import Operands, given

LAYOUTS = ("contiguous", "channels_last")
DTYPES = ("float16", "bfloat16", "float32", "float64")
QUICK = ("ref-b1", "sd15-top", "vae-mid")
QUICK_WITHOUT_GPU = ("ref-b1", "sd15-low")

_ALLOCATOR_ALIGNMENT = 512


@dataclass(frozen=True)
class Case:
    name: str
    shape: tuple[int, ...]
    groups: int
    dtype: str
    layout: str

    @property
    def torch_dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.dtype)
        return dtype

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.torch_dtype.itemsize

    def random_input(self, device: torch.device) -> Tensor:
        memory_format = torch.contiguous_format
        if self.layout == "channels_last":
            memory_format = torch.channels_last if len(self.shape) == 4 else torch.channels_last_3d
        return torch.empty(
            self.shape, dtype=self.torch_dtype, device=device, memory_format=memory_format
        ).normal_()

    def random_inputs(self, count: int, device: torch.device) -> list[Tensor]:
        """Returns ``count`` inputs, aligned like separate tensors but drawn at once for speed."""
        strides = self.random_input(torch.device("meta")).stride()
        pitch = round_up(self.bytes, _ALLOCATOR_ALIGNMENT) // self.torch_dtype.itemsize
        memory = torch.randn(count * pitch, dtype=self.torch_dtype, device=device)
        return [t.detach() for t in memory.as_strided((count, *self.shape), (pitch, *strides))]

    def random_affine(self, device: torch.device) -> Tensor:
        return torch.randn(self.shape[1], dtype=self.torch_dtype, device=device)

    def problem(self, backward: bool) -> Problem:
        """What the planner is given for one pass."""
        meta = torch.device("meta")
        affine = self.random_affine(meta)
        operands = Operands(self.random_input(meta), affine, affine)
        call = Signature(operands, self.groups, Activation("silu"), self.torch_dtype)
        return call.problem_for(0, frozenset(given(operands)) if backward else None)


def parse_shape(text: str) -> tuple[int, ...]:
    sizes = text.replace(",", "x").split("x")
    if len(sizes) < 2 or not all(size.isdecimal() and int(size) > 0 for size in sizes):
        raise ValueError(f"{text!r} is not two or more positive sizes, such as 2x320x64x64")
    shape = tuple(map(int, sizes))
    if math.prod(shape) > MAX_ELEMENTS or shape[1] > MAX_CHANNELS:
        raise ValueError(
            f"{text!r} is too large: the limits are {MAX_ELEMENTS} elements and "
            f"{MAX_CHANNELS} channels"
        )
    return shape


def layouts_of(shape: tuple[int, ...]) -> tuple[str, ...]:
    return LAYOUTS if len(shape) in (4, 5) else LAYOUTS[:1]


def scorecard() -> list[Case]:
    """Returns the cases of scorecard.csv, whose shapes come from real models."""
    layouts = dict(zip(("first", "last"), LAYOUTS, strict=True))
    return [
        Case(
            row["name"], parse_shape(row["shape"]), int(row["groups"]), row["dtype"], layouts[word]
        )
        for row in _rows("scorecard.csv")
        for word in row["layouts"].split()
    ]


def model_shapes() -> list[tuple[tuple[int, ...], int]]:
    """Returns (shape, groups) pairs from real models. InstanceNorm has a group per channel."""
    return [(parse_shape(row["shape"]), int(row["groups"])) for row in _rows("model_shapes.csv")]


def _rows(name: str) -> list[dict[str, str]]:
    text = (resources.files(__package__) / name).read_text(encoding="utf-8")
    return list(csv.DictReader(text.splitlines()))
