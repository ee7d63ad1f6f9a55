"""Compiles a graph's kernels in parallel, before a new size would compile them one by one."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node, map_arg

from ..jit import devices
from ..norm.launching import launcher
from ..norm.launching.signature import Signature
from ..norm.planner.problem import Problem
from ..norm.spec.activations import Activation
from ..norm.spec.form import NO_NORM, kernels_can_pad
from ..norm.spec.layout import kernels_take_terms
from ..norm.spec.operands import Operands
from .analysis.calls import NORM, SUM, name_of
from .analysis.norm_call import NormCall
from .analysis.values import known, value_of
from .ops import norm_ops
from .ops.orders import channels_last, strides_in
from .program import Program
from .repairs import graph_modules

_MOST_REMEMBERED = 1024  # sizes, for each graph

Shape = tuple[int, ...]
Resize = Callable[[Shape], Shape]  # from a shape that the rewrites saw


class Shapes:
    """Works out a graph's shapes for the sizes of any call. It reads the graph before rewriting."""

    def __init__(self, module: GraphModule) -> None:
        self._formulas: dict[Shape, tuple[Any, ...]] = {}
        self._inputs: dict[Any, tuple[int, int]] = {}  # each symbol's input, and its dimension
        for node in (node for graph in graph_modules(module) for node in graph.graph.nodes):
            if (value := value_of(node)) and not value.is_static and "example_value" in node.meta:
                sizes = node.meta["example_value"].shape
                self._formulas.setdefault(value.shape, tuple(sizes))
        for place, input in enumerate(module.graph.find_nodes(op="placeholder")):
            for dim, size in enumerate(
                input.meta["example_value"].shape if value_of(input) else ()
            ):
                if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
                    self._inputs.setdefault(size.node.expr, (place, dim))

    def free_sizes(self, arguments: Sequence[Any]) -> Shape:
        return tuple([arguments[place].shape[dim] for place, dim in self._inputs.values()])

    def resizer(self, free_sizes: Shape | None) -> Resize:
        """None stands for the sizes of the call that was traced."""
        values = dict(zip(self._inputs, free_sizes or (), strict=False))

        def size_of(size: Any) -> int:
            if isinstance(size, int):
                return size
            new = size.node.expr.subs(values)
            return int(new if new.is_number else size.node.hint)

        return functools.cache(
            lambda shape: tuple(map(size_of, self._formulas.get(shape) or shape))
        )


class Kernels:
    """Those of one graph. A wrong guess costs only time."""

    def __init__(self, programs: list[Program], shapes: Shapes) -> None:
        self._shapes, self._seen = shapes, set[Shape]()
        self._norms = [
            (norm, norm in program.channels_last)
            for program in programs
            for norm in program.nodes(NORM, SUM)
            if devices.is_usable(known(norm).device)
        ]

    def compile_as_traced(self) -> None:
        compile_kernels(self._norms, self._shapes.resizer(None))

    def ahead_of(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        """The graph's function, which now compiles what each new size needs before it runs."""

        def compile_and_run(*arguments: Any) -> Any:
            if (sizes := self._shapes.free_sizes(arguments)) not in self._seen:
                if len(self._seen) >= _MOST_REMEMBERED:
                    self._seen.clear()
                self._seen.add(sizes)
                compile_kernels(self._norms, self._shapes.resizer(sizes))
            return forward(*arguments)

        return compile_and_run if self._norms else forward


def compile_kernels(norms: list[tuple[Node, bool]], resize: Resize) -> None:
    """Each norm comes with whether it runs in channels-last."""
    problems: dict[torch.device, set[Problem]] = {}
    for norm, is_channels_last in norms:
        with contextlib.suppress(RuntimeError, ValueError):
            found = _problems(norm, is_channels_last, resize)
            problems.setdefault(known(norm).device, set()).update(found)
    for device, of_device in problems.items():
        with contextlib.suppress(RuntimeError):
            launcher.precompile(of_device, devices.open_device(device))


def _problems(norm: Node, is_channels_last: bool, resize: Resize) -> list[Problem]:
    options: dict[str, Any] = dict(map_arg(norm.kwargs, _traced_number))
    if name_of(norm) == SUM:
        options |= {"kind": NO_NORM, "num_groups": 1, "eps": 0.0, "out_dtype": known(norm).dtype}
    asked: Any = NormCall(**options)
    given = asked.tensors()
    tensors = {name: _stand_in(node, is_channels_last, resize) for name, node in given.items()}
    if name_of(norm) == SUM and tensors["input"].numel() < norm_ops.FEWEST_TO_SUM:
        return []
    front = tensors.pop("front", None)
    operands, form = norm_ops.kernel_arguments(
        Operands(**tensors), asked.kind, asked.length, asked.pad, asked.pad_mode, front
    )
    if not (kernels_take_terms(operands) and kernels_can_pad(form, operands.input.shape)):
        return []
    groups = asked.num_groups or operands.input.shape[1]
    call = Signature(operands, groups, Activation(asked.activation), asked.out_dtype, form)
    needs = frozenset(name for name in tensors if known(given[name]).requires_grad)
    backward = [call.backward_problem(0, needs)] if needs and known(norm).requires_grad else []
    return [call.problem_for(0, None), *backward]


def _traced_number(node: Node) -> Any:
    """The number that a symbolic argument was in the call that was traced."""
    example = node.meta.get("example_value")
    if isinstance(example, torch.SymInt | torch.SymFloat):
        hint: Any = example.node.hint or 0
        return int(hint) if isinstance(example, torch.SymInt) else float(hint)
    return example if isinstance(example, int | float) else node


def _stand_in(node: Node, is_channels_last: bool, resize: Resize) -> Tensor:
    value = known(node)
    order = value.order or tuple(range(value.rank))
    if is_channels_last and value.rank > 3:
        order = channels_last(value.rank)
    shape = resize(value.shape)
    return torch.empty_strided(shape, strides_in(order, shape), dtype=value.dtype, device="meta")
