"""Bad arguments raise before any launch; a kernel that cannot be had falls back."""

import warnings

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from fused_groupnorm import explain, group_norm_silu
from fused_groupnorm.jit import devices
from fused_groupnorm.jit.errors import KernelError

from checks import check, make, trainable, unfused

BAD_CALLS = {
    "rank": (lambda x, w: (x[0, 0], 1), "dimensions for input tensor but received 1"),
    "zero groups": (lambda x, w: (x, 0), "num_groups.* 0"),
    "negative groups": (lambda x, w: (x, -2), "num_groups.* -2"),
    "float groups": (lambda x, w: (x, 2.0), r"num_groups.* 2\.0"),
    "bool groups": (lambda x, w: (x, True), "num_groups.* True"),
    "indivisible": (lambda x, w: (x, 3), r"\[2, 8, 6\] and num_groups=3"),
    "short weight": (lambda x, w: (x, 2, w[1:]), r"weight of shape \[7\]"),
    "matrix bias": (lambda x, w: (x, 2, w, w[:, None]), r"bias of shape \[8, 1\]"),
    "weight dtype": (lambda x, w: (x, 2, w.double()), "weight.*float64"),
    "half weight": (lambda x, w: (x, 2, w.half()), "weight.*float16"),
    "weight device": (lambda x, w: (x, 2, w.to("meta")), "weight is on meta"),
    "list weight": (lambda x, w: (x, 2, [1.0] * 8), "weight.*list"),
    "integers": (lambda x, w: (x.long(), 2), "input.*int64"),
    "complex": (lambda x, w: (x.cfloat(), 2), "input.*complex64"),
    "sparse": (lambda x, w: (x.to_sparse(), 2), "input.*sparse_coo"),
    "compressed": (lambda x, w: (x[0].to_sparse_csr(), 2), "input.*sparse_csr"),
    "single value": (lambda x, w: (x[:1, :, :1], 8), r"\[1, 8, 1\].*num_groups=8"),
    "eps": (lambda x, w: (x, 2, w, w, None), "eps.*None"),
}


@pytest.mark.filterwarnings("ignore:Sparse CSR")
@pytest.mark.parametrize("function", [group_norm_silu, explain])
@pytest.mark.parametrize("name", BAD_CALLS)
def test_bad_argument_raises_what_pytorch_raises(device, launches, function, name):
    input, weight, _ = make((2, 8, 6), device)
    for groups in (1, 2):  # their cached signatures must not let a bad call through
        group_norm_silu(input, groups)
        group_norm_silu(input, groups, weight, weight)
    launches.clear()
    arguments, message = BAD_CALLS[name]
    with pytest.raises(Exception, match=r".") as theirs:
        F.group_norm(*arguments(input, weight))
    with pytest.raises(theirs.type, match=message):
        function(*arguments(input, weight))
    assert not launches


@pytest.mark.parametrize("out_dtype", [torch.int32, "float32", []], ids=str)
def test_bad_out_dtype(device, out_dtype):
    with pytest.raises(TypeError, match="out_dtype"):
        group_norm_silu(torch.randn(2, 8, 6, device=device), 2, out_dtype=out_dtype)


@pytest.mark.parametrize("shape", [(1, 2**31, 2), (2**20, 2, 2**20)], ids=str)
def test_size_past_the_limit_is_refused_before_any_allocation(device, shape):
    with pytest.raises(RuntimeError, match=rf"at most.*\[{shape[0]}, {shape[1]},"):
        group_norm_silu(torch.ones((), device=device).expand(shape), 2)
    check(torch.randn(2, 8, 6, device=device), 2)


def test_numpy_numbers_are_accepted(device):
    input = torch.randn(2, 8, 6, device=device)
    output = group_norm_silu(input, numpy.int64(2), eps=numpy.float32(0.5))
    assert torch.equal(output, group_norm_silu(input, 2, eps=0.5))


def break_kernels(monkeypatch):
    def open_device(_):
        raise KernelError("NVRTC is missing. Install it")

    monkeypatch.setattr(devices, "open_device", open_device)


def test_missing_kernel_warns_once_and_falls_back(device, layout, monkeypatch):
    break_kernels(monkeypatch)
    monkeypatch.delenv("FUSED_GROUPNORM_STRICT")
    input, weight, bias = make((2, 8, 6, 6), device, layout=layout)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for groups in (2, 2, 4):
            check(input, groups, weight, bias)
    assert ["NVRTC is missing. Install it" in str(w.message) for w in caught].count(True) == 1
    assert explain(input, 2).path == explain(input, 2, weight, bias).path == "pytorch"
    assert "NVRTC is missing" in str(explain(input, 2, weight, bias))


@pytest.mark.filterwarnings("ignore:fused_groupnorm is using")
def test_first_call_to_fall_back_is_like_any_other(device, monkeypatch):
    def checkpointed(*arguments, **keywords):
        output = checkpoint(group_norm_silu, *arguments, **keywords, use_reentrant=False)
        return output.neg_().neg_()

    break_kernels(monkeypatch)
    monkeypatch.delenv("FUSED_GROUPNORM_STRICT")
    input, weight, bias = make((2, 8, 6, 6), device, layout="channels_last")
    check(input, 2, weight, bias, function=checkpointed)


def test_missing_kernel_raises_when_strict(device, monkeypatch):
    break_kernels(monkeypatch)
    with pytest.raises(RuntimeError, match="NVRTC is missing"):
        group_norm_silu(torch.randn(2, 8, 6, device=device), 2)


@pytest.mark.filterwarnings("ignore:fused_groupnorm is using")
def test_backward_kernel_can_follow_a_forward_that_fell_back(device, launches, monkeypatch):
    monkeypatch.delenv("FUSED_GROUPNORM_STRICT")
    (input,) = trainable(torch.randn(2, 8, 6, device=device) + 3)
    with monkeypatch.context() as patch:
        break_kernels(patch)
        output = group_norm_silu(input, 2)
    gradients = [torch.autograd.grad(y.sum(), input) for y in (output, unfused(input, 2))]
    torch.testing.assert_close(*gradients)
    assert [plan.problem.backward for plan in launches] == [True]
