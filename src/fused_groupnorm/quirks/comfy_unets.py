"""How ComfyUI's diffusion models let other nodes in.

- ``forward`` only runs their wrappers around another method, which is the one to trace.
- Transformer blocks get a dictionary of options, which holds their patches. The model keeps
  writing its position into it. Such blocks run their own Python, so any patch works there.
"""

import inspect
from typing import Any

from torch import nn

OPTIONS = "transformer_options"
_RUNS_WRAPPERS = "WrapperExecutor"


def wrapped_methods(module: nn.Module) -> list[str]:
    cls = type(module)
    names = _code_of(cls.forward).co_names if _code_of(cls.forward) else ()
    if _RUNS_WRAPPERS not in names:
        return []
    return [name for name in names if inspect.isfunction(inspect.getattr_static(cls, name, None))]


def takes_options(module: nn.Module) -> bool:
    code = _code_of(type(module).forward)
    return bool(code) and OPTIONS in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]


def _code_of(function: Any) -> Any:
    return getattr(function, "__code__", None)
