"""Only `compat` uses PyTorch's private names, or asks for its version."""

import ast
from pathlib import Path

import pytest
import torch
from torch import nn

from fused_groupnorm import compat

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
    in_compat = {file for file in files if file.split("/")[0] == "compat"}
    assert in_compat
    assert {file: found[file] for file in files - in_compat} == {}


@pytest.mark.parametrize(
    ("version", "is_before"),
    [
        ("2.14.1+cu130", True),
        ("2.15.0.dev20261201+cu130", False),
        ("2.15.0a0", False),
        ("2.15.0", False),
    ],
)
def test_nightly_counts_as_its_release(monkeypatch, version, is_before):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
    assert compat._is_before("2.15") == is_before
