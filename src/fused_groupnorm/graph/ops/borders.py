"""Pads a tensor where it lies: the caller writes the interior, and the border follows from that."""

from torch import Tensor

from ...norm.spec.form import Form
from ...strided.launch import copy


def interior_of(whole: Tensor, form: Form) -> Tensor:
    for dim, (before, after) in enumerate(form.margins(whole.dim())):
        if before or after:
            whole = whole.narrow(dim, before, whole.shape[dim] - before - after)
    return whole


def fill_border(whole: Tensor, form: Form) -> Tensor:
    """Each dimension fills whole slabs, and so the corners of those before it."""
    for dim, (before, after) in enumerate(form.margins(whole.dim())):
        end = whole.shape[dim] - after
        for start, amount, edge, way in (0, before, before, 1), (end, after, end - 1, -1):
            if not amount:
                continue
            if form.pad_mode == "constant":
                whole.narrow(dim, start, amount).zero_()
            elif form.pad_mode == "replicate":
                copy(whole.narrow(dim, start, amount), whole.narrow(dim, edge, 1))
            elif form.pad_mode == "reflect":
                for step in range(way, way * (amount + 1), way):
                    copy(whole.select(dim, edge - step), whole.select(dim, edge + step))
    return whole
