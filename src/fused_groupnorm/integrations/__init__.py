"""Rewrites whole models to use the fused kernel."""

from .rewrite import fuse, unfuse

__all__ = ["fuse", "unfuse"]
