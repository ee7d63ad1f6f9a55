"""Module swapping, which is plain ``fuse``: gives the modules that we know classes of ours.

Only ``fusing`` calls it, through these two functions. Pickles name this package.
"""

from .swap_model import swap_modules, unswap_modules

__all__ = ["swap_modules", "unswap_modules"]
