"""The norm, activation and convolution that end a diffusers UNet, encoder or decoder.

Their forwards are long and change often. So the stock one runs, with a stand-in for ``self``.
"""

import ast
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..quirks.source import syntax_tree
from .adapter import Adapter
from .steps import norm_act

_ENDING = ["conv_norm_out", "conv_act", "conv_out"]
_MAY_TAKE_SELF = {"scale_lora_layers", "unscale_lora_layers"}


class _ActivatingNorm:
    """Runs the final norm and activation. Not a method, whose truth Dynamo 2.11 cannot test."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.has_activated = False

    def __call__(self, input: Tensor, *conditions: Any) -> Any:
        model = self.model
        if conditions:
            return model.conv_norm_out(input, *conditions)
        self.has_activated = True
        norm, activation, conv = model.conv_norm_out, model.conv_act, model.conv_out
        # The convolution's result is made contiguous, so only its gradients could show a layout.
        any_layout = not torch.is_grad_enabled()
        return norm_act(norm, activation, input, consumer=conv, any_layout=any_layout)


class _StandIn:
    """Stands in for the model during one call, with the activation moved into the norm."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self.conv_norm_out = _ActivatingNorm(model)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def conv_act(self, input: Tensor) -> Any:
        if not self.conv_norm_out.has_activated:
            return self._model.conv_act(input)
        self.conv_norm_out.has_activated = False
        return input

    def conv_out(self, input: Tensor) -> Any:
        # Callers view the result, whichever layout the model works in.
        return self._model.conv_out(input).contiguous()


def _run(stock: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    return stock(model if model.conv_norm_out is None else _StandIn(model), *args, **kwargs)


def _knows(forward: Any) -> bool:
    """Whether the norm's result goes only to the activation, and that only to the convolution."""
    while hasattr(forward, "__wrapped__") and _is_from_diffusers(forward):
        forward = forward.__wrapped__
    tree = syntax_tree(forward)
    if tree is None or not _accepts_stand_in(tree):
        return False
    nodes = list(ast.walk(tree))
    mentions = sum(_member(node) == _ENDING[0] for node in nodes)
    tests = sum(isinstance(node, ast.If) and _member(node.test) == _ENDING[0] for node in nodes)
    endings = sum(_is_ending(run) for run in _runs(tree.body, []))
    return endings > 0 and endings + tests == mentions


def _is_from_diffusers(function: Any) -> bool:
    return bool(getattr(function, "__globals__", {}).get("__name__", "").startswith("diffusers."))


def _member(node: ast.AST) -> str | None:
    """Returns ``name`` if the node reads ``self.name``, or else None."""
    match node:
        case ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Load()):
            return name
    return None


def _accepts_stand_in(tree: ast.FunctionDef) -> bool:
    """Whether the function only reads attributes of ``self``."""
    unexplained = 0
    for node in ast.walk(tree):
        match node:
            case ast.Name(id="self" | "super"):
                unexplained += 1
            case ast.Call(func=ast.Name(id=name), args=[ast.Name(id="self"), *_]):
                unexplained -= name in _MAY_TAKE_SELF
            case _:
                unexplained -= _member(node) is not None
    return unexplained == 0


def _runs(body: list[ast.stmt], after: list[ast.stmt]) -> Iterator[list[ast.stmt]]:
    """Yields each statement outside loops, in a list with the statements that run after it."""
    for index, statement in enumerate(body):
        rest = body[index + 1 :] + after
        if isinstance(statement, ast.If):
            yield from _runs(statement.body, rest)
            yield from _runs(statement.orelse, rest)
        else:
            yield [statement, *rest]


def _is_ending(run: list[ast.stmt]) -> bool:
    """Whether these start with ``x = self.step(x)`` for each step of the ending, with one ``x``."""
    steps, variables = [], set()
    for statement in run[: len(_ENDING)]:
        match statement:
            case ast.Assign(
                targets=[ast.Name(id=result)],
                value=ast.Call(func=callee, args=[ast.Name(id=input), *more], keywords=[]),
            ) if not more or _member(callee) == _ENDING[0]:
                steps.append(_member(callee))
                variables |= {result, input}
    return steps == _ENDING and len(variables) == 1


def builds_one(cls: Any) -> bool:
    """Whether the constructor names the three final layers. Unpickling has only the class."""
    code = getattr(inspect.unwrap(cls.__init__), "__code__", None)
    return code is not None and set(_ENDING) <= set(code.co_names)


ADAPTER = Adapter(_run, _knows, lambda model: [(model.conv_norm_out, model.conv_act)])
