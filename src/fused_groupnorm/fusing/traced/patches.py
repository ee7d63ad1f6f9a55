"""Notices when a function that a graph stands for has been patched, or a patch removed.

Dynamo takes it for granted that the methods of a class, PyTorch's own functions and the
environment never change.
"""

import gc
import operator
import os
import sys
import threading
import types
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from ...compat.attention import attention_choice

# A rewrite may call these where the model does not.
CALLED_BY_REWRITES: dict[Any, str] = {
    torch: "cat stack add sub mul div addcmul sigmoid relu empty conv_transpose2d conv_transpose3d",
    F: "linear conv2d pad interpolate silu mish relu6 hardtanh leaky_relu elu",
    torch.Tensor: "to clone contiguous view view_as reshape flatten permute movedim narrow copy_",
}
_OPS_OF_REWRITES = " ".join(CALLED_BY_REWRITES.values()).split()
_NOT_PYTHON_FUNCTIONS = types.BuiltinFunctionType, types.MethodDescriptorType, type
_MOST_SEARCHED = 100_000  # objects
_IS_PATCHABLE = 1 << 9  # the flag of a class that is written in Python

_Functions = dict[Any, dict[str, Any]]  # by their class or Python module, and their name


def is_patched(owner: object, name: str) -> bool:
    """Whether this function of PyTorch's is someone else's now, even one that ``wraps`` it."""
    function = vars(owner).get(name)
    if isinstance(function, types.FunctionType):
        return str(function.__globals__.get("__name__")).partition(".")[0] != "torch"
    return callable(function) and not isinstance(function, _NOT_PYTHON_FUNCTIONS)


@dataclass
class Used:
    """What one trace has met."""

    classes: set[type] = field(default_factory=set)
    ops: set[str] = field(default_factory=set)
    reads_environment: bool = False
    reads_requires_grad: bool = False
    reads_thread: bool = False
    restores_attention: bool = False  # ``sdpa_kernel`` would put back the choice that was traced

    def add_op(self, target: object) -> None:
        name = getattr(target, "__name__", str(target))
        self.ops |= {name, f"{name}_"}  # F.relu may call torch.relu_

    def add_code(self, code: types.CodeType, scope: dict[str, Any]) -> None:
        """Notes the classes that a function names, since class methods need no instance."""
        self.reads_environment |= not {"environ", "getenv"}.isdisjoint(code.co_names)
        self.reads_requires_grad |= "requires_grad" in code.co_names
        named = [scope.get(name) for name in code.co_names]
        modules = [vars(each) for each in named if isinstance(each, types.ModuleType)]
        named += [module.get(name) for module in modules for name in code.co_names]
        self.classes.update(each for each in named if isinstance(each, type) and _is_users(each))


def _is_users(cls: type) -> bool:
    return cls.__module__.partition(".")[0] not in ("torch", *sys.stdlib_module_names)


class Watch:
    """Remembers the functions that some graphs stand for, and tells whether they still do."""

    def __init__(self) -> None:
        self._used = Used(ops=set(_OPS_OF_REWRITES))
        self._environment: dict[str, str] | None = None
        self._thread: int | None = None
        self._state = _State.of({})
        self._attention = attention_choice()  # as the latest call found it

    def add(self, used: Used) -> None:
        self._used.classes |= {base for cls in used.classes for base in cls.__mro__}
        self._used.ops |= used.ops
        self._used.restores_attention |= used.restores_attention
        for owner in CALLED_BY_REWRITES:
            self._used.ops |= {name for name in vars(owner).copy() if is_patched(owner, name)}
        if used.reads_environment:
            self._environment = dict(os.environ)
        if used.reads_thread:
            self._thread = threading.get_ident()
        self._state = _State.of(self._functions())

    def holds(self) -> bool:
        state, attention = self._state, attention_choice()
        if self._used.restores_attention and attention != self._attention:
            return False
        self._attention = attention
        if self._environment is not None and self._environment != os.environ:
            return False
        if self._thread is not None and self._thread != threading.get_ident():
            return False
        if list(map(len, state.namespaces)) != state.sizes:
            # Perhaps by an override of an inherited method, but perhaps only by data.
            functions = self._functions()
            if functions != state.functions:
                return False
            self._state = _State.of(functions)
        try:
            return list(map(operator.getitem, state.holders, state.names)) == state.values
        except KeyError:
            return False

    def holds_weights(self) -> bool:
        """Whether a function leads to a module or tensor, as a patch or a parametrization may."""
        pending, seen = list(self._state.values), set()
        while pending:
            value = pending.pop()
            if id(value) in seen or isinstance(value, type | types.ModuleType | types.CodeType):
                continue
            seen.add(id(value))
            if isinstance(value, torch.nn.Module | torch.Tensor) or len(seen) > _MOST_SEARCHED:
                return True
            if isinstance(value, types.FunctionType):  # its globals live on in any case
                pending += filter(
                    None, (value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value))
                )
            else:
                pending += gc.get_referents(value)
        return False

    def _functions(self) -> _Functions:
        classes = [cls for cls in self._used.classes if cls.__flags__ & _IS_PATCHABLE]
        return {
            owner: {
                name: value
                for name, value in vars(owner).copy().items()
                if _is_function(value)
                and (owner not in CALLED_BY_REWRITES or name in self._used.ops)
            }
            for owner in (*classes, *CALLED_BY_REWRITES)
        }


class _State(NamedTuple):
    """The functions, and flat lists of them that can be checked without a loop in Python."""

    functions: _Functions
    namespaces: list[Any]
    sizes: list[int]
    holders: list[Any]
    names: list[str]
    values: list[Any]

    @staticmethod
    def of(functions: _Functions) -> "_State":
        namespaces = list(map(vars, functions))
        pairs = zip(namespaces, functions.values(), strict=True)
        holders = [namespace for namespace, named in pairs for _ in named]
        names = [name for named in functions.values() for name in named]
        values = [value for named in functions.values() for value in named.values()]
        return _State(functions, namespaces, list(map(len, namespaces)), holders, names, values)


def _is_function(value: Any) -> bool:
    """Whether an attribute needs watching. Dynamo guards plain data itself."""
    return callable(value) or isinstance(value, property | classmethod)
