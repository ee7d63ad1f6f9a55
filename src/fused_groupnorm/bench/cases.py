"""What is measured."""

import csv
import math
from dataclasses import dataclass
from importlib import resources

import torch
from torch import Tensor

LAYOUTS = ("contiguous", "channels_last")
DTYPES = ("float16", "bfloat16", "float32", "float64")
QUICK = ("ref-b1", "sd15-top", "vae-mid")
QUICK_WITHOUT_GPU = ("ref-b1", "sd15-low")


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

    def random_affine(self, device: torch.device) -> Tensor:
        return torch.randn(self.shape[1], dtype=self.torch_dtype, device=device)


def parse_shape(text: str) -> tuple[int, ...]:
    sizes = text.replace(",", "x").split("x")
    if len(sizes) < 2 or not all(size.isdecimal() and int(size) > 0 for size in sizes):
        raise ValueError(f"{text!r} is not two or more positive sizes, such as 2x320x64x64")
    return tuple(map(int, sizes))


def scorecard() -> list[Case]:
    """Shapes from real models."""
    text = (resources.files(__package__) / "scorecard.csv").read_text(encoding="utf-8")
    layouts = dict(zip(("first", "last"), LAYOUTS, strict=True))
    return [
        Case(
            row["name"], parse_shape(row["shape"]), int(row["groups"]), row["dtype"], layouts[word]
        )
        for row in csv.DictReader(text.splitlines())
        for word in row["layouts"].split()
    ]
