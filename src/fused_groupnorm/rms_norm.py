"""The RMS norm over channels, which video VAEs such as Wan's use in place of GroupNorm."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .context import are_plain
from .functional import recorded, run
from .norm.execution.forms import run_form
from .norm.reference import positions
from .norm.sharding import distributed
from .norm.spec.activations import DEFAULT_NEGATIVE_SLOPE
from .norm.spec.form import CLAMPED_RMS, RMS, checked_form
from .norm.spec.operands import Operands


def channel_rms_norm(
    input: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-8,
    *,
    activation: str | None = None,
    negative_slope: float = DEFAULT_NEGATIVE_SLOPE,
    clamp: bool = False,
    add: Tensor | None = None,
    pad: Sequence[int] | None = None,
    pad_mode: str = "constant",
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """``activation(x / sqrt(mean(x², dim=1) + eps) * weight + bias)``, where ``x = input + add``.

    With ``clamp=True`` the norm is ``F.normalize(x, dim=1, eps=eps) * sqrt(C)`` instead, as in Wan,
    whose eps is 1e-12. The other arguments and the result are as in ``group_norm``.
    """
    operands, asked = Operands(input, weight, bias, add), (activation, negative_slope)
    if not isinstance(clamp, bool):
        raise TypeError(f"clamp must be True or False, but got {clamp!r}. eps is the least norm")
    if not are_plain(operands):
        options = {"eps": eps, "clamp": clamp, "pad": pad, "pad_mode": pad_mode}
        if proxy := recorded(channel_rms_norm, operands, asked, out_dtype=out_dtype, **options):
            return proxy[0]  # type: ignore[no-any-return]
    form = checked_form(pad, pad_mode, CLAMPED_RMS if clamp else RMS)
    if form.pad and distributed.has_dtensor(operands):
        distributed.refuse_padding(form)
    return run_form(run, operands, 1, eps, asked, out_dtype, form)[0]


channel_rms_norm.__prepare_scriptable__ = lambda: positions.standard_ops  # type: ignore[attr-defined]
