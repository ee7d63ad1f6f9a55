"""Decides which class each module gets, and why, without changing anything."""

import torch
from torch import nn
from torch.nn.utils import parametrize

from .. import modules
from ..quirks.offloading import follows_class
from ..quirks.source import fingerprint
from ..report import Report
from . import diffusers, sequential, subclasses
from .adapter import Pairs
from .classes import adapted_class, adapter_for
from .guards import activation_name, has_hooks, is_trusted
from .norm import GroupNorm, TokenGroupNorm
from .swapping import stock_class

ALREADY_OURS = "already a fused_groupnorm module"
_NOTHING_CONVERTED = "Nothing was changed: every GroupNorm was skipped."
_NOTHING_FOUND = (
    "Nothing was changed: no GroupNorm was found. Other norms are not converted, nor are calls of "
    "F.group_norm in a module that has submodules."
)


class Survey:
    def __init__(self, named: dict[str, nn.Module]) -> None:
        self.classes: dict[nn.Module, type[nn.Module]] = {}
        self._refusals: dict[nn.Module, str] = {}
        self._uses: dict[nn.Module, tuple[nn.Module, nn.Module | None]] = {}
        self._token_norms = {diffusers.token_norm(module) for module in named.values()}
        for module in named.values():
            self._add(module)
        self.norms: set[nn.Module] = set()  # those that are converted
        self.report = Report()
        for name, module in named.items():
            if isinstance(module, nn.GroupNorm) or module in self._uses:
                self._describe(name, module)
            elif _is_scripted_norm(module):
                self.report.skipped[name] = "compiled by TorchScript"
        if not self.norms:
            self.report.notes.append(_NOTHING_CONVERTED if self.report.skipped else _NOTHING_FOUND)

    def _add(self, module: nn.Module) -> None:
        stock = stock_class(type(module))
        pairs: Pairs = []
        cls: type[nn.Module] | None
        method = "forward"
        if stock is nn.GroupNorm:
            cls = TokenGroupNorm if module in self._token_norms else GroupNorm
            cls = cls if is_trusted(stock) else None
        elif stock is nn.Sequential and (pairs := sequential.pairs(module)):
            cls = sequential.Sequential if is_trusted(stock) else None
        elif adapter := adapter_for(stock):
            pairs, method = adapter.pairs(module), adapter.method
            if adapter is subclasses.ADAPTER:
                return self._add_own_forward(module, stock)
            # A block may have another kind of norm in the same place.
            if pairs and not (pairs := [p for p in pairs if isinstance(p[0], nn.GroupNorm)]):
                return
            cls = adapted_class(stock, adapter)
        else:
            return

        if cls is None:
            code = fingerprint(getattr(stock, method, None)) or "no source"
            self._refusals[module] = f"unknown version of {stock.__name__}.{method} ({code})"
            if stock in (nn.GroupNorm, nn.Sequential):
                self._refusals[module] = f"{stock.__name__}.forward or what it calls was replaced"
        elif method == "forward" and not follows_class(module):
            self._refusals[module] = f"the forward of this {stock.__name__} has been replaced"
        else:
            self.classes[module] = cls
        for norm, activation in pairs:
            self._uses[norm] = module, activation

    def _add_own_forward(self, module: nn.Module, stock: type[nn.Module]) -> None:
        if list(module.children()) and not isinstance(module, nn.GroupNorm):
            return  # intercepting F.group_norm would slow down every op of its submodules
        self._uses.setdefault(module, (module, None))
        if parametrize.is_parametrized(module):
            self._refusals[module] = "parametrized, which could not be undone after a rewrite"
        elif not follows_class(module):
            self._refusals[module] = f"the forward of this {stock.__name__} has been replaced"
        elif not is_trusted(nn.GroupNorm):
            self._refusals[module] = "GroupNorm.forward or what it calls was replaced"
        else:
            try:
                if cls := adapted_class(stock, subclasses.ADAPTER):
                    self.classes[module] = cls
            except Exception as error:  # from the class's own __init_subclass__ or metaclass
                self._refusals[module] = f"{stock.__name__} cannot be subclassed ({error})"

    def _describe(self, name: str, norm: nn.Module) -> None:
        if norm not in self.classes:
            self.report.skipped[name] = self._refusals.get(norm) or _unconverted(norm)
            return
        self.norms.add(norm)
        parent, activation = self._uses.get(norm, (None, None))
        function = activation_name(activation)
        if parent in self._refusals:
            reason = self._refusals[parent]
        elif not issubclass(self.classes[norm], modules.GroupNorm):
            reason = f"{type(norm).__name__}.forward runs, with the kernel for its F.group_norm"
        elif parent is None or activation is None:
            reason = "no activation is known to follow"
        elif function is None or not is_trusted(type(activation)):
            reason = f"followed by {type(activation).__name__}, which is not fused"
        elif parent is not norm and self.classes[norm] is not GroupNorm:
            reason = f"only nn.GroupNorm is fused in {type(parent).__name__}"
        elif has_hooks(activation) or (parent is not norm and has_hooks(norm)):
            reason = f"{function} runs apart while it or the norm has a hook or wrapper"
        else:
            self.report.fused[name] = f"{function} in {type(parent).__name__}"
            return
        self.report.norm_only[name] = reason


def _is_scripted_norm(module: nn.Module) -> bool:
    return isinstance(module, torch.jit.ScriptModule) and "GroupNorm" in str(module.original_name)


def _unconverted(norm: nn.Module) -> str:
    if isinstance(norm, modules.GroupNorm):
        return ALREADY_OURS
    return f"{type(norm).__name__}.forward is not a Python function"
