"""Traces a module's function with Dynamo, as far as the result is what Python would do.

Dynamo gets a private copy of the function's code. Where a graph breaks or is refused, stock code
runs, and the modules that it calls try on their own.
"""

import functools
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node

from ... import compat, context, quirks
from ...compat.attention import is_switch
from ...graph.analysis.calls import HIDDEN, name_of
from ...graph.analysis.values import MOST_ELEMENTS, value_of
from ...graph.backend import Compiled, Watcher, for_python
from ...graph.program import HAS_HANDLER
from ...graph.repairs import graph_modules
from ...jit.errors import is_strict
from . import fetches, hidden_calls, hiding, rollback, trimming, true_strides
from .binding import Function, router_of
from .calls_in_memory import Caller
from .fidelity import why_unfaithful
from .hidden_calls import Hidden
from .hiding import CannotHideError, Survey
from .lookahead import Row
from .patches import Used
from .patience import Miss
from .quick_examples import Repeats, quick_example
from .running import Call, Graph, StaleError, Tokens, current
from .single_sample import Op, SingleSample
from .versions import FIRST_ARGUMENT, Traced, dynamo
from .weight_check import WeightCheck

_ONE_SAMPLE = "a single sample has strides of its own"
_MOST_TURNS = 4  # of a loop over chunks or strips, which a graph unrolls. Wan's decoder has four

_have_adapters_changed = False  # in this process. Until then, graphs may contain them


class _Refusal(Exception):
    pass


@dataclass
class _Trace:
    """What one frame's trace has met so far."""

    call: Call
    survey: Survey | None  # of the first frame. The others follow a graph break, and hide nothing
    sizes: Any  # its ``FreeSizes``
    single_sample: SingleSample
    used: Used = field(default_factory=Used)
    repeats: Repeats = field(default_factory=Repeats)
    hidden: set[nn.Module] = field(default_factory=set)
    asked_for_strides: list[Tensor] = field(default_factory=list)  # examples
    graphs: list[Graph] = field(default_factory=list)
    refusal: Exception | None = None
    fetches: Counter[nn.Module] = field(default_factory=Counter)  # by layer
    has_met_patch: bool = False
    is_cut: bool = False  # on purpose, where frames are kept

    def refuse(self, reason: str) -> NoReturn:
        """Ends the trace from inside Dynamo."""
        self.refusal = _Refusal(reason)
        raise _Refusal(reason)  # to which Dynamo adds the model's stack


class _Attempt(NamedTuple):
    trace: _Trace
    result: Any  # Dynamo's, or None if it gave up
    reason: str  # for that, or for a graph break


def new_runner() -> Function:
    """Calls a function under Dynamo, with graphs that no other runner's functions get."""
    return dynamo().intercepting(_backend, _on_frame)  # type: ignore[no-any-return]


def _on_frame(frame: Any, convert: Callable[[], Any]) -> Any:
    """Dynamo has no graph for this frame."""
    call, code = current(), frame.f_code
    is_first = code is call.version.code
    is_ours = is_first or dynamo().is_resumed(code) or _is_helper(frame)
    pieces = call.reporter.ledger.pieces
    if not is_ours or (pieces.why_aside and not call.is_block):
        return dynamo().RUN_AS_STOCK
    key, patience = (code, torch.is_grad_enabled()), call.site.patience_for(code)
    if key in call.given_up or context.needs_stock_ops() or patience.is_waiting():
        return _run_as_stock(call, call.given_up.get(key, ""))
    survey = call.site.survey(call) if is_first else None
    guard = _failed_guard(call, frame)
    miss = Miss.of(guard, _plain_arguments(frame), call.shapes) if guard else None
    if quirks.names_adapter_state(guard):
        global _have_adapters_changed
        _have_adapters_changed = True
    if reason := patience.why_not(miss, call.number):
        return _run_as_stock(call, reason)
    if is_first and call.shelf.drop_if_full(call.version):
        raise StaleError("the graphs of other models had filled the cache")
    cause = f"this no longer held: {miss.text}" if miss else call.cause
    trace, result, reason = _trace_most_freely(call, survey, frame, convert, cause)
    if result is None:
        call.give_up(key, reason)
        return _run_as_stock(call, reason)
    if reason and call.is_block:
        raise CannotHideError(type(call.module))
    call.reporter.note_break(reason)
    if pieces.why_aside and reason:
        return _run_as_stock(call, reason)
    for graph in trace.graphs:
        graph.why_broken, graph.holds_patch = reason, trace.has_met_patch
    call.has_broken_graph |= bool(reason)
    call.version.graphs.append(Traced(result.guarded_code.code, trace.graphs))
    if call.is_block and len(trace.graphs) == 1:
        call.version.add_block(result.guarded_code.code, *trace.graphs)
    if is_first or dynamo().is_resumed(code):
        call.version.private_codes.add(code)
    else:
        dynamo().exempt_from_limit(result, frame)
    return result


