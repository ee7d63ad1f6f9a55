"""The private parts of Dynamo through which ``fuse`` decides what is traced, and how.

Importing this takes seconds, so it waits for the first call of a traced model.
"""

import collections
import contextlib
import gc
import inspect
import itertools
import random
import re
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn
from torch._dynamo import config, convert_frame, exc, pgo, symbolic_convert, trace_rules, utils
from torch._dynamo.source import LocalSource
from torch._dynamo.types import ConvertFrameReturn, FrameAction, FrameExecStrategy
from torch._dynamo.variables import ConstDictVariable, ListVariable, TensorVariable, user_defined
from torch._dynamo.variables.base import AttributeMutationNew
from torch._dynamo.variables.functions import WrapperUserFunctionVariable
from torch._subclasses import fake_tensor
from torch.fx import Graph, GraphModule, Node

from . import calls, guards, tensors_in
from .guards import exempt_from_limit as exempt_from_limit
from .guards import failed_guard as failed_guard
from .guards import graph_for as graph_for
from .guards import name_of_input as name_of_input
from .sizes import FreeSizes as FreeSizes
from .substitutes import Substitutes as Substitutes
from .substitutes import substituting

# What Dynamo answers for a frame that it has not traced, or could not.
RUN_AS_STOCK = ConvertFrameReturn(FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP), False)
_LOOK_INSIDE = ConvertFrameReturn(FrameExecStrategy(FrameAction.SKIP, FrameAction.DEFAULT), True)

# By default Dynamo trades these for speed, or for what a compiler needs.
_SETTINGS = {
    "optimize_ddp": False,  # DDP need not cut up a graph that runs op by op
    "skip_nnmodule_hook_guards": False,  # or a hook that is added later is ignored
    "rewrite_assert_with_torch_assert": False,  # a failed assert on a GPU would end the process
    "trace_numpy": False,  # Dynamo has its own NumPy, with other dtypes and random numbers
    "invalidate_compile_context_weakrefs": True,  # or ``to`` fails on quantised weights
    "suppress_errors": False,
    "allow_unspec_int_on_nn_module": True,  # or a counter would need a graph for each value
    "record_runtime_overhead": False,  # marks for a profiler, in each call
    "fake_tensor_cache_enabled": False,  # with free sizes, it takes more time than it saves
    "run_gc_after_compile": False,  # the caller collects once, after all traces of a call
    "recompile_limit": sys.maxsize,  # the caller has limits of its own
    "accumulated_recompile_limit": sys.maxsize,
}
# Newer releases rewind Python's generator from C++, once their callback has returned.
_REWINDS_AFTER_CALLBACK = (
    "setstate" not in convert_frame.preserve_global_state(id).__code__.co_names
)

Frame = Any  # has ``f_code``
Convert = Callable[[], Any]  # traces the frame
OnCode = Callable[[CodeType, dict[str, Any]], None]  # each traced function, with its globals
# Returns a node's example, from its arguments' and from the function with which Dynamo would.
OnOp = Callable[[Node, Any, Any, Callable[[Any, Any], Any]], Any]


class Hooks(NamedTuple):
    """How the caller follows and steers one trace."""

    on_op: OnOp
    on_code: OnCode
    may_hide: Callable[[nn.Module], bool]  # whether to offer a module's call to ``on_module``
    on_module: calls.OnModule
    shared_keyword: str  # of such a call
    substitutes: Substitutes
    on_strides: Callable[[Tensor], None]  # the example of each tensor whose layout is asked for
    sizes: FreeSizes


class TraceError(Exception):
    def __init__(self, error: Exception) -> None:
        cause = getattr(error, "inner_exception", error)
        super().__init__(f"{type(cause).__name__}: {_first_line(cause)}")
        self.is_in_backend = isinstance(error, exc.BackendCompilerFailed)
        self.is_the_models = isinstance(error, exc.TorchRuntimeError)  # an op refused its input


class SideEffects(NamedTuple):
    """What a frame does to Python objects. Dynamo does all of it after the graph has run."""

    exist: bool
    are_on_arguments: bool  # all of them, and not on anything that an argument holds


