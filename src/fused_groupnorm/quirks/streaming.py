"""ComfyUI's LTX VAE, which cuts a long clip into chunks of any length, anew after each block.

Its convolutions and residual blocks keep what is left over for the next chunk, by thread. What they
then do differs from chunk to chunk, and would need dozens of graphs. So a group of blocks is one
graph only for a clip that reaches it whole. Otherwise each residual block has a graph for each
norm and its neighbours, and the code that keeps frames runs in between.
"""

import threading

from torch import nn

_STATE = "temporal_cache_state"
_ONLY_CHUNK = None, True  # a convolution's state: no frames are kept, and none will follow


def keeps_frames(module: nn.Module) -> bool:
    return _STATE in vars(module)


def convolutions_that_keep_frames(module: nn.Module) -> list[nn.Module]:
    """Those below a group of blocks."""
    keepers = [] if keeps_frames(module) else list(filter(keeps_frames, module.modules()))
    return [each for each in keepers if not any(map(keeps_frames, each.children()))]


def is_amid_clip(convolution: nn.Module) -> bool:
    state = vars(convolution)[_STATE].get(threading.get_ident(), ())
    return not (len(state) == 2 and all(a is b for a, b in zip(state, _ONLY_CHUNK, strict=True)))
