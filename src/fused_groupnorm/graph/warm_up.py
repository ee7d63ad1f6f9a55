"""Compiles a graph's kernels in parallel, before a new size would compile them one by one."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node, map_arg

from ..attention.launch import launch_for
from ..convolution.launch import launches
from ..jit import devices
from ..jit.kernel import KernelLaunch
from ..jit.limits import DeviceLimits
from ..jit.precompile import load_kernels
from ..norm.launching import launcher
from ..norm.launching.signature import Signature
from ..norm.planner.problem import Problem
from ..norm.spec.activations import Activation
from ..norm.spec.form import kernels_can_pad
from ..norm.spec.layout import kernels_take_terms
from ..norm.spec.operands import Operands
from .analysis.calls import NORM, name_of
from .analysis.norm_call import NormCall
from .analysis.values import known, value_of
from .foresight import Foresight, Resize, Shape, traced_number
from .ops import attention_ops, chained_ops, norm_ops
from .ops.orders import channels_last, strides_in
from .ops.routes import Route
from .program import Program
from .repairs import graph_modules

_MOST_REMEMBERED = 1024  # sizes, for each graph
_RESIZERS_REMEMBERED = 16
_OTHERS_WITH_KERNELS = chained_ops.convolution, attention_ops.wide_attention


class Shapes:
    """Works out a graph's shapes for the sizes of any call. It reads the graph before rewriting."""

    def __init__(self, module: GraphModule) -> None:
        self.resizer = functools.lru_cache(_RESIZERS_REMEMBERED)(self._resizer)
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

    def _resizer(self, free_sizes: Shape | None) -> Resize:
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
        self._nodes = [
            (node, node in program.channels_last)
            for program in programs
            for node in program.graph.nodes
            if (name_of(node) == NORM or node.target in _OTHERS_WITH_KERNELS)
            and devices.is_usable(known(node).device)
        ]

    def compile_as_traced(self) -> None:
        compile_kernels(self._nodes, self._shapes.resizer(None))

    def ahead_of(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        """The graph's function, which now compiles what each new size needs before it runs."""

        def compile_and_run(*arguments: Any) -> Any:
            if (sizes := self._shapes.free_sizes(arguments)) not in self._seen:
                if len(self._seen) >= _MOST_REMEMBERED:
                    self._seen.clear()
                self._seen.add(sizes)
                compile_kernels(self._nodes, self._shapes.resizer(sizes))
            return forward(*arguments)

        return compile_and_run if self._nodes else forward


def compile_kernels(nodes: list[tuple[Node, bool]], resize: Resize) -> None:
    """Each node comes with whether it runs in channels-last."""
    for device in {known(node).device for node, _ in nodes}:
        with contextlib.suppress(RuntimeError):
            gpu = devices.open_device(device)
            own = [pair for pair in nodes if known(pair[0]).device == device]
            load_kernels(_launches(own, resize, gpu.limits), gpu)


def _launches(
    nodes: list[tuple[Node, bool]], resize: Resize, limits: DeviceLimits
) -> Iterator[KernelLaunch]:
    foresight = Foresight([n for n, _ in nodes if n.target is chained_ops.convolution], resize)
    for conv, taken in foresight.convolutions().items():  # first, since they take longest
        yield from launches(taken.plan, known(conv).dtype)
    problems: set[Problem] = set()
    for node, is_channels_last in nodes:
        if node.target is attention_ops.wide_attention:
            yield launch_for(known(node).dtype)
        elif node.target is not chained_ops.convolution:
            with contextlib.suppress(RuntimeError, ValueError):
                problems.update(_problems(node, is_channels_last, resize, foresight))
    for problem in problems:
        yield from launcher.first_launches(problem, limits)


def _problems(
    norm: Node, is_channels_last: bool, resize: Resize, foresight: Foresight
) -> list[Problem]:
    options: dict[str, Any] = dict(map_arg(norm.kwargs, traced_number))
    if foresight.route(norm) is not Route.ALONE or "term_upsampling" in options:
        return []
    if foresight.is_given_sum(norm) and "residual" in options:
        options |= {"residual": None, "add": None}
    if foresight.leaves_padding(norm):
        options |= {"pad": (), "front": None}
    asked: Any = NormCall(**options)
    given = asked.tensors()
    tensors = {name: _stand_in(node, is_channels_last, resize) for name, node in given.items()}
    front = tensors.pop("front", None)
    operands, form = norm_ops.kernel_arguments(
        Operands(**tensors), asked.kind, asked.length, asked.pad, asked.pad_mode, front
    )
    if asked.kept_frames and (asked.pad or asked.kept_frames < operands.input.shape[2]):
        form = norm_ops.form_that_keeps(form)
    if not (kernels_take_terms(operands) and kernels_can_pad(form, operands.input.shape)):
        return []
    groups = asked.num_groups or operands.input.shape[1]
    call = Signature(operands, groups, Activation(asked.activation), asked.out_dtype, form)
    needs = frozenset(name for name in tensors if known(given[name]).requires_grad)
    forward = call.problem_for(0, None)
    if asked.returns_sum and not asked.residual:  # backward is as if it had had one
        term = asked.summed_term and _stand_in(asked.summed_term, False, resize)
        operands = operands._replace(residual=operands.input, add=term)
        call = Signature(operands, groups, Activation(asked.activation), asked.out_dtype, form)
        needs |= {"add"} if asked.summed_term else set()
    return (
        [forward, call.backward_problem(0, needs)]
        if needs and known(norm).requires_grad
        else [forward]
    )


def _stand_in(node: Node, is_channels_last: bool, resize: Resize) -> Tensor:
    value = known(node)
    order = value.order or tuple(range(value.rank))
    if is_channels_last and value.rank > 3:
        order = channels_last(value.rank)
    shape = resize(value.shape)
    return torch.empty_strided(shape, strides_in(order, shape), dtype=value.dtype, device="meta")
