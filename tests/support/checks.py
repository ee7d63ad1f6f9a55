"""Compares a call with PyTorch in float64, by the limits of docs/accuracy.md."""

import contextlib
import functools

import torch
import torch.nn.functional as F

from fused_groupnorm import group_norm, group_norm_silu

HAS_TORCHSCRIPT = hasattr(torch.jit, "script")  # PyTorch 2.16 has no script, trace or load


def scripted_if_possible(module):
    return [torch.jit.script(module)] if HAS_TORCHSCRIPT else []


def unfused(input, num_groups, weight=None, bias=None, eps=1e-5):
    if weight is None and bias is not None:
        weight = torch.ones_like(bias)
    return F.silu(F.group_norm(input.contiguous(), num_groups, weight, bias, eps))


def in_layout(tensor, layout):
    if layout == "contiguous":
        return tensor.contiguous()
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)


def make(shape, device, dtype=torch.float32, layout="contiguous", values=torch.randn):
    """An input, a weight and a bias."""
    input = in_layout(values(shape).to(device, dtype), layout)
    return input, *(torch.randn(shape[1]).to(device, dtype) for _ in range(2))


def trainable(*tensors):
    return [None if t is None else t.detach().requires_grad_() for t in tensors]


@contextlib.contextmanager
def poisoned_memory():
    """Deterministic mode fills every new tensor with NaN, or for scratch bytes with 255."""
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def results(function, input, num_groups, weight, bias, grad_output, dtype=None, **keywords):
    """The output, then the gradient of each tensor that is given."""
    x, w, b = trainable(
        *(t if t is None else t.to(dtype or t.dtype) for t in (input, weight, bias))
    )
    output = function(x, num_groups, w, b, **keywords)
    given = [t for t in (x, w, b) if t is not None]
    return output.detach(), *torch.autograd.grad(output, given, grad_output.to(output.dtype))


def assert_accurate(name, value, exact, pytorch):
    """`pytorch` is its own result in float32, or None to hold `value` to the fixed limits alone."""
    relative = 1e-12 if value.dtype == torch.float64 else 1e-6 if name == "output" else 1e-5
    error = (value - exact).abs()
    rounding = (exact.to(value.dtype) - exact).abs()
    allowed = torch.zeros_like(exact)
    if pytorch is not None and value.dtype != torch.float64:
        allowed = 2 * (pytorch - exact).abs().nan_to_num(0, 0)

    limit = max(relative * exact.norm(), allowed.norm(), 1.1 * rounding.norm())
    assert error.norm() <= limit, f"{name}: {error.norm() / exact.norm():.2e} relative error"
    slack = max(10 * relative * exact.abs().max(), 2 * allowed.max())
    excess = error - rounding - slack
    assert excess.max() <= 0, f"{name}: element {excess.argmax()} is {excess.max():.2e} too far off"


def check(
    input,
    num_groups,
    weight=None,
    bias=None,
    grad_output=None,
    *,
    eps=1e-5,
    out_dtype=None,
    function=group_norm_silu,
    beat_pytorch=False,
):
    """Checks the output and every gradient, and returns them."""
    if grad_output is None:
        grad_output = torch.randn_like(input).to(out_dtype or input.dtype)
    arguments = input, num_groups, weight, bias, grad_output
    tensors = [t for t in arguments if isinstance(t, torch.Tensor)]
    before = [t.clone() for t in tensors]
    keywords = {"eps": eps} if out_dtype is None else {"eps": eps, "out_dtype": out_dtype}
    with poisoned_memory():
        ours = results(function, *arguments, **keywords)
    assert all(map(torch.equal, tensors, before)), "an input was written to"
    assert [t.dtype for t in ours] == [grad_output.dtype] + [t.dtype for t in tensors[:-1]]

    if num_groups > 65535:  # more than PyTorch's CUDA backward can launch
        arguments = [a.cpu() if isinstance(a, torch.Tensor) else a for a in arguments]
    exact = results(unfused, *arguments, torch.float64, eps=eps)
    pytorch = results(unfused, *arguments, torch.float32, eps=eps)
    names = ["output", *(f"gradient {i}" for i in range(3))]
    for name, value, truth, theirs in zip(names, ours, exact, pytorch, strict=False):
        assert value.shape == truth.shape
        assert_accurate(name, value.to(truth.device), truth, None if beat_pytorch else theirs)
    return ours


ACTIVATIONS = {
    None: lambda z: z,
    "silu": F.silu,
    "relu": F.relu,
    "leaky_relu": F.leaky_relu,
    "gelu": F.gelu,
    "relu6": F.relu6,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "mish": F.mish,
}
KINKS = {"relu": [0], "leaky_relu": [0], "relu6": [0, 6]}


def unfused_general(
    input, num_groups, weight=None, bias=None, *, activation=None, add=0, scale=0, shift=0
):
    if weight is None and bias is not None:
        weight = torch.ones_like(bias)
    z = F.group_norm((input + add).contiguous(), num_groups, weight, bias)
    return ACTIVATIONS[activation](z * (1 + scale) + shift)


def check_general(
    num_groups, activation, *, frozen=(), out_dtype=None, function=group_norm, **tensors
):
    """`check` for `group_norm`, which takes its tensors by name. Returns the results by name."""
    tensors = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    exact_tensors = {name: tensor.double() for name, tensor in tensors.items()}
    z = unfused_general(num_groups=num_groups, **exact_tensors)
    grad_output = torch.randn_like(z).to(out_dtype or tensors["input"].dtype)
    for kink in KINKS.get(activation, ()):
        grad_output[(z - kink).abs() < 1e-3] = 0  # where a rounding decides the slope

    def run(function, dtype=None):
        given = {name: t.detach().to(dtype or t.dtype) for name, t in tensors.items()}
        wanted = {name: t.requires_grad_() for name, t in given.items() if name not in frozen}
        output = function(num_groups=num_groups, activation=activation, **given)
        gradients = torch.autograd.grad(output, list(wanted.values()), grad_output.to(output.dtype))
        return {"output": output.detach(), **dict(zip(wanted, gradients, strict=True))}

    with poisoned_memory():
        ours = run(functools.partial(function, out_dtype=out_dtype) if out_dtype else function)
    exact, pytorch = run(unfused_general, torch.float64), run(unfused_general, torch.float32)
    for name, value in ours.items():
        assert (value.shape, value.dtype) == (
            exact[name].shape,
            tensors.get(name, grad_output).dtype,
        )
        assert_accurate(name, value, exact[name], pytorch[name])
    return ours
