"""Has Dynamo trace for any sizes from the start, a batch of 1 included.

Dynamo takes a size of 1 for a constant and any other for at least 2, since ops treat 1 specially:
it broadcasts, and its stride means nothing. Here the batch is one symbol from 1 up. Ops are told
that it is at least 2, and no guard holds them to that, so the caller must check what they do to a
batch of 1. The model's own code gets the truth, and a guard.
"""

import contextlib
import functools
import re
from collections.abc import Iterable, Iterator
from typing import Any
from unittest import mock

import sympy
import torch
from torch import Tensor
from torch._dynamo.source import TensorProperty
from torch._dynamo.variables import builder
from torch.fx.experimental.symbolic_shapes import DimDynamic
from torch.utils._sympy.functions import FloorDiv
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges

from . import BATCH_SYMBOL, is_view
from .guards import text_of

# These compare sizes only to choose among their kernels, which they do again in each call.
_CHOOSE_KERNELS = "conv", "scaled_dot_product_attention", "interpolate"
# Within each other, in one size. SymPy's time grows exponentially with them.
_MOST_ROUNDINGS = 2
_MOST_PLAIN_ROUNDINGS = 12  # divisions of integers by constants
_BATCH = "batch"
_IS_REGISTERED = re.compile(r"\._(parameters|buffers)\[[^\]]*\]$")


