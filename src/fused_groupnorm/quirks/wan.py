"""The part of Wan's VAE that Dynamo traces badly."""

import ast
import functools
import types
from collections.abc import Callable
from typing import Any

from torch import nn

from .frame_caches import has_caches
from .source import syntax_tree

_PLACEHOLDER = "Rep"  # stands in the list of caches for frames that are still to come


def stand_ins(module: nn.Module) -> dict[str, Any]:
    forward = type(module).forward
    is_affected = has_caches(forward) and _PLACEHOLDER in forward.__code__.co_consts
    if not is_affected or "forward" in vars(module):
        return {}
    return {"forward": types.MethodType(_traceable(forward), module)}


@functools.cache
def _traceable(function: Any) -> Callable[..., Any]:
    """The function with ``entry == "Rep"`` asking for a string first.

    In PyTorch 2.11, comparing a tensor with a string breaks the graph, here inside a loop.
    """
    tree = None if function.__closure__ else syntax_tree(function)
    if tree is None:
        return function  # type: ignore[no-any-return]
    module = ast.fix_missing_locations(ast.Module([_AskForString().visit(tree)], []))
    ast.increment_lineno(module, function.__code__.co_firstlineno - tree.lineno)
    codes = compile(module, function.__code__.co_filename, "exec").co_consts
    code = next(code for code in codes if getattr(code, "co_name", "") == function.__name__)
    copy = types.FunctionType(code, function.__globals__, None, function.__defaults__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


class _AskForString(ast.NodeTransformer):
    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        other, is_equal = node.comparators[0], isinstance(node.ops[0], ast.Eq)
        is_placeholder = isinstance(other, ast.Constant) and other.value == _PLACEHOLDER
        if not is_placeholder or len(node.ops) > 1 or type(node.ops[0]) not in (ast.Eq, ast.NotEq):
            return node
        names = [ast.Name(name, ast.Load()) for name in ("isinstance", "str")]
        is_string = ast.Call(names[0], [node.left, names[1]], [])
        return ast.IfExp(is_string, node, ast.Constant(not is_equal))