def _failed_guard(call: Call, frame: Any) -> str:
    """Of a graph that the module has run, if any. That it differs from others is no change."""
    shared = call.version.graphs
    own = [code for code, graphs in shared if all(map(call.reporter.has_run, graphs))]
    guard: str = dynamo().failed_guard(frame, own.__contains__)
    return guard or dynamo().failed_guard(frame, [code for code, _ in shared].__contains__)


def _run_as_stock(call: Call, reason: str = "") -> Any:
    if call.is_block:
        raise CannotHideError(type(call.module))
    if reason:
        call.reporter.note_stock(reason)
        call.reporter.note_break(reason)
        call.losses += (reason,)  # for a warning, unless the model is only raising an error
    return dynamo().RUN_AS_STOCK


def _trace_most_freely(
    call: Call, survey: Survey | None, frame: Any, convert: Callable[[], Any], cause: str
) -> _Attempt:
    """Traces for any size. Where that stands in the way, it fixes the batch or all sizes."""
    plain = _plain_arguments(frame)  # in the function's order, since the batch is the first one's
    arguments = {name: frame.f_locals[name] for name in frame.f_code.co_varnames if name in plain}
    free_dims = _free_dims(call.function, arguments)

    def attempt(free_dims: Any, frees_batch: bool, cause: str) -> _Attempt:
        start = time.perf_counter()
        sizes = dynamo().FreeSizes(free_dims, frees_batch, quirks.fixed_dims(call.function))
        trace = _Trace(call, survey, sizes, SingleSample(sizes))
        try:
            return _Attempt(trace, *_trace(trace, convert))
        finally:
            call.reporter.note_trace(time.perf_counter() - start, cause)

    free = attempt(free_dims, True, cause)
    if free.reason == _ONE_SAMPLE:
        free = attempt(free_dims, False, _ONE_SAMPLE)
    if not free_dims or free.trace.refusal or not dynamo().may_be_for_free_sizes(free.reason):
        return free
    fixed = attempt([], False, f"fixed sizes might get past this: {free.reason}")
    return free if fixed.reason == free.reason else fixed


def _trace(trace: _Trace, convert: Callable[[], Any]) -> tuple[Any, str]:
    call, is_first = trace.call, trace.survey is not None
    call.has_traced, call.trace = True, trace
    hooks = dynamo().Hooks(
        on_op=_on_op,
        on_code=functools.partial(_on_code, trace),
        may_hide=trace.survey.may_hide if trace.survey else lambda _: False,
        on_module=functools.partial(_on_module, trace),
        shared_keyword=quirks.OPTIONS,
        substitutes=dynamo().Substitutes(
            attribute=quirks.assumed_attribute,
            may_replace=quirks.is_fetch,
            call=functools.partial(_on_fetch, trace),
            breaks_at=functools.partial(_breaks_at, trace),
            on_thread=functools.partial(_on_thread, trace),
        ),
        on_strides=trace.asked_for_strides.append,
        sizes=trace.sizes,
    )
    guards_weights = call.version.guards_weights or not is_first
    try:
        if any(map(compat.is_users_compile, call.module.modules())):
            raise _Refusal("it holds a module that torch.compile has compiled")
        result, reason = dynamo().trace(convert, hooks, guards_weights, call.version.numbers_seen)
    except _Refusal as refusal:
        result, reason, trace.refusal = None, str(refusal), refusal
    except dynamo().TraceError as error:
        if isinstance(trace.refusal, CannotHideError):
            raise trace.refusal from None
        if error.is_in_backend and not trace.refusal and is_strict():
            raise
        if error.is_the_models and trace.hidden:  # perhaps only because of a wrong prediction
            raise CannotHideError(*map(type, trace.hidden)) from None
        if error.is_the_models and is_first:  # stock code raises it, or handles it
            call.undone = rollback.Failure(str(error), is_suspect=False)
            raise
        result, reason = None, str(trace.refusal or error)
    finally:
        call.trace = None
    trace.used.classes |= hiding.classes_in(call.module, trace.hidden)
    call.version.watch.add(trace.used)
    if call.version.watch.holds_weights():
        call.shelf.hold_weakly(call.version)
        call.reporter.ledger.own_versions.add(call.version)
    return result, "" if trace.is_cut else reason