def intercepting(backend: Callable[..., Any], on_frame: Callable[[Frame, Convert], Any]) -> Any:
    """A function that calls its first argument with the others, under Dynamo.

    ``on_frame`` gets each frame that has no graph yet, and returns ``RUN_AS_STOCK`` or the result
    of ``trace``.
    """
    context = torch._dynamo.optimize(backend)
    convert: Any = getattr(context, "callback", None)  # absent if the user has disabled Dynamo

    def call(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        return function(*args, **kwargs)

    def callback(frame: Frame, *rest: Any) -> Any:
        if frame.f_code is call.__code__:
            return _LOOK_INSIDE
        try:
            return on_frame(frame, lambda: convert(frame, *rest))
        finally:
            if _REWINDS_AFTER_CALLBACK:
                _skip_next_rewind()

    context.callback = callback
    return context(call)


def trace(convert: Convert, hooks: Hooks, guards_weights: bool, history: Any) -> tuple[Any, str]:
    """The result for ``on_frame``, or None if Dynamo gave up. And why the graph broke, if so.

    Unless it ``guards_weights``, Dynamo may check a parameter only when that is replaced. It keeps
    the numbers that it has seen in the dictionary ``history``, and frees those that have changed.
    """
    call_method = TensorVariable.call_method
    obstacles, new_error = list[str](), exc.Unsupported.__init__
    history = history.setdefault(None, collections.defaultdict(pgo.CodeState))
    run_node, frames = utils.run_node, symbolic_convert.InstructionTranslatorBase
    start_frame, call_wrapped = frames.__init__, WrapperUserFunctionVariable.call_function

    def start_and_report(frame: Any, *args: Any, **kwargs: Any) -> None:
        start_frame(frame, *args, **kwargs)
        hooks.on_code(frame.f_code, frame.f_globals)

    def call_unless_cached(function: Any, frame: Any, *args: Any) -> Any:
        """Dynamo looks past ``lru_cache``, and would make a cached tensor anew in each call."""
        graph = frame.output.graph
        last = next(iter(reversed(graph.nodes)), None)
        result = call_wrapped(function, frame, *args)
        if hasattr(function.wrapper_obj, "cache_info") and _makes_tensors_after(graph, last):
            raise exc.Unsupported("a cached function that makes tensors")
        return result

    def call_and_report(tensor: Any, frame: Any, name: str, *args: Any, **kwargs: Any) -> Any:
        if name in ("stride", "is_contiguous"):  # the answer leaves no node
            hooks.on_strides(tensor.as_proxy().node.meta["example_value"])
        return call_method(tensor, frame, name, *args, **kwargs)

    def note_obstacle(error: Any, message: Any, *args: Any, **kwargs: Any) -> None:
        obstacles.append(str(message))
        new_error(error, message, *args, **kwargs)

    def run_and_report(output: Any, node: Node, args: Any, kwargs: Any, module: Any) -> Any:
        return hooks.on_op(node, args, kwargs, lambda a, k: run_node(output, node, a, k, module))

    settings: dict[str, Any] = {k: v for k, v in _SETTINGS.items() if hasattr(config, k)}
    settings["skip_tensor_guards_with_matching_dict_tags"] = not guards_weights
    # No other thread traces while the lock is held, so none meets these patches.
    with (
        convert_frame.compile_lock,
        config.patch(settings),
        mock.patch.object(utils, "run_node", run_and_report),
        mock.patch.object(frames, "__init__", start_and_report),
        mock.patch.object(WrapperUserFunctionVariable, "call_function", call_unless_cached),
        mock.patch.object(exc.Unsupported, "__init__", note_obstacle),
        mock.patch.object(TensorVariable, "call_method", call_and_report),
        mock.patch.object(user_defined, "call_random_fn", _refuse_random),
        mock.patch.object(pgo, "get_code_state", return_value=history),
        # It logs each op that fails, though that may only show that a guess was wrong.
        mock.patch.object(fake_tensor.log, "disabled", True),
        hooks.sizes.applied(),
        calls.offering_modules(hooks.may_hide, hooks.on_module, hooks.shared_keyword),
        substituting(hooks.substitutes),
        _leaving_random_state(),
        _without_collections(),
    ):
        before = utils.counters["graph_break"].copy()
        try:
            result = convert()
        except Exception as error:
            raise TraceError(error) from error
        finally:  # before Python 3.12.4 it keeps classes alive, and a class may hold its module
            if cache := getattr(inspect, "_shadowed_dict_from_mro_tuple", None):
                cache.cache_clear()
        breaks = utils.counters["graph_break"] - before
    if result.guarded_code:
        return result, _first_line(next(iter(breaks), ""))
    # A break in a loop ends the trace, and is not counted. A frame without ops has no reason.
    causes = [
        line for line in map(_first_line, obstacles) if not re.search("loop|[Ss]kipping", line)
    ]
    return None, _first_line(next(iter([*breaks, *reversed(causes)]), ""))


def may_be_for_free_sizes(reason: str) -> bool:
    """Whether this reason for a failed trace or a graph break might not hold for fixed sizes."""
    return bool(reason) and not re.search(r"graph_break|Data-dependent|item\(|random", reason)


def forget(codes: Iterable[CodeType]) -> None:
    """Frees their graphs. Dynamo's own tables would keep both alive for good."""
    for code in codes:
        torch._C._dynamo.eval_frame.reset_code(code)


def is_resumed(code: CodeType) -> bool:
    """Whether this is the rest of a function, after a graph break."""
    return code.co_name.startswith("torch_dynamo_resume_in")


def returning_inputs(bytecode: CodeType, scope: dict[str, Any]) -> Callable[..., Any]:
    """For a frame that returns its graph's only output, one that returns the graph's inputs."""
    scope = {name: scope[name] for name in bytecode.co_names if name in scope}
    for name, value in scope.items():
        if name.startswith("__compiled_fn"):
            scope[name] = lambda *inputs: (inputs,)
        elif value is utils:  # whose way to ask for a size takes microseconds
            scope[name] = SimpleNamespace(**{**vars(utils), "call_size": Tensor.size})
    return FunctionType(bytecode, scope)


def starts_in(function: Callable[..., Any]) -> bool:
    """Dynamo follows calls into PyTorch's own code, but never starts there."""
    return not trace_rules.check(function.__code__)


def has_handler(is_exempt: Callable[[CodeType, dict[str, Any]], bool]) -> bool:
    """Whether the op that is being traced is inside a ``try`` or ``with``, in any caller."""
    frame = _output().current_tx
    while frame is not None:
        is_inside = frame.block_stack or getattr(frame.current_instruction, "exn_tab_entry", None)
        if is_inside and not is_exempt(frame.f_code, frame.f_globals):
            return True
        frame = getattr(frame, "parent", None)  # the outermost has none in PyTorch 2.7
    return False


def side_effects() -> SideEffects:
    effects, changed = _output().side_effects, _changed()
    are_on_arguments = all(isinstance(variable.source, LocalSource) for variable in changed)
    return SideEffects(bool(changed or effects.tensor_hooks), are_on_arguments)


def _changed() -> list[Any]:
    effects = _output().side_effects
    return [
        variable
        for variable in effects.id_to_variable.values()
        if effects.is_modified(variable)
        and not isinstance(variable.mutation_type, AttributeMutationNew)
    ]


def has_changed_objects(ignores_containers: bool) -> bool:
    """Whether the frame's view of a Python object differs from the real one at this point."""
    # Changes that it will take back, as ``functional_call`` does. PyTorch 2.7 keeps none apart.
    for_a_while = getattr(_output().side_effects, "ignore_mutation_on_these_variables", ())
    if ignores_containers and not for_a_while:
        return any(type(each) not in (ConstDictVariable, ListVariable) for each in _changed())
    return bool(for_a_while) or side_effects().exist


def classes_met() -> set[type]:
    """Those of the modules and other objects that the frame has used so far."""
    return set(map(type, _output().side_effects.keepalive))


def has_alias(name: str) -> bool:
    return guards.has_alias(_output(), name)


def guard_only_types(inputs: list[Node]) -> None:
    guards.guard_only_types(_output(), inputs)


def drop_idle_hook_guards(has_gradients: bool) -> None:
    guards.drop_idle_hook_guards(_output(), has_gradients)


def guard_index_range(module: GraphModule, most_elements: int) -> None:
    """Keeps a graph to calls whose largest image or volume is on the same side of this size."""
    examples = (node.meta.get("example_value") for node in module.graph.nodes)
    counts = (x.numel() for x in examples if isinstance(x, Tensor) and x.dim() > 3)
    free: list[Any] = [
        count for count in counts if isinstance(count, torch.SymInt) and count.node.has_hint()
    ]
    if free:  # Dynamo guards each answer that it gives
        bool(max(free, key=lambda count: count.node.hint) <= most_elements)


def _output() -> Any:
    return symbolic_convert.InstructionTranslator.current_tx().output


def _makes_tensors_after(graph: Graph, last: Node | None) -> bool:
    newer = itertools.takewhile(lambda node: node is not last, reversed(graph.nodes))
    made = (node for node in newer if node.op.startswith("call_"))
    return any(tensors_in([node.meta.get("example_value")]) for node in made)  # not only sizes


def _refuse_random(*_: object) -> None:
    raise exc.Unsupported("a call of Python's random")  # Dynamo would draw a number to trace it


@contextlib.contextmanager
def _leaving_random_state() -> Iterator[None]:
    """Dynamo rewinds the generators after a trace, so other threads would draw numbers twice."""
    thread = threading.get_ident()

    def for_other_threads(owner: Any, name: str) -> Any:
        set_state = getattr(owner, name)
        return mock.patch.object(
            owner, name, lambda *a, **k: threading.get_ident() == thread or set_state(*a, **k)
        )

    with (
        for_other_threads(random, "setstate"),
        for_other_threads(torch.random, "set_rng_state"),
        for_other_threads(torch.cuda, "set_rng_state"),
    ):
        yield


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """They would take a seventh of a trace's time, and find little before its end."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _skip_next_rewind() -> None:
    threads, set_state = {threading.get_ident()}, random.setstate

    def skip_once(state: Any) -> None:
        if threading.get_ident() not in threads:
            return set_state(state)
        threads.clear()
        random.setstate = set_state

    random.setstate = skip_once


def _first_line(message: object) -> str:
    return next(iter(str(message).strip().splitlines()), "")
