"""Runs a schedule."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from ...convolution.operands import GroupNorm, Load, Store
from ...norm.execution.spatial_terms import run_with_any_terms
from ...norm.reference import shards
from ...norm.sharding.shard import ShardCall
from ...norm.spec.activations import Activation
from ...norm.spec.operands import NAMES, Operands
from ..analysis.norm_call import NormCall
from ..analysis.values import known
from ..ops import attention_ops
from ..ops.chained_ops import activation_of
from ..ops.orders import channels_last, strides_in
from .budget import Budget
from .chunks import Chunks
from .examples import call
from .fused_strips import Fused, norm_on_load
from .host_memory import Pool, holds_any
from .locality import is_group_norm
from .schedule import Rows, Schedule, Step, is_number
from .words import copy_in_words

_MOST_UNMERGED = 16  # strips' moments, which each block of the norm's kernel would merge anew


class Run:
    """One call. ``results`` are examples of the outputs, with the strides that they must have."""

    def __init__(
        self, schedule: Schedule, budget: Budget, results: Sequence[Any], pool: Pool
    ) -> None:
        self._schedule, self._budget, self._pool = schedule, budget, pool
        outputs: Any = schedule.output.args[0]
        self._results = dict(zip(outputs, results, strict=True))
        self._values: dict[Node, Any] = {}  # whole ones
        self._chunks = Chunks(pool)
        self._moments: dict[Node, Tensor] = {}  # by norm, as [strips, N, groups, 4]
        self._loaded_norms: dict[Node, GroupNorm] = {}
        self._strip: dict[Rows, Tensor] = {}

    def run(self, arguments: Sequence[Any], on_progress: Callable[[float], None]) -> Any:
        """``on_progress`` gets the share of a step that was just done."""
        schedule = self._schedule
        inputs = schedule.output.graph.find_nodes(op="placeholder")
        self._values = dict(zip(inputs, arguments, strict=True))
        try:
            for place, step in enumerate(schedule.steps[:-1]):
                if step.is_sweep:
                    self._sweep(place, step, on_progress)
                else:
                    self._make_room(place, {})
                    self._values[step.node] = self._whole(place, step.node)
                for node in (step.node, *step.reads):
                    if schedule.last_step.get(node, 0) <= place:
                        self._values.pop(node, None)
                        self._chunks.drop(node)
            self._make_room(len(schedule.steps) - 1, {})
            return map_arg(schedule.output.args[0], self._result)
        finally:  # a traceback would hold all this
            for held in (
                self._values,
                self._chunks,
                self._moments,
                self._loaded_norms,
                self._strip,
            ):
                held.clear()
            del self._pool, self._chunks

    def _value(self, node: Node) -> Any:
        example = self._schedule.examples[node]
        return example if is_number(example) else self._values[node]

    def _result(self, node: Node) -> Any:
        value, wanted = self._value(node), self._results[node]
        if not isinstance(value, Tensor) or value.stride() == wanted.stride():
            return value
        return value.new_empty_strided(wanted.shape, wanted.stride()).copy_(value)

    def _whole(self, place: int, node: Node) -> Any:
        args, kwargs = map_arg((node.args, node.kwargs), self._value)
        if node.target is attention_ops.wide_attention:
            kwargs = {**kwargs, "spare_bytes": self._budget.spare[place]}
        return call(node, args, kwargs)

    def _make_room(self, place: int, first_rows: dict[Node, int]) -> None:
        """``first_rows`` says where the sweep now is in each of the tensors that it reads."""

        def next_read(node: Node, end: int) -> int:
            steps = self._schedule.steps
            start = place + (end <= first_rows.get(node, 0))
            return next((i for i in range(start, len(steps)) if node in steps[i].reads), len(steps))

        self._chunks.shrink_to(self._budget.left_to_chunks[place], next_read)

    def _sweep(self, place: int, step: Step, on_progress: Callable[[float], None]) -> None:
        schedule, node, height = self._schedule, step.node, self._budget.heights[place]
        is_local = node in schedule.local
        dim = schedule.local[node if is_local else step.norms[0]].dim
        rows, moments = schedule.examples[node].shape[dim], {n: list[Tensor]() for n in step.norms}
        for start in range(0, rows, height):
            end = min(start + height, rows)
            self._advance(place, schedule.first_rows(node, start, end) if is_local else {})
            if node in schedule.whole and not start:
                self._values[node] = self._new_whole(node)
            target = (
                self._values[node].narrow(dim, start, end - start)
                if node in schedule.whole
                else None
            )
            if schedule.writes_in_place(node, height):
                strip = self._compute(node, start, end, dim, target)
                target = None
            else:
                strip = (self._compute if is_local else self._rows)(node, start, end, dim)
            self._strip.clear()
            for norm, found in moments.items():
                groups = self._groups(norm)
                found.append(
                    ShardCall(Operands(strip), groups, Activation(), strip.dtype).moments()
                )
            if target is not None:
                copy_in_words(target, strip)
            elif node in schedule.chunked:
                self._chunks.add(node, dim, start, end, strip)
            del strip, target
            on_progress((end - start) / rows)
        for norm, found in moments.items():
            stack = torch.stack(found)
            self._moments[norm] = (
                shards.merged(stack)[None] if len(found) > _MOST_UNMERGED else stack
            )

    def _advance(self, place: int, first_rows: dict[Node, int]) -> None:
        for source, first in first_rows.items():
            if self._schedule.last_step.get(source) == place:
                self._chunks.drop(source, first)
        self._make_room(place, first_rows)

    def _new_whole(self, node: Node) -> Tensor:
        if node in self._schedule.overwrites:
            return self._values[self._schedule.overwrites[node]]  # type: ignore[no-any-return]
        example = self._schedule.examples[node]
        shape, dtype = example.shape, example.dtype
        order = known(node).order or tuple(range(len(shape)))  # stock's, for an op that runs whole
        if node in self._schedule.buffers and len(shape) in (4, 5):
            order = channels_last(len(shape))
        strides = strides_in(order, shape)
        strides = self._results[node].stride() if node in self._results else strides
        if node in self._budget.on_host:
            return self._pool.empty(shape, dtype).as_strided(shape, strides).detach()
        return torch.empty_strided(shape, strides, dtype=dtype, device=example.device)

    def _rows(self, node: Node, start: int, end: int, dim: int) -> Tensor:
        if (node, start, end) not in self._strip:
            if node in self._schedule.chunked:
                rows = self._chunks.read(node, start, end)
            elif not self._schedule.is_kept(node):
                rows = self._compute(node, start, end, dim)
            else:
                rows = self._values[node].narrow(dim, start, end - start)
                if holds_any([rows]):  # an op might read it in small pieces, or more than once
                    rows = copy_in_words(torch.empty_like(rows), rows)
            self._strip[node, start, end] = rows
        return self._strip[node, start, end]

    def _compute(
        self, node: Node, start: int, end: int, dim: int, target: Tensor | None = None
    ) -> Tensor:
        schedule = self._schedule
        needed = schedule.inputs_for(node, start, end)
        strips = [self._rows(*rows, own_dim) for rows, own_dim in needed]
        if fused := schedule.fused.get(node):
            store = Store(residual=strips[1] if fused.residual else None, target=target)
            return self._convolve(fused, start, end, strips[0], store)
        given = {rows[0]: strip for (rows, _), strip in zip(needed, strips, strict=True)}
        args, kwargs = map_arg(
            (node.args, node.kwargs), lambda x: given[x] if x in given else self._value(x)
        )
        form = schedule.local[node]
        result = self._normalise(node, kwargs) if is_group_norm(node) else form.run(args, kwargs)
        offset = start - int(needed[0][0][1] * form.window.scale)
        return result.narrow(dim, offset, end - start)

    def _groups(self, norm: Node) -> int:
        groups = NormCall.of(norm).num_groups
        groups = self._value(groups) if isinstance(groups, Node) else groups
        return int(groups or self._schedule.examples[norm].shape[1])

    def _normalise(self, norm: Node, keywords: Any) -> Tensor:
        operands = Operands(**{name: keywords.get(name) for name in NAMES})
        options = float(keywords["eps"]), activation_of(keywords), keywords["out_dtype"]
        run = functools.partial(_with_moments, self._moments[norm])
        return run_with_any_terms(run, operands, self._groups(norm), *options)

    def _convolve(self, fused: Fused, start: int, end: int, input: Tensor, store: Store) -> Tensor:
        norm = fused.norm
        if norm and norm not in self._loaded_norms:
            keywords: Any = map_arg({**norm.kwargs, "input": None}, self._value)
            self._loaded_norms = {norm: norm_on_load(keywords, self._moments[norm], input.shape[1])}
        load = Load(input, None, self._loaded_norms[norm] if norm else None)
        weight, bias = (x and self._value(x) for x in (fused.own.weight, fused.own.bias))
        return fused.run(start, end, load, weight, bias, store)  # type: ignore[arg-type]


def _with_moments(
    moments: Tensor, operands: Operands, groups: int, eps: float, activation: Activation, dtype: Any
) -> Tensor:
    return ShardCall(operands, groups, activation, dtype).forward(moments, eps)[0]
