"""Implements plain ``fuse``, which changes the classes of known modules to faster subclasses.

Only ``fusing`` calls it, through these two functions. Pickles name this package.
"""

from .swap_model import swap_modules, unswap_modules

__all__ = ["swap_modules", "unswap_modules"]
