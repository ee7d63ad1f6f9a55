"""Only compat.py uses PyTorch's private names, and the package works without any of them."""

import ast
import os
import subprocess
import sys
from pathlib import Path

import pytest
from torch import nn

TESTS = Path(__file__).parent
SOURCE = TESTS.parent / "src" / "fused_groupnorm"


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


MODULE_PRIVATES = set(filter(is_private, dir(nn.Conv2d(1, 1, 1))))


def torch_imports(tree):
    """Each import from PyTorch: its line, its full name, the name it binds, and what that means."""
    for node in ast.walk(tree):
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            if isinstance(node, ast.ImportFrom):
                full = f"{'.' * node.level}{node.module}.{alias.name}"
                bound, meaning = alias.asname or alias.name, full
            else:
                full = alias.name
                bound, meaning = (alias.asname, full) if alias.asname else ("torch", "torch")
            if full.split(".")[0] == "torch":
                yield node.lineno, full, bound, meaning


def full_name(node, meanings):
    """The parts of the name, such as torch, nn and Module, less any calls and subscripts."""
    match node:
        case ast.Name(id=name):
            return meanings.get(name, "?").split(".")
        case ast.Attribute(value=owner, attr=name):
            return [*full_name(owner, meanings), name]
        case ast.Call(ast.Name("getattr" | "hasattr"), [owner, ast.Constant(str(name)), *_]):
            return [*full_name(owner, meanings), name]
        case ast.Call(func=inner) | ast.Subscript(value=inner):
            return full_name(inner, meanings)
        case ast.Constant(str(text)):  # as for import_module, or for a look into __dict__
            return text.replace(":", ".").split(".")
    return ["?"]


def is_pytorchs_private(parts):
    return (parts[0] == "torch" and any(map(is_private, parts))) or parts[-1] in MODULE_PRIVATES


def lines_that_belong_in_compat(text):
    tree = ast.parse(text)
    imports = list(torch_imports(tree))
    meanings = {bound: meaning for _, _, bound, meaning in imports}
    lines = {line for line, full, _, _ in imports if is_pytorchs_private(full.split("."))}
    for node in ast.walk(tree):
        if is_pytorchs_private(full_name(node, meanings)):
            lines.add(node.lineno)
        if isinstance(node, ast.Compare) and any(
            full_name(part, meanings)[:2] == ["torch", "__version__"]
            or full_name(part, meanings) == ["torch", "version", "__version__"]
            for part in ast.walk(node)
        ):
            lines.add(node.lineno)
    return sorted(lines)


@pytest.mark.parametrize(
    "text",
    [
        "import torch._dynamo",
        "from torch import _C",
        "from torch.utils._pytree import tree_map",
        "import torch; torch._C.Graph",
        "import torch.nn.functional as F; F._pad",
        "from torch import nn; nn.modules.module._global_forward_hooks",
        "import torch; torch.empty(1)._base",
        "import torch; getattr(torch, '_C')",
        "import_module('torch._dynamo')",
        "model._modules",
        "self._conv_forward(input)",
        "vars(model)['_forward_hooks']",
        "import torch; torch.__version__ < '2.8'",
        "from torch import __version__ as v; parse(v) >= oldest",
    ],
)
def test_every_form_of_private_use_is_seen(text):
    assert lines_that_belong_in_compat(text) == [1]


def test_private_names_and_version_tests_are_all_in_compat():
    found = {
        path.relative_to(SOURCE).as_posix(): lines_that_belong_in_compat(path.read_text("utf-8"))
        for path in SOURCE.rglob("*.py")
    }
    files = {file for file, lines in found.items() if lines}
    in_compat = {file for file in files if file.split("/")[0] in ("compat.py", "compat")}
    assert in_compat
    assert {file: found[file] for file in files - in_compat} == {}


WITHOUT_PRIVATE_NAMES = """
import copy
from unittest import mock

import torch
from torch import nn
from torch.autograd import forward_ad

with mock.patch("pkgutil.resolve_name", side_effect=AttributeError) as resolve_name:
    from fused_groupnorm import compat, fuse, group_norm_silu
assert resolve_name.called and compat.empty_strided_cuda is None

from fused_groupnorm.runtime import devices, launch

from checks import check, make, unfused
from hardware import HAS_GPU, SMALL, TINY
from simt import Simulator

torch.manual_seed(0)
torch.set_num_threads(1)
device = "cuda" if HAS_GPU else "cpu"
if not HAS_GPU:
    simulator = Simulator(TINY, capacity=SMALL)
    devices.KERNEL_DEVICE_TYPES, devices.open_device = ("cpu",), lambda _: simulator

passes, run = [], launch.Launcher.run


def recording_run(self, *fields):
    passes.append("backward" if self.plan.problem.backward else "forward")
    run(self, *fields)


launch.Launcher.run = recording_run
input, weight, bias = make((2, 8, 4, 4), device)
for _ in range(2):  # the second call is looked up
    check(input, 2, weight, bias)
assert passes == ["forward", "backward"] * 2, passes

stack = torch.randn(3, *input.shape, device=device)


def grad(f):
    return torch.func.grad(lambda x: (f(x) * stack[0]).sum())(input)


def vmap(f):
    return torch.func.vmap(f)(stack)


def forward_mode(f):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(f(forward_ad.make_dual(input, stack[0]))))


def batched_gradients(f):
    x = input.clone().requires_grad_()
    return torch.autograd.grad(f(x), x, stack, is_grads_batched=True)


for transform in (grad, vmap, forward_mode, batched_gradients):
    torch.testing.assert_close(
        transform(lambda x: group_norm_silu(x, 2, weight, bias)),
        transform(lambda x: unfused(x, 2, weight, bias)),
        rtol=1e-4,
        atol=1e-4,
        msg=lambda message: f"{transform.__name__}: {message}",
    )

torch.backends.cudnn.allow_tf32 = False
stock = nn.Sequential(nn.Conv2d(8, 8, 1), nn.GroupNorm(2, 8), nn.SiLU()).to(device)
model = copy.deepcopy(stock)
fuse(model)
assert type(model) is not nn.Sequential
torch.testing.assert_close(model(input), stock(input))
for place, layer in enumerate(model):
    seen = []
    with layer.register_forward_hook(lambda _, inputs, output: seen.append(output)):
        torch.testing.assert_close(model(input), stock(input))
    torch.testing.assert_close(seen, [stock[: place + 1](input)])
"""


def test_all_works_where_pytorch_has_none_of_the_private_names():
    path = os.pathsep.join(filter(None, [str(TESTS / "support"), os.environ.get("PYTHONPATH")]))
    result = subprocess.run(
        [sys.executable, "-c", WITHOUT_PRIVATE_NAMES],
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