def _on_code(trace: _Trace, code: CodeType, scope: dict[str, Any]) -> None:
    trace.used.add_code(code, scope)
    if quirks.is_patch(scope):
        trace.has_met_patch = trace.call.reporter.ledger.has_met_patch = True
        if trace.call.is_block and quirks.takes_options(trace.call.module):
            trace.refuse("another node has patched it")
    if quirks.calls_fused_norm(code, scope):
        reason = "ComfyUI has fused its norms already"
        trace.call.reporter.ledger.pieces.step_aside(reason)
        trace.refuse(reason)


def _on_fetch(trace: _Trace, function: Function, args: Any, kwargs: Any) -> Function | None:
    trace.fetches[args[0]] += 1
    if trace.fetches[args[0]] > _MOST_TURNS:
        trace.refuse("it loops over many chunks or strips")
    return fetches.target_for(function, args, kwargs, trace.fetches.total() - 1)


def _breaks_at(trace: _Trace, module: nn.Module) -> bool:
    root = trace.call.module
    is_cut = module is not root and quirks.keeps_frames(root) and quirks.keeps_frames(module)
    trace.is_cut |= is_cut
    return is_cut


def _on_thread(trace: _Trace) -> None:
    if quirks.keeps_frames(trace.call.module):  # it is about to look up its own
        trace.is_cut = True
        trace.refuse("it keeps frames")
    trace.used.reads_thread = True


def _is_helper(frame: Any) -> bool:
    """Whether a frame has a fused module at hand, as the ``_forward`` of a ``forward`` does."""
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    modules = (value for value in frame.f_locals.values() if isinstance(value, nn.Module))
    has_entry = any(router_of(module) is not None for module in modules)
    return has_entry and package not in ("torch", "fused_groupnorm")


def _plain_arguments(frame: Any) -> set[str]:
    """The variables that are neither modules nor a closure's."""
    named = frame.f_locals.items()
    plain = {name for name, value in named if not isinstance(value, nn.Module)}
    return plain - set(frame.f_code.co_freevars)


def _free_dims(function: Function, arguments: dict[str, Any]) -> list[tuple[Tensor, list[int]]]:
    """Each tensor among the arguments, with the sizes that one graph is to serve all values of."""
    found, fixed = [], quirks.fixed_dims(function)
    for argument in arguments.values():
        for tensor in compat.tensors_in([argument]):
            channels = (1,) if tensor.dim() > 3 else ()  # in rank 3, the weights will tell
            found.append((tensor, [d for d in range(tensor.dim()) if d not in (*channels, *fixed)]))
    return found


def _on_op(node: Node, args: Any, kwargs: Any, run: Op) -> Any:
    def example_of(args: Any, kwargs: Any) -> Any:
        return trace.repeats.example(node, args, kwargs, lambda: new_example(args, kwargs))

    def new_example(args: Any, kwargs: Any) -> Any:
        quick = quick_example(node.target, args, kwargs)
        return true_strides.corrected(
            node, args, kwargs, run(args, kwargs) if quick is None else quick
        )

    trace: _Trace = current().trace
    trace.used.add_op(node.target)
    node.meta[HAS_HANDLER] = dynamo().has_handler(quirks.only_hands_back)
    name = getattr(node.target, "__name__", str(node.target))
    return trace.single_sample.example(name, example_of, args, kwargs)


def _on_module(trace: _Trace, module: nn.Module, source: str, input: Tensor) -> Any:
    """The function that stands for the module in the graph. None to trace the module."""
    call, is_adapter = trace.call, quirks.is_adapter(module)
    assert trace.survey is not None
    # A graph with adapters in it saves their Python, but must be traced again when they change.
    # That is quick only for a block, and training seldom changes them.
    if is_adapter and not _have_adapters_changed and (call.is_block or torch.is_grad_enabled()):
        return None
    path = trace.survey.path_to(module, source, call.version.module_variable)
    prediction = hiding.predict(module, input)
    # The module would not see a side effect, which Dynamo keeps for the graph's end.
    takes_options = quirks.takes_options(module)  # which it gets as they are at this point
    if path is None or prediction is None or dynamo().has_changed_objects(takes_options):
        return None
    if quirks.has_caches(call.function):  # its graph frees them, and then cannot be undone
        return None
    if is_adapter and not quirks.only_computes(module):
        return None
    trace.hidden.add(module)
    is_transposed = not (is_adapter or takes_options) and hiding.is_transposed(input)
    return hidden_calls.target_for(Hidden(Row((path,), is_transposed), prediction, is_adapter))