class FreeSizes:
    """The sizes of one trace."""

    def __init__(
        self, free_dims: list[tuple[Tensor, list[int]]], frees_batch: bool, fixed: Iterable[int]
    ) -> None:
        """Takes the arguments, with the sizes to free. None at all leaves every choice to Dynamo.

        The batch is the first size of the first tensor of the highest rank, and its equals.
        Unless it ``frees_batch``, that is like any other size. The arguments' ``fixed``
        dimensions stay constants, even if they have changed since an earlier trace.
        """
        self._fixed = tuple(fixed)
        self._free_dims = {id(tensor): dims for tensor, dims in free_dims}
        shape = max((tensor.shape for tensor, dims in free_dims if 0 in dims), key=len, default=())
        self._batch_size = shape[0] if frees_batch and shape and shape[0] > 0 else None
        self._kinds: dict[tuple[Any, int], object] = {}  # of sizes, by their source and dimension
        self._symbols: dict[object, Any] = {}  # by kind
        self._detached: list[Any] = []  # those of the views that are traced as plain tensors
        self._aliases: list[Tensor] = []  # whose ids must stay in use
        self._answers: dict[Any, Any] = {}  # by expression, for a batch of several
        self._shapes: Any = None  # the trace's ``ShapeEnv``
        self._assumes_several = self._is_choosing_kernel = False

    @property
    def _batch(self) -> Any:
        return self._symbols.get(_BATCH)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        choose, make_example = builder._automatic_dynamic, builder.wrap_to_fake_tensor_and_record

        def choose_and_free(tensor: Any, frame: Any, source: Any, *args: Any, **kw: Any) -> Any:
            self._take_over(frame.output.shape_env)
            context = choose(tensor, frame, source, *args, **kw)
            if dims := self._free_dims.get(id(tensor)):
                self._free(tensor, context, dims)
                for dim in (dim for dim in self._fixed if dim < tensor.dim()):
                    context.dynamic_sizes[dim] = DimDynamic.STATIC
                    context.constraint_sizes[dim] = None
                if context.view_base_context is not None:
                    self._free(tensor._base, context.view_base_context, range(tensor._base.dim()))
            return context

        def make_free_example(tensor: Any, *args: Any, **kwargs: Any) -> Any:
            source = kwargs["source"]
            if getattr(source, "member", "") == "_base" and source.base in self._detached:
                return None
            dims = self._free_dims.get(id(tensor)) or self._dims_of_state(tensor, source)
            if dims and is_view(tensor) and not tensor.requires_grad:
                tensor = tensor.detach()  # or the graph would serve only views of such a base
                self._detached.append(source)
            if dims:
                self._free_dims[id(tensor)] = dims
                self._aliases.append(tensor)
            with self._assuming(is_choosing_kernel=False):
                return make_example(tensor, *args, **kwargs)

        with (
            mock.patch.object(builder, "_automatic_dynamic", choose_and_free),
            mock.patch.object(builder, "wrap_to_fake_tensor_and_record", make_free_example),
            # Or two strides that happen to be equal would have to stay so.
            mock.patch.object(torch.fx.experimental._config, "use_duck_shape", False),
        ):
            try:
                yield
            finally:  # a graph keeps its ``ShapeEnv``, and that keeps this
                self._aliases.clear()

    def running(self, name: str, leaves: list[Any]) -> contextlib.AbstractContextManager[None]:
        """The context in which to run the op of this name, whose arguments have these leaves."""
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        sizes = [*leaves, *(size for tensor in tensors for size in tensor.shape)]
        for size in sizes if tensors and self._free_dims else ():
            if isinstance(size, torch.SymInt) and size.node.has_hint():
                self._keep_simple(size.node.expr)
        return self._assuming(name.startswith(_CHOOSE_KERNELS) and all(map(_is_regular, tensors)))

    def is_open(self) -> bool:
        """Whether the batch may still be either 1 or more."""
        if self._batch is None or self._batch in self._shapes.replacements:
            return False
        sizes = self._shapes.var_to_range[self._batch]
        return sizes.lower is sympy.S.One and sizes.upper is not sympy.S.One

    def may_be_one(self) -> bool:
        return self.is_open() or (self._batch is not None and self._batch_size == 1)

    def settle(self) -> bool:
        """Adds a guard on whether the batch is 1, and returns that."""
        if self._batch is None:
            return False
        holds = sympy.Eq(self._batch, 1) if self._batch_size == 1 else sympy.Ge(self._batch, 2)
        self._shapes.evaluate_expr(holds)
        return self._batch_size == 1

    def has_batch(self, size: Any) -> bool:
        return self._batch in _expression(size).free_symbols

    def is_batch(self, size: Any) -> bool:
        return bool(self._shapes.replace(self._batch) == _expression(size))

    def for_one(self, size: Any) -> Any:
        """What a size or a stride would have been, had the traced call had a batch of 1."""
        if not isinstance(size, torch.SymInt):
            return size
        if self._batch_size == 1 or not self.has_batch(size):
            return int(size.node.hint)  # type: ignore[arg-type]
        single = size.node.expr.xreplace({self._batch: sympy.S.One})
        return self.for_one(self._shapes.create_symintnode(single, hint=None))

    def _dims_of_state(self, tensor: Any, source: Any) -> list[int]:
        """The free sizes of the frames that a module keeps from one chunk of video to the next."""
        if not self._free_dims or type(tensor) is not Tensor or tensor.dim() != 5 or not source:
            return []
        return [] if _IS_REGISTERED.search(text_of(source)) else [0, 3, 4]

    def _free(self, tensor: Tensor, context: Any, dims: Iterable[int]) -> None:
        for dim in dims:
            if context.dynamic_sizes[dim] == DimDynamic.STATIC:
                context.dynamic_sizes[dim] = DimDynamic.DYNAMIC
            if dim == 0 and tensor.shape[0] == self._batch_size:
                self._kinds[context.tensor_source, dim] = _BATCH
            elif dim > 1 and tensor.dim() > 3 and tensor.shape[dim] > 1:
                # Tensors of one resolution share symbols. A video's hundred caches have few.
                resolution = tensor.shape[min(dim, tensor.dim() - 2) :]
                self._kinds[context.tensor_source, dim] = tensor.dim() - dim, resolution

    def _keep_simple(self, size: Any) -> None:
        """Gives up the freedom of some sizes, where SymPy could take minutes over them."""
        roundings = size.atoms(sympy.Function)
        for quotient in (each for each in roundings if isinstance(each, FloorDiv)):
            whole, part = quotient.args
            is_foreign = part.free_symbols - whole.free_symbols  # as frames are to a batch of them
            if is_foreign and not self._shapes.evaluate_expr(sympy.Eq(whole, part)):
                self._shapes.evaluate_expr(part)
        is_plain = all(each.is_integer and each.args[-1].is_number for each in roundings)
        is_deep = _depth(size) > (_MOST_PLAIN_ROUNDINGS if is_plain else _MOST_ROUNDINGS)
        for symbol in size.free_symbols if is_deep else ():
            self._shapes.evaluate_expr(symbol)

    def _take_over(self, shapes: Any) -> None:
        if shapes is not self._shapes:  # Dynamo may start again
            self._shapes, self._symbols, self._answers = shapes, {}, {}
            shapes.create_symbol, shapes.evaluate_expr = self._create_symbol, self._evaluate

    def _create_symbol(self, size: Any, source: Any, *args: Any, **kwargs: Any) -> Any:
        shapes = self._shapes
        create = functools.partial(type(shapes).create_symbol, shapes, size, source)
        is_size = getattr(source, "prop", None) is TensorProperty.SIZE
        kind = self._kinds.get((source.base, source.idx)) if is_size else None
        if kind is None:
            return create(*args, **kwargs)
        if kind in self._symbols:
            shapes.var_to_sources[self._symbols[kind]].append(source)
        else:
            self._symbols[kind] = create(
                DimDynamic.DYNAMIC, do_not_specialize_zero_one=kind == _BATCH
            )
            if kind == _BATCH:
                shapes.var_to_range[self._batch] = ValueRanges(1, int_oo)
                setattr(shapes, BATCH_SYMBOL, self._batch if size == 1 else None)
        return self._symbols[kind]

    def _evaluate(self, expression: Any, hint: Any = None, *args: Any, **kwargs: Any) -> Any:
        shapes = self._shapes
        if self._assumes_several and self._batch in expression.free_symbols and self.is_open():
            if expression not in self._answers:
                ranges = {each: shapes.var_to_range[each] for each in expression.free_symbols}
                ranges[self._batch] = ValueRanges(2, ranges[self._batch].upper)
                self._answers[expression] = shapes._maybe_evaluate_static(
                    expression, var_to_range=tuple(ranges.items())
                )
            if self._answers[expression] is not None:
                return self._answers[expression]
        if self._is_choosing_kernel and hint is not None and not _is_demand(expression, hint):
            return sympy.sympify(hint)
        return type(shapes).evaluate_expr(shapes, expression, hint, *args, **kwargs)

    @contextlib.contextmanager
    def _assuming(self, is_choosing_kernel: bool) -> Iterator[None]:
        before = self._assumes_several, self._is_choosing_kernel
        self._assumes_several, self._is_choosing_kernel = True, is_choosing_kernel
        try:
            yield
        finally:
            self._assumes_several, self._is_choosing_kernel = before


def _expression(size: Any) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


def _depth(size: Any) -> int:
    return max(map(_depth, size.args), default=0) + isinstance(size, sympy.Function)


def _is_regular(tensor: Tensor) -> bool:
    """Whether its strides follow from its sizes. Otherwise a kernel's choice needs a guard."""
    if tensor.layout != torch.strided:
        return False
    sizes = set().union(*(_expression(size).free_symbols for size in tensor.shape))
    return all(_expression(stride).free_symbols <= sizes for stride in tensor.stride())


def _is_demand(expression: Any, hint: Any) -> bool:
    """Whether the op reads a size, or finds that two agree, as channels and a weight's must."""
    if not isinstance(expression, sympy.logic.boolalg.Boolean) or expression.is_Symbol:
        return True
    is_remainder = any("Mod" in type(f).__name__ for f in expression.atoms(sympy.Function))
    return isinstance(expression, sympy.Eq if hint else sympy.Ne) and not is_remainder
