"""The names of PyTorch's dtypes in the kernels that compute in float."""

import torch

ELEMENTS = {torch.float16: "Half", torch.bfloat16: "BFloat16", torch.float32: "float"}
