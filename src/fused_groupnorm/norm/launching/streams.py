"""How the kernels read the operands that are as large as the input, and write their gradients."""

import torch

from ..planner.problem import BFLOAT16, DOUBLE, FLOAT, HALF, NO_STREAMS, Streams
from ..spec.layout import spatial_terms
from ..spec.operands import Needs, Operands

SCALARS = {
    torch.float16: HALF,
    torch.bfloat16: BFLOAT16,
    torch.float32: FLOAT,
    torch.float64: DOUBLE,
}
STREAM_OF = {
    "residual": "residual",
    "add": "residual",
    "scale": "full_scale",
    "factor": "full_scale",
    "shift": "full_shift",
}


class FullSizeOperands:
    """A call's residual and full-size terms. ``kernels_take_terms`` must hold for the call."""

    def __init__(self, operands: Operands) -> None:
        self.names = spatial_terms(operands) + ["residual"] * (operands.residual is not None)
        self._input_dtype = operands.input.dtype
        self._dtypes = {name: getattr(operands, name).dtype for name in self.names}
        self.forward_streams = NO_STREAMS
        if self.names:
            self.forward_streams = Streams(
                **{STREAM_OF[name]: SCALARS[dtype] for name, dtype in self._dtypes.items()},
                rounds_sum="residual" in self.names,
                full_scale_is_factor="factor" in self.names,
            )

    def field_of(self, operand: str) -> str:
        """The field of ``Tensors`` that has this operand's address."""
        return STREAM_OF[operand] if operand in self.names else operand

    def written_gradients(
        self, needs: Needs, other_dtype: torch.dtype | None
    ) -> dict[str, torch.dtype]:
        """Returns the dtype of each full-size gradient that is written besides the input's.

        An add of the input's dtype shares its gradient. ``other_dtype`` is that of ``Summed``.
        """
        dtypes = self._dtypes | ({} if other_dtype is None else {"residual": other_dtype})
        return {
            name: dtype
            for name, dtype in dtypes.items()
            if name in needs and (name, dtype) != ("add", self._input_dtype)
        }

    def backward_streams(
        self,
        needs: Needs,
        other_dtype: torch.dtype | None = None,
        sum_gradient_dtype: torch.dtype | None = None,
    ) -> Streams:
        streams = self.forward_streams
        if sum_gradient_dtype is not None:
            streams = streams._replace(sum_gradient=SCALARS[sum_gradient_dtype])
        for name, dtype in self.written_gradients(needs, other_dtype).items():
            if STREAM_OF[name] == "residual":
                streams = streams._replace(residual_gradient=SCALARS[dtype])
        return streams
