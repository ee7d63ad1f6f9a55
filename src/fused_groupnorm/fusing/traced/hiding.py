"""Keeps the inside of some modules out of their caller's graph, which calls them as one op.

- A *block* is a module that the model repeats, with nothing to fuse: most of a UNet's trace would
  go into its transformer blocks. Blocks that are built alike share a graph of their own.
  ComfyUI's take options that may hold any code. They are hidden however few they are.
- An *adapter* is a LoRA layer. It runs as stock code, so no guard depends on its names or strength.

The caller's graph is made for a predicted result, and for a module that does nothing but compute
it. Each call checks both. If either fails, the graph is undone and traced with that class shown.
"""

import collections
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node

from ... import compat, quirks
from ...graph.analysis.calls import is_size_query, name_of, operands_of
from ...graph.analysis.memory import Memory, is_opaque
from ...graph.analysis.values import known, value_of, value_of_example
from ...graph.lay_out.tested_ops import RESULT_IS_CONTIGUOUS
from ...graph.ops.orders import channels_last
from ...norm.spec.layout import CHANNELS_LAST
from . import rollback

Path = tuple[str, ...]

_FEWEST_REPEATS = 4
_FEWEST_PARTS = 8  # a graph's call costs as much as the Python of a few modules
_LAYERS_TO_FUSE = nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.ConvTranspose3d


class CannotHideError(Exception):
    """Its arguments are the classes whose code the caller's graph has to contain."""


class Survey:
    """Sorts the modules below one that is traced."""

    def __init__(self, root: nn.Module, shown: frozenset[type], hides_blocks: bool) -> None:
        self._root, self._shown = root, shown
        parts = list(_walk(root, quirks.is_adapter))
        counts = collections.Counter(type(module) for _, module in parts if hides_blocks)
        self._repeated = {cls for cls, count in counts.items() if count >= _FEWEST_REPEATS}
        self._repeated |= {type(m) for _, m in parts if hides_blocks and quirks.takes_options(m)}
        self._paths = {module: path for path, module in parts}
        self._blocks = {
            module for _, module in _walk(root, self._is_block) if self._is_block(module)
        }

    def may_hide(self, module: nn.Module) -> bool:
        is_inside = module is not self._root and module in self._paths
        return is_inside and (
            module in self._blocks
            or (quirks.is_adapter(module) and type(module) not in self._shown)
        )

    def structure(self) -> int:
        """A hash of the layers that a graph stands for. Modules built alike share graphs."""
        described: list[object] = [self._shown]
        for _, module in _walk(self._root, self._ends_structure):
            described.append(type(module))
            own = () if self._ends_structure(module) else module.parameters(recurse=False)
            if quirks.fetches_weights(module):  # wherever they rest, and in any dtype
                described += [p.shape for p in own]
            else:
                described += [(p.shape, p.stride(), p.dtype, p.device) for p in own]
        return hash(tuple(described))

    def path_to(self, module: nn.Module, source: str, variable: str) -> Path | None:
        """The names that lead to the module, if the traced code is known to follow the same."""
        path = self._paths[module]
        return path if compat.path_in(source, variable) == path else None

    def _ends_structure(self, module: nn.Module) -> bool:
        return module is not self._root and (quirks.is_adapter(module) or module in self._blocks)

    def _is_block(self, module: nn.Module) -> bool:
        if (
            module is self._root
            or type(module) not in self._repeated
            or type(module) in self._shown
        ):
            return False
        if type(module).forward is nn.Module.forward or quirks.is_adapter(module):
            return False
        parts = [part for _, part in _walk(module, quirks.is_adapter)]
        has_layers = any(isinstance(part, _LAYERS_TO_FUSE) for part in module.modules())
        return len(parts) >= _FEWEST_PARTS and not (has_layers or quirks.norm_modules(parts))


def classes_in(root: nn.Module, hidden: set[nn.Module]) -> set[type]:
    """Those whose code a graph of the root may stand for."""
    return {type(module) for _, module in _walk(root, hidden.__contains__)}


