"""Imports and includes point one way: down through the layers."""

import ast
import importlib.util
import re
import sys
from pathlib import Path

import pytest

PACKAGE = "fused_groupnorm"
SOURCE = Path(__file__).parents[1] / "src" / PACKAGE
KERNELS = SOURCE / "kernels"

# Top first. A layer may use itself and those after it.
LAYERS = [
    "__main__",
    "cli",
    "__init__",
    "comfyui",
    "profiling",
    "integrations",
    "kernelbench",
    "modules",
    "explanation",
    "tiles",
    "tuning",
    "rms_norm",
    "functional",
    "sharding",
    "execution",
    "runtime",
    "planner",
    "reference",
    "spec",
    "compat",
]
ENTRY_KERNELS = ""  # they lie in no folder
KERNEL_LAYERS = [ENTRY_KERNELS, "passes", "reduce", "memory", "common", "generated"]


def layer_of(path):
    return path.relative_to(SOURCE).parts[0].removesuffix(".py")


def imported_names(text, package):
    """In full, and from anywhere in the text: `from . import b` in `a` gives `a.b`."""
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
            for name in node.args[:1]:
                if isinstance(name, ast.Constant):
                    yield importlib.util.resolve_name(name.value, package)


def imports_of(layer):
    """Each file of the layer, with each name that it imports."""
    return [
        (path.relative_to(SOURCE).as_posix(), name)
        for path in sorted(SOURCE.rglob("*.py"))
        if layer_of(path) == layer
        for name in imported_names(
            path.read_text(encoding="utf-8"), ".".join(path.parent.relative_to(SOURCE.parent).parts)
        )
    ]


def layer_named(name):
    """None for what is not ours."""
    package, *rest = name.split(".")
    if package != PACKAGE:
        return None
    return rest[0] if rest and rest[0] in LAYERS else "__init__"


@pytest.mark.parametrize(
    ("text", "layer"),
    [
        ("def f():\n    from ..cli.bench import report", "cli"),
        ("from .. import modules", "modules"),
        ("from .. import fuse", "__init__"),
        ("from . import modules", "runtime"),
        ("import fused_groupnorm", "__init__"),
        ("import fused_groupnorm.tiles as t", "tiles"),
        ("importlib.import_module('..tiles', __package__)", "tiles"),
        ("from torch.nn import functional", None),
    ],
)
def test_every_form_of_import_is_seen(text, layer):
    assert [layer_named(name) for name in imported_names(text, f"{PACKAGE}.runtime")] == [layer]


def test_every_module_is_in_a_layer():
    assert {layer_of(path) for path in SOURCE.rglob("*.py")} == set(LAYERS)


@pytest.mark.parametrize("layer", LAYERS[1:])
def test_layer_imports_nothing_from_above(layer):
    above = LAYERS[: LAYERS.index(layer)]
    assert [(file, name) for file, name in imports_of(layer) if layer_named(name) in above] == []


def test_planner_imports_only_itself_and_the_standard_library():
    others = {name for _, name in imports_of("planner") if layer_named(name) != "planner"}
    assert {name for name in others if name.split(".")[0] not in sys.stdlib_module_names} == set()


def kernel_layer_of(header):
    return header.rpartition("/")[0]


def headers():
    return [path.relative_to(KERNELS).as_posix() for path in sorted(KERNELS.rglob("*.cuh"))]


def test_every_header_is_in_a_layer():
    assert set(map(kernel_layer_of, headers())) == set(KERNEL_LAYERS) - {"generated"}


@pytest.mark.parametrize("layer", KERNEL_LAYERS[:-1], ids=lambda layer: layer or "entry")
def test_kernel_layer_includes_nothing_from_above(layer):
    allowed = KERNEL_LAYERS[KERNEL_LAYERS.index(layer) :]
    includes = [
        (header, name)
        for header in headers()
        if kernel_layer_of(header) == layer
        for name in re.findall(
            r'#\s*include\s*["<](.+?)[">]', (KERNELS / header).read_text("utf-8")
        )
    ]
    assert includes
    assert [pair for pair in includes if kernel_layer_of(pair[1]) not in allowed] == []
