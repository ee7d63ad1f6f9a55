"""``fuse`` and ``unfuse``. ``traced/`` puts the graph pass on a model."""

from .fuse_and_unfuse import fuse, unfuse

__all__ = ["fuse", "unfuse"]
