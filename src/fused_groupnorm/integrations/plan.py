"""Decides which class each module gets, and why, without changing anything."""

import torch
from torch import nn

from .. import modules
from . import diffusers, sequential
from .adapter import Pairs
from .classes import adapted_class, adapter_for, stock_class
from .guards import activation_name, has_hooks, is_trusted
from .norm import GroupNorm, TokenGroupNorm
from .report import Report
from .source import fingerprint
from .wrappers import follows_class

ALREADY_OURS = "already a fused_groupnorm module"


class Plan:
    def __init__(self, named: dict[str, nn.Module]) -> None:
        self.classes: dict[nn.Module, type[nn.Module]] = {}
        self._refusals: dict[nn.Module, str] = {}
        self._uses: dict[nn.Module, tuple[nn.Module, nn.Module | None]] = {}
        self._token_norms = {diffusers.token_norm(module) for module in named.values()}
        for module in named.values():
            self._add(module)
        self.report = Report()
        for name, module in named.items():
            if isinstance(module, nn.GroupNorm):
                self._describe(name, module)
            elif _is_scripted_norm(module):
                self.report.skipped[name] = "compiled by TorchScript"

    def _add(self, module: nn.Module) -> None:
        stock = stock_class(module)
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
            if pairs and not any(isinstance(norm, nn.GroupNorm) for norm, _ in pairs):
                return
            cls = adapted_class(stock, adapter)
        else:
            return

        if cls is None:
            code = fingerprint(getattr(stock, method, None)) or "no source"
            self._refusals[module] = f"unknown version of {stock.__name__}.{method} ({code})"
        elif method == "forward" and not follows_class(module):
            self._refusals[module] = f"the forward of this {stock.__name__} has been replaced"
        else:
            self.classes[module] = cls
        for norm, activation in pairs:
            self._uses[norm] = module, activation

    def _describe(self, name: str, norm: nn.GroupNorm) -> None:
        if norm not in self.classes:
            self.report.skipped[name] = self._refusals.get(norm) or _unconverted(norm)
            return
        parent, activation = self._uses.get(norm, (None, None))
        function = activation_name(activation)
        if parent in self._refusals:
            reason = self._refusals[parent]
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


def _unconverted(norm: nn.GroupNorm) -> str:
    cls = type(norm)
    if cls.__module__ == modules.__name__:
        return ALREADY_OURS
    return f"{cls.__name__} is a subclass of nn.GroupNorm, and may compute something else"