def _walk(
    root: nn.Module, is_leaf: Callable[[nn.Module], bool]
) -> Iterator[tuple[Path, nn.Module]]:
    seen = {root}
    stack: list[tuple[Path, nn.Module]] = [((), root)]
    while stack:
        path, module = stack.pop()
        yield path, module
        for name, child in () if is_leaf(module) else module.named_children():
            if child not in seen:
                seen.add(child)
                stack.append(((*path, name), child))


class Prediction(NamedTuple):
    """A hidden module's result, for any size of its first argument."""

    shape_for: Callable[[Sequence[int]], tuple[int, ...]]
    dtype: torch.dtype
    memory_format: torch.memory_format
    requires_grad: bool

    def example(self, input: Tensor) -> Tensor:
        options: dict[str, Any] = {"dtype": self.dtype, "device": input.device}
        result = torch.empty(
            self.shape_for(input.shape), **options, memory_format=self.memory_format
        )
        if self.requires_grad:  # and is no leaf
            return result.requires_grad_().clone()
        return result

    def fits(self, result: Any, input: Tensor) -> bool:
        return (
            type(result) is Tensor
            and result.shape == self.shape_for(input.shape)
            and result.dtype == self.dtype
            and result.requires_grad == self.requires_grad
            and result.is_contiguous(memory_format=self.memory_format)
            and result.device == input.device
        )


def predict(module: nn.Module, input: Tensor) -> Prediction | None:
    """None where no guess is likely to be right."""
    value = value_of_example(input)
    if not (value and value.is_float):
        return None
    if not quirks.is_adapter(module):  # a transformer block keeps the shape of its tokens
        is_likely = value.rank == 3 and not torch.is_grad_enabled()
        return Prediction(tuple, value.dtype, torch.contiguous_format, False) if is_likely else None
    layer, device = quirks.adapted_layer(module), value.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else value.dtype
    trains = value.requires_grad or any(p.requires_grad for p in module.parameters())
    trains = trains and torch.is_grad_enabled()
    if isinstance(layer, nn.Linear):
        shape_for = functools.partial(_projected_shape, layer.out_features)
        return Prediction(shape_for, dtype, torch.contiguous_format, trains)
    if isinstance(layer.padding, str) or value.rank != layer.weight.dim():
        return None
    geometry = (*zip(layer.kernel_size, layer.stride, layer.padding, layer.dilation, strict=True),)
    memory_format = torch.contiguous_format
    if value.rank in CHANNELS_LAST:
        order, weight = channels_last(value.rank), value_of_example(layer.weight.data)
        if value.order == order or (weight and weight.order == order):
            memory_format = CHANNELS_LAST[value.rank]
    shape_for = functools.partial(_convolved_shape, layer.out_channels, geometry)
    return Prediction(shape_for, dtype, memory_format, trains)


def _projected_shape(features: int, shape: Sequence[int]) -> tuple[int, ...]:
    return *shape[:-1], features


def _convolved_shape(channels: int, geometry: Any, shape: Sequence[int]) -> tuple[int, ...]:
    sizes = (
        (size + 2 * padding - dilation * (taps - 1) - 1) // stride + 1
        for size, (taps, stride, padding, dilation) in zip(shape[2:], geometry, strict=True)
    )
    return shape[0], channels, *sizes


def is_transposed(input: Tensor) -> bool:
    value = value_of_example(input)
    return bool(value and value.order and not value.is_dense_in(tuple(range(value.rank))))


def ignores_layout(input: Node) -> bool:
    """Whether nothing that a graph computes takes its strides from this input."""

    def resets(user: Node) -> bool:
        first = next(iter(operands_of(user, "add")), None)  # a sum has its first operand's layout
        if first is not input and (other := value_of(first)):
            return other.shape == known(user).shape and other.order == tuple(range(other.rank))
        return name_of(user) in RESULT_IS_CONTIGUOUS or is_size_query(user)

    return all(map(resets, input.users))


def only_computes(module: GraphModule) -> bool:
    """Whether a block's graph leaves its inputs as they are, and returns one new tensor."""
    memory, inputs = Memory(module.graph), set(module.graph.find_nodes(op="placeholder"))
    ends = [node for node in module.graph.nodes if is_opaque(node)]
    outputs = module.graph.output_node().all_input_nodes
    ends += outputs
    is_shared = any(memory.roots(end) & inputs for end in ends)
    return len(outputs) == 1 and not (is_shared or rollback.written_inputs(module))
