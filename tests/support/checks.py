"""Compares a call with PyTorch in float64, by the limits of docs/accuracy.md."""

import contextlib
import functools

import torch
import torch.nn.functional as F

from fused_groupnorm import add_group_norm, channel_rms_norm, group_norm, group_norm_silu
from fused_groupnorm.functional import run
from fused_groupnorm.norm.execution.forms import run_form
from fused_groupnorm.norm.spec.form import CLAMPED_RMS, RMS, Form
from fused_groupnorm.norm.spec.operands import Operands

HAS_TORCHSCRIPT = hasattr(torch.jit, "script")  # PyTorch 2.16 has no script, trace or load
FULL = "of the input's shape and layout"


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


def operands(device, layout="contiguous", dtype=torch.float32, shape=(3, 32, 9, 11), **others):
    """By name. Each of the others is given by its shape, or by FULL."""
    tensors = dict(
        zip(("input", "weight", "bias"), make(shape, device, dtype, layout), strict=True)
    )
    for name, size in others.items():
        tensor = torch.randn(shape if size is FULL else size).to(device, dtype)
        tensors[name] = in_layout(tensor, layout) if size is FULL else tensor
    return tensors


def trainable(*tensors):
    return [None if t is None else t.detach().requires_grad_() for t in tensors]


@contextlib.contextmanager
def poisoned_memory():
    """Deterministic mode fills every new tensor with NaN, or for scratch bytes with 255."""
    torch.use_deterministic_algorithms(True, warn_only=True)  # some of PyTorch pads with atomics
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
    "elu": F.elu,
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
    ours = functools.partial(function, num_groups=num_groups)
    stock = functools.partial(unfused_general, num_groups=num_groups)
    return check_against(ours, stock, activation, frozen=frozen, out_dtype=out_dtype, **tensors)


def check_against(
    function,
    stock,
    activation,
    *,
    frozen=(),
    out_dtype=None,
    pad=None,
    pad_mode="constant",
    **tensors,
):
    """`stock` is `function` without its padding and its residual, which this supplies."""
    tensors = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    options = {"out_dtype": out_dtype} if out_dtype else {}
    options |= {"pad": pad, "pad_mode": pad_mode} if pad else {}

    def outputs_of(function, activation=activation, dtype=None):
        given = {name: t.detach().to(dtype or t.dtype) for name, t in tensors.items()}
        wanted = {name: t.requires_grad_() for name, t in given.items() if name not in frozen}
        outputs = function(activation=activation, **given)
        outputs = outputs if "residual" in tensors else [outputs]
        return dict(zip(("output", "sum"), outputs, strict=False)), wanted

    def oracle(input, residual=None, **rest):
        if residual is not None:
            total = input + residual + rest.pop("add", 0)
            input = total + (ours["sum"].to(total.dtype) - total).detach()  # rounded as ours is
        output = stock(input=input, **rest)
        if pad:
            output = F.pad(output, (*pad, *[0] * (2 * output.dim() - 4 - len(pad))), pad_mode)
        return output if residual is None else (output, total)

    def with_gradients(outputs, wanted):
        given = [incoming[name].to(output.dtype) for name, output in outputs.items()]
        pairs = [(y, dy) for y, dy in zip(outputs.values(), given, strict=True) if y.requires_grad]
        ends, seeds = zip(*pairs, strict=True)
        gradients = torch.autograd.grad(ends, list(wanted.values()), seeds)
        detached = {name: output.detach() for name, output in outputs.items()}
        return detached | dict(zip(wanted, gradients, strict=True))

    before = {name: tensor.clone() for name, tensor in tensors.items()}
    with poisoned_memory():
        ours, wanted = outputs_of(functools.partial(function, **options))
    z = outputs_of(oracle, None, torch.float64)[0]["output"].detach()
    incoming = {
        name: torch.randn_like(z if name == "output" else y).to(y.dtype) for name, y in ours.items()
    }
    for kink in KINKS.get(activation, ()):
        incoming["output"][(z - kink).abs() < 1e-3] = 0  # where a rounding decides the slope
    with poisoned_memory():
        ours = with_gradients(ours, wanted)
    assert all(map(torch.equal, tensors.values(), before.values())), "an input was written to"

    exact, pytorch = (
        with_gradients(*outputs_of(oracle, dtype=d)) for d in (torch.float64, torch.float32)
    )
    normalised = torch.result_type(tensors["input"], tensors.get("residual", tensors["input"]))
    dtypes = {"output": out_dtype or normalised, "sum": normalised}
    for name, value in ours.items():
        dtype = dtypes.get(name) or tensors[name].dtype
        assert (value.shape, value.dtype) == (exact[name].shape, dtype)
        assert_accurate(name, value, exact[name], pytorch[name])
    return ours


def check_neighbours(num_groups, activation, *, function=None, **keywords):
    """`check_general` for a call that may have a residual or padding."""
    function = function or (add_group_norm if "residual" in keywords else group_norm)
    ours = functools.partial(function, num_groups=num_groups)
    stock = functools.partial(unfused_general, num_groups=num_groups)
    return check_against(ours, stock, activation, **keywords)


def unfused_rms(input, weight=None, bias=None, eps=1e-8, *, activation=None, clamp=False, add=0):
    x = input + add
    if clamp:
        z = F.normalize(x, dim=1, eps=eps) * x.shape[1] ** 0.5
    else:
        z = x / (x.square().mean(1, keepdim=True) + eps).sqrt()
    by_channel = -1, *[1] * (x.dim() - 2)
    z = z if weight is None else z * weight.view(by_channel)
    return ACTIVATIONS[activation](z if bias is None else z + bias.view(by_channel))


def add_rms_norm(
    input,
    residual,
    weight=None,
    bias=None,
    eps=1e-8,
    *,
    activation=None,
    clamp=False,
    add=None,
    pad=(),
    pad_mode="constant",
    out_dtype=None,
):
    """What the graph pass calls. It is not public."""
    operands = Operands(input, weight, bias, add, residual=residual)
    form = Form(pad, pad_mode, CLAMPED_RMS if clamp else RMS)
    return run_form(run, operands, 1, eps, (activation, 0.01), out_dtype, form)


def check_rms(activation, *, eps=1e-8, clamp=False, function=None, **keywords):
    function = function or (add_rms_norm if "residual" in keywords else channel_rms_norm)
    ours, stock = (functools.partial(f, eps=eps, clamp=clamp) for f in (function, unfused_rms))
    return check_against(ours, stock, activation, **keywords)
