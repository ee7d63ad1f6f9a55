"""Imports and includes point one way: down through the layers."""

import ast
import importlib.util
import re
import sys
from pathlib import Path

import pytest

PACKAGE = "fused_groupnorm"
SOURCE = Path(__file__).parents[1] / "src" / PACKAGE
KERNEL_FOLDERS = SOURCE / "norm" / "kernels", SOURCE / "jit" / "headers"

# Top first. A layer may use itself and those after it. A name with dots is a part of a package.
LAYERS = [
    *("__main__", "cli", "__init__", "comfyui", "profiling", "fusing", "integrations", "quirks"),
    *("graph.backend", "graph.outcomes", "graph.strips", "graph.warm_up", "graph.foresight"),
    *("graph.repairs", "graph.phases", "graph.checks", "graph.protect", "graph.lower"),
    *("graph.lay_out", "graph.absorb", "graph.find", "graph.clean", "graph.program"),
    *("graph.own_convolutions", "graph.targets", "graph.analysis", "graph.ops"),
    *("graph", "channels_last", "recomputation", "report"),
    *("kernelbench", "modules", "explanation", "tiles", "tuning", "rms_norm", "functional"),
    *(
        "convolution",
        "attention",
        "doubling",
        "norm.sharding",
        "norm.execution",
        "norm.launching",
        "strided",
        "norm.planner",
        "norm.reference",
    ),
    *("norm.spec", "norm", "jit", "context", "compat", "version"),
]
ENTRY_KERNELS = ""  # they lie in no folder
KERNEL_LAYERS = [ENTRY_KERNELS, "passes", "reduce", "memory", "base", "common", "generated"]


def layer_of(path):
    return layer_named(".".join(path.with_suffix("").relative_to(SOURCE.parent).parts))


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
    names = ".".join(rest[:2]), ".".join(rest[:1])
    return next((name for name in names if name in LAYERS), "__init__")


@pytest.mark.parametrize(
    ("text", "layer"),
    [
        ("def f():\n    from ..cli.bench import report", "cli"),
        ("from .. import modules", "modules"),
        ("from .. import fuse", "__init__"),
        ("from . import modules", "jit"),
        ("import fused_groupnorm", "__init__"),
        ("import fused_groupnorm.tiles as t", "tiles"),
        ("importlib.import_module('..tiles', __package__)", "tiles"),
        ("from torch.nn import functional", None),
    ],
)
def test_every_form_of_import_is_seen(text, layer):
    assert [layer_named(name) for name in imported_names(text, f"{PACKAGE}.jit")] == [layer]


def test_every_module_is_in_a_layer():
    assert {layer_of(path) for path in SOURCE.rglob("*.py")} == set(LAYERS)
    for package in ("__init__", "graph", "norm"):  # which would take in a module that is not listed
        assert [p.name for p in SOURCE.rglob("*.py") if layer_of(p) == package] == ["__init__.py"]


def test_only_fuse_and_unfuse_use_module_swapping():
    outside = [pair for layer in LAYERS if layer != "integrations" for pair in imports_of(layer)]
    assert [pair for pair in outside if layer_named(pair[1]) == "integrations"] == [
        ("fusing/fuse_and_unfuse.py", f"{PACKAGE}.integrations")
    ]


@pytest.mark.parametrize("layer", LAYERS[1:])
def test_layer_imports_nothing_from_above(layer):
    above = LAYERS[: LAYERS.index(layer)]
    assert [(file, name) for file, name in imports_of(layer) if layer_named(name) in above] == []


def test_planner_imports_only_itself_a_gpus_limits_and_the_standard_library():
    imports = [name for _, name in imports_of("norm.planner") if ".jit.limits." not in name]
    imports += [name for file, name in imports_of("jit") if file == "jit/limits.py"]
    others = {name for name in imports if layer_named(name) != "norm.planner"}
    assert {name for name in others if name.split(".")[0] not in sys.stdlib_module_names} == set()


def kernel_layer_of(header):
    return header.rpartition("/")[0]


def headers():
    return {
        path.relative_to(folder).as_posix(): path
        for folder in KERNEL_FOLDERS
        for path in folder.rglob("*.cuh")
    }


def test_every_header_is_in_a_layer():
    assert set(map(kernel_layer_of, headers())) == set(KERNEL_LAYERS) - {"generated"}


@pytest.mark.parametrize("layer", KERNEL_LAYERS[:-1], ids=lambda layer: layer or "entry")
def test_kernel_layer_includes_nothing_from_above(layer):
    allowed = KERNEL_LAYERS[KERNEL_LAYERS.index(layer) :]
    includes = [
        (header, name)
        for header in headers()
        if kernel_layer_of(header) == layer
        for name in re.findall(r'#\s*include\s*["<](.+?)[">]', headers()[header].read_text("utf-8"))
    ]
    assert includes
    assert [pair for pair in includes if kernel_layer_of(pair[1]) not in allowed] == []
