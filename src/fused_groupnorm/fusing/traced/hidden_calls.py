"""The nodes that stand for hidden modules in a graph, and what they do in each call."""

import itertools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.fx import GraphModule, Node

from ... import compat, quirks
from ...graph.analysis.calls import IS_HIDDEN
from ...graph.analysis.values import known, set_value
from .hiding import CannotHideError, Path, Prediction
from .lookahead import Row, Steps, key_for
from .running import Call, current


class Hidden(NamedTuple):
    row: Row  # an adapter is alone in its row
    prediction: Prediction
    is_adapter: bool


def target_for(hidden: Hidden) -> Callable[..., Tensor]:
    """The function of a node, which takes the arguments of the first module."""
    run = _run_adapter if hidden.is_adapter else _run_blocks

    def hidden_modules(input: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
        if type(input) is compat.FakeTensor:
            return hidden.prediction.example(input)
        if quirks.OPTIONS in kwargs:
            return _run_with_options(hidden, input, args, kwargs)
        return run(hidden, input, args, kwargs)

    setattr(hidden_modules, IS_HIDDEN, hidden)
    return hidden_modules


def arrange_blocks(module: GraphModule) -> None:
    """Gives them contiguous tokens, which are free in a channels-last region, and joins a row."""
    for node in list(module.graph.nodes):
        hidden, source = _blocks_of(node), next(iter(node.args), None)
        if hidden and hidden.row.is_transposed:
            with module.graph.inserting_before(node):
                ordered = module.graph.call_method("contiguous", (source,))
            set_value(ordered, known(source)._replace(order=tuple(range(known(source).rank))))
            node.update_arg(0, ordered)
        elif hidden and isinstance(source, Node) and (before := _blocks_of(source)):
            has_same_options = (node.args[1:], node.kwargs) == (source.args[1:], source.kwargs)
            if has_same_options and source.next is node and len(source.users) == 1:
                row = before.row._replace(paths=before.row.paths + hidden.row.paths)
                node.target = target_for(before._replace(row=row))
                node.args = source.args
                module.graph.erase_node(source)


def _blocks_of(node: Node) -> Hidden | None:
    hidden: Hidden | None = getattr(node.target, IS_HIDDEN, None)
    is_alone = hidden is None or hidden.is_adapter or quirks.OPTIONS in node.kwargs
    return None if is_alone else hidden


def _run_adapter(hidden: Hidden, input: Tensor, args: Any, kwargs: Any) -> Tensor:
    adapter = _module_at(current().module, hidden.row.paths[0])
    result = adapter(input, *args, **kwargs) if quirks.only_computes(adapter) else None
    return _as_predicted(hidden, adapter, input, result)


def _run_with_options(hidden: Hidden, tokens: Tensor, args: Any, kwargs: Any) -> Tensor:
    """A block of ComfyUI's, which runs its own Python wherever a graph would not do."""
    call = current()
    block, (options, written) = _module_at(call.module, hidden.row.paths[0]), kwargs[quirks.OPTIONS]
    if not (quirks.has_patches(options) or type(block) in call.site.stock_blocks):
        given = kwargs | {quirks.OPTIONS: quirks.at_any_position(options, written)}
        try:
            return _run_blocks(hidden, tokens, args, given, (id(options), *written))
        except CannotHideError:  # its graph has changed nothing
            call.site.stock_blocks.add(type(block))
    call.lookahead.forget()
    options.update(written)  # as Python would have by now
    result = block(tokens, *args, **kwargs | {quirks.OPTIONS: options})
    return _as_predicted(hidden, block, tokens, result)


def _run_blocks(
    hidden: Hidden, tokens: Tensor, args: Any, kwargs: Any, key_of_options: Hashable = None
) -> Tensor:
    call = current()
    steps = _checked_steps(call, hidden, tokens, args, kwargs, key_of_options)
    call.has_reordered_tokens = hidden.row.is_transposed
    for path, step in itertools.zip_longest(hidden.row.paths, steps):
        block = _module_at(call.module, path)
        if step is None:
            result = call.site.run_block(call, path, (block, tokens, *args), kwargs)
        else:
            result = step(tokens)
        tokens, call.has_reordered_tokens = _as_predicted(hidden, block, tokens, result), False
    return tokens


def _checked_steps(
    call: Call, hidden: Hidden, tokens: Tensor, args: Any, kwargs: Any, key_of_options: Hashable
) -> Steps:
    """Checks all the blocks on the first one's tokens, which the others' will be like."""

    def check(row: Row) -> Steps:
        try:
            blocks = [_module_at(call.module, path) for path in row.paths]
        except KeyError:  # a row of the last call, which has lost a block
            return []
        call.has_reordered_tokens, steps = row.is_transposed, []
        for path, block in zip(row.paths, blocks, strict=True):
            steps.append(call.site.ready_block(call, path, (block, tokens, *args), kwargs))
            call.has_reordered_tokens = False
        return steps

    if tokens.requires_grad:  # which no block's result does
        return []
    others = [*args, *(value for name, value in kwargs.items() if name != quirks.OPTIONS)]
    if key := key_for(tokens, others):
        return call.lookahead.steps_for(hidden.row, (key, *kwargs, key_of_options), check)
    is_given_twice = any(tensor is tokens for tensor in compat.tensors_in(others))
    return [] if is_given_twice else check(hidden.row)


def _module_at(module: nn.Module, path: Path) -> nn.Module:
    for name in path:
        if (module := compat.own_children(module)[name]) is None:
            raise KeyError(name)
    return module


def _as_predicted(hidden: Hidden, module: nn.Module, input: Tensor, result: Any) -> Tensor:
    if not hidden.prediction.fits(result, input):
        raise CannotHideError(type(module))
    return result  # type: ignore[no-any-return]
