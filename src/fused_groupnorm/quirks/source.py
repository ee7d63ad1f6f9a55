"""Recognises versions of another library's code by their syntax trees."""

import ast
import functools
import hashlib
import inspect
from collections.abc import Iterator
from typing import Any

_IGNORED_FIELDS = {"annotation", "returns", "type_comment", "type_params", "ctx", "kind"}


def syntax_tree(function: Any) -> ast.FunctionDef | None:
    """The function's own tree, not that of one that it wraps. None if there is no source."""
    try:
        source = inspect.getsource(function.__code__)
        # Not dedent, which a string or bracket continued further left would defeat.
        tree = ast.parse(f"if True:\n{source}" if source[0].isspace() else source).body[0]
    except (AttributeError, OSError, SyntaxError, TypeError):
        return None
    definition = tree.body[0] if isinstance(tree, ast.If) else tree
    return definition if isinstance(definition, ast.FunctionDef) else None


@functools.cache
def fingerprint(function: Any) -> str | None:
    """A hash that ignores layout, comments, the docstring, annotations and Python's version."""
    tree = syntax_tree(function)
    if tree is None:
        return None
    if ast.get_docstring(tree) is not None:
        del tree.body[0]
    return hashlib.sha256(" ".join(_words(tree)).encode()).hexdigest()[:12]


def _words(node: object) -> Iterator[str]:
    if isinstance(node, ast.AST):
        yield type(node).__name__
        for field, value in ast.iter_fields(node):
            if field not in _IGNORED_FIELDS:
                yield from _words(value)
    elif isinstance(node, list):
        yield str(len(node))
        for item in node:
            yield from _words(item)
    else:
        yield repr(node)
