"""The choice, in each call of a module, between its graphs and its stock code."""

import contextlib
import functools
import inspect
import itertools
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from ... import compat, context, quirks
from ...graph.targets import is_target
from ...recomputation import as_in_first_run
from . import calls_in_memory
from .binding import Function, Method, Router
from .ledger import Reporter
from .site import Rerun, Site

# Makes a call, given our function and the stock one, and then the arguments and the keywords.
Choice = Callable[[Function, Function, Any, Any], Any]

_AS_IT_IS = contextlib.nullcontext()

# Set while a call runs as stock code from top to bottom, so that the entries below stay out.
_is_all_stock = ContextVar("is_all_stock", default=False)


class Entry(Router):
    """Runs one module's functions through their graphs, where that does what stock code would."""

    def __init__(self, module: nn.Module, reporter: Reporter, takes_calls: bool) -> None:
        super().__init__(module)
        self.reporter, self._takes_calls = reporter, takes_calls
        self.choice: Choice | None = None
        self._sites: dict[object, Site] = {}

    def for_copy(self, twin: nn.Module) -> "Entry":
        return Entry(twin, self.reporter, self._takes_calls)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Hooks, and the wrappers that offloading puts around ``forward``, stay outside graphs."""
        module = self.module()
        if (
            torch.compiler.is_compiling()
            or compat.is_dynamo_watching()
            or not self._takes_calls
            or isinstance(vars(module).get("forward"), Method)  # which routes itself
        ):
            return compat.call_with_hooks(module, args, kwargs)
        with _routing_forward(module):
            return compat.call_with_hooks(module, args, kwargs)

    def run(self, module: nn.Module, function: Function, args: Any, kwargs: Any) -> Any:
        site = self._sites.get(getattr(function, "__code__", None))
        is_aside = bool(self.reporter.ledger.pieces.why_aside or (site and site.stays_out()))
        if as_in_first_run(module, is_aside or _is_all_stock.get() or is_watched()):
            return function(module, *args, **kwargs)
        tensors: list[Any] = [
            x for x in compat.leaves_of([*args, *kwargs.values()]) if isinstance(x, Tensor | Proxy)
        ]
        if any(isinstance(tensor, Proxy) for tensor in tensors):  # torch.fx is tracing
            return function(module, *args, **kwargs)
        wrapped = [tensor for tensor in tensors if type(tensor) not in context.PLAIN_TYPES]
        is_on_gpu, shapes = _reaches_gpu(module, tensors), tuple([x.shape for x in tensors])
        del tensors  # the model may want to free one during the call
        if not is_on_gpu:
            self.reporter.skip_waiting("it is not on an NVIDIA GPU")
            return _run_all_stock(function, (module, *args), kwargs)
        if self._keepers and any(map(quirks.is_amid_clip, self._keepers)):
            return function(module, *args, **kwargs)
        reason = _why_stock(module, function, wrapped)
        is_lazy = bool(self._lazy) and any(map(_is_lazy, self._lazy))
        if as_in_first_run(module, bool(reason) or is_lazy):
            if reason:
                self.reporter.note_loss(reason)
            else:
                self.reporter.note_stock("its first call makes the weights of a lazy module")
            return function(module, *args, **kwargs)
        if not wrapped and self.choice:
            return self.choice(
                lambda *args, **kwargs: self._run_traced(function, (module, *args), kwargs, shapes),
                lambda *args, **kwargs: _run_all_stock(function, (module, *args), kwargs),
                args,
                kwargs,
            )
        if not wrapped:
            return self._run_traced(function, (module, *args), kwargs, shapes)
        args, kwargs = compat.map_tensors(lambda x: x.as_subclass(Tensor), (args, kwargs))
        output = self._run_traced(function, (module, *args), kwargs, shapes)
        return compat.map_tensors(lambda x: quirks.with_metadata_of(wrapped[0], x), output)

    def _run_traced(self, function: Function, args: Any, kwargs: Any, shapes: object) -> Any:
        if wrapper := quirks.with_scaling_outside(
            function, functools.partial(self._run_traced, shapes=shapes)
        ):
            return wrapper(*args, **kwargs)
        code = function.__code__
        site = self._sites.get(code) or self._sites.setdefault(code, Site(self.reporter))
        with quirks.standing_in(self._untraceable) if self._untraceable else _AS_IT_IS:
            if self.reporter.ledger.memory_limit is None:
                result = site.run(function, args, kwargs, shapes)
            else:
                run = functools.partial(site.run, function, args, kwargs, shapes)
                result = calls_in_memory.counted(args[0], (args, kwargs), run)
        if not isinstance(result, Rerun):
            return result
        output = _run_all_stock(function, args, kwargs)
        result.on_success()
        return output

    @functools.cached_property
    def _lazy(self) -> weakref.WeakSet[nn.Module]:
        return weakref.WeakSet(filter(_is_lazy, self.module().modules()))

    @functools.cached_property
    def _keepers(self) -> weakref.WeakSet[nn.Module]:
        return weakref.WeakSet(quirks.convolutions_that_keep_frames(self.module()))

    @functools.cached_property
    def _untraceable(self) -> weakref.WeakSet[nn.Module]:
        return weakref.WeakSet(filter(quirks.needs_stand_ins, self.module().modules()))


class Loops(Entry):
    """Of an autoencoder with a memory limit. Its methods are not traced, but each is one call."""

    def for_copy(self, twin: nn.Module) -> "Entry":
        return Loops(twin, self.reporter, False)

    def run(self, module: nn.Module, function: Function, args: Any, kwargs: Any) -> Any:
        with calls_in_memory.counting(module, (args, kwargs)):
            return function(module, *args, **kwargs)


def _why_stock(module: nn.Module, function: Function, wrapped: list[Tensor]) -> str:
    if not inspect.isfunction(function):
        return "its method is not a Python function"
    if quirks.is_offloaded_by_layer(module):
        return "accelerate has wrapped the modules in it"
    # Dynamo can confuse one op of a subclass with another, whatever the backend.
    if wrapped and not (len(wrapped) == 1 and quirks.only_carries_metadata(wrapped[0], module)):
        return f"an input is a {type(wrapped[0]).__name__}. Pass a plain tensor"
    return ""


@contextlib.contextmanager
def _routing_forward(module: nn.Module) -> Iterator[None]:
    """Has the module's own ``forward`` go to its entry, for the length of one call."""
    present = vars(module).get("forward")
    if present is None or (isinstance(present, MethodType) and present.__self__ is module):
        slots = [(vars(module), "forward")]
    else:
        slots = quirks.saved_forwards(module) if quirks.follows_class(module) else []
    swaps = []
    for holder, name in slots:
        own = holder.get(name)
        if own is None or isinstance(own, MethodType):
            holder[name] = ours = Method(module, "forward", own and own.__func__)
            swaps.append((holder, name, own, ours))
    try:
        yield
    finally:
        for holder, name, own, ours in swaps:
            if own is None and isinstance(holder.get(name), Method):
                holder.pop(name, None)
            elif holder.get(name) is ours:
                holder[name] = own


def _run_all_stock(function: Function, args: Any, kwargs: Any) -> Any:
    token = _is_all_stock.set(True)
    try:
        return function(*args, **kwargs)
    finally:
        _is_all_stock.reset(token)


def is_watched() -> bool:
    """Whether another tool traces, transforms or hooks this call. It gets the stock model."""
    is_traced = context.sees_every_op() or compat.is_dynamo_watching()
    return is_traced or context.needs_stock_ops() or compat.has_global_hooks()


def _is_lazy(module: nn.Module) -> bool:
    own = itertools.chain(module.parameters(recurse=False), module.buffers(recurse=False))
    return any(map(nn.parameter.is_lazy, own))


def _reaches_gpu(module: nn.Module, inputs: list[Tensor]) -> bool:
    """Whether an input or a weight is on a GPU. Offloading may leave either elsewhere."""
    if any(is_target(input.device) for input in inputs):
        return True
    tensors = *module.parameters(), *module.buffers()
    return any(t.is_meta or is_target(t.device) for t in tensors) or not (tensors or inputs)