def _backend(module: GraphModule, inputs: Sequence[object]) -> Compiled:
    trace: _Trace = current().trace
    try:
        graph = _compiled(trace, module, inputs)
    except (_Refusal, CannotHideError) as refusal:
        trace.refusal = refusal
        raise
    trace.graphs.append(graph)
    return graph


def _compiled(trace: _Trace, module: GraphModule, inputs: Sequence[Any]) -> Graph:
    call, is_first = trace.call, trace.survey is not None
    trace.used.classes |= dynamo().classes_met()
    effects = dynamo().side_effects()
    hides = any(name_of(node) == HIDDEN for node in module.graph.nodes)
    if hides and rollback.why_not_undoable(module):
        raise CannotHideError(*map(type, trace.hidden))
    if call.is_block and (effects.exist or not hiding.only_computes(module)):
        raise CannotHideError(type(call.module))
    # If such a graph fails, the only way to do as Python would is to start again in Python.
    needs_rerun = hides or effects.exist or rollback.has_handlers(module)
    has_fetches = fetches.has_fetches(module)
    if has_fetches and is_first and not call.is_block:  # a patch may give a weight another shape
        needs_rerun = needs_rerun or not rollback.why_not_undoable(module)
    if refusal := why_unfaithful(module, needs_rerun, is_first):
        raise _Refusal(refusal)

    permissions = quirks.permissions_for(call.function, is_first and effects.are_on_arguments)
    permissions = permissions._replace(is_part_of_fused_graph=call.is_block)
    in_any_layout = permissions.outputs_in_any_layout(module.graph)
    if not trace.single_sample.is_faithful(module, in_any_layout, trace.asked_for_strides):
        raise _Refusal(_ONE_SAMPLE)
    nodes = (node for graph in graph_modules(module) for node in graph.graph.nodes)
    trace.used.restores_attention |= any(map(is_switch, nodes))
    hidden_calls.arrange_blocks(module)
    dynamo().guard_index_range(module, MOST_ELEMENTS)
    dynamo().drop_idle_hook_guards(not is_first or _may_need_gradients(module))
    names = {n: dynamo().name_of_input(n) for n in module.graph.find_nodes(op="placeholder")}
    tokens = _tokens(trace, names) if call.is_block else None
    weights = _take_over_weights(trace, module, names, inputs)

    plan = rollback.Plan(module, may_draw_later=hides) if needs_rerun else None
    edits = [trace.single_sample.after_rewriting, *([plan.prepare] if plan else [])]
    edits += [fetches.schedule] * has_fetches + [trimming.trim] * call.is_block
    watcher = None if call.is_block else Watcher(Caller, fetches.copy_all)
    forward, outcomes = for_python(module, permissions, edits, watcher)
    forward = fetches.guarded(forward) if has_fetches else forward
    return Graph(plan.guarded(forward) if plan else forward, outcomes, weights, hides, tokens)


def _tokens(trace: _Trace, names: dict[Node, str]) -> Tokens | None:
    for place, (node, name) in enumerate(names.items()):
        if name == FIRST_ARGUMENT and not dynamo().has_alias(name):  # or it stands for both
            return Tokens(place, hiding.ignores_layout(node) and not trace.asked_for_strides)
    return None


def _take_over_weights(
    trace: _Trace, module: GraphModule, names: dict[Node, str], inputs: Sequence[Any]
) -> WeightCheck:
    """The graph's own check of its fixed inputs. Dynamo drops its guards where that says all."""
    if trace.survey is None or trace.call.version.guards_weights:
        return WeightCheck({}, set())
    fixed = {
        place: node
        for place, node in enumerate(names)
        if value_of(node) and compat.is_fixed(node.meta["example_value"])
    }
    may_freeze = {
        place
        for place, node in (fixed.items() if _ignores_requires_grad(trace, module) else ())
        if type(inputs[place]) is nn.Parameter and not quirks.names_adapter_state(names[node])
    }
    dynamo().guard_only_types([fixed[place] for place in may_freeze])
    return WeightCheck({place: inputs[place] for place in fixed}, may_freeze)


def _ignores_requires_grad(trace: _Trace, module: GraphModule) -> bool:
    """Whether the graph is the same for frozen weights, as they are once a LoRA is added."""
    return not (trace.used.reads_requires_grad or _may_need_gradients(module))


def _may_need_gradients(module: GraphModule) -> bool:
    targets = (node.target for node in module.graph.nodes)
    return current().has_gradients or any(map(compat.may_enable_gradients, targets))
