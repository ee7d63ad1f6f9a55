"""The frames that Wan's VAE, its relatives and CogVideoX's keep from one chunk to the next.

The VAE hands its encoder or decoder a list, ``feat_cache``, or a dictionary, ``conv_cache``. Each
causal convolution joins its entry in front of its input, and then replaces it. Nothing else reads
an entry, which allows two things:

- The entries stay channels-last. ``cat`` takes any layout, and gives a contiguous result for a mix.
  For that, they are copies even where the model keeps views.
- An old entry of the list is freed once it is read. A graph's caller would hold all of them to the
  end of the graph, beside the new ones. So the graph gets an alias of each entry, and empties that.
  Whoever else holds the entry keeps it whole.
"""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from .. import compat
from ..graph.analysis.calls import NORM, input_of, name_of
from ..graph.analysis.norm_call import NormCall
from ..graph.analysis.values import value_of
from ..graph.ops import copies
from ..graph.program import HAS_HANDLER, Permissions, Program
from ..graph.strips import host_memory

_ARGUMENT = "feat_cache"
_PACKAGES = {  # by the name of the argument
    _ARGUMENT: ("diffusers.models.autoencoders.", "comfy.ldm.wan."),
    "conv_cache": ("diffusers.models.autoencoders.autoencoder_kl_cogvideox", "comfy.ldm.cogvideo."),
}
_LENT = "_fused_groupnorm_lent"


def has_caches(function: Any) -> bool:
    """Whether the function takes caches, and is from code that is known to use them in this way."""
    names = getattr(getattr(function, "__code__", None), "co_varnames", ())
    return any(function.__module__.startswith(_PACKAGES[n]) for n in _PACKAGES if n in names)


def fixed_dims(function: Any) -> tuple[int, ...]:
    """The sizes to trace as constants. Frames say how much to pad, and how to split a chunk."""
    return (2,) if has_caches(function) and _ARGUMENT in function.__code__.co_varnames else ()


def with_dense_chunk(function: Any, args: Any) -> Any:
    """The arguments, with a chunk that is a slice of the whole video copied out of it.

    Tiles are dense, and a slice's strides and offset would each need graphs of their own.
    """
    chunk = args[1] if len(args) > 1 and has_caches(function) else None
    if type(chunk) is not Tensor or not compat.is_view(chunk):
        return args
    return args[0], chunk.clone(), *args[2:]


def permissions_for(function: Any, may_free: bool) -> Permissions:
    """What the pass may do to a function's caches. ``may_free`` allows emptying old ones."""
    if not has_caches(function):
        return Permissions()
    return Permissions(False, _new_caches, _is_old_cache, (_release_old_caches,) * may_free)


def _is_old_cache(node: Node) -> bool:
    return all(name_of(user) == "cat" for user in node.users)


def _release_old_caches(program: Program) -> None:
    # The model may handle an error up to there, and stock code would then need all its caches.
    handled = [node for node in program.graph.nodes if node.meta.get(HAS_HANDLER)][-1:]
    for input in program.graph.find_nodes(op="placeholder"):
        if any(_joins_in_front(user, input) for user in input.users):
            last = program.memory.last_reader(input)
            if last is not None:
                program.call(max([last, *handled]).next, None, release, input)


def _joins_in_front(user: Node, input: Node) -> bool:
    if name_of(user) == "cat" or user.target is copies.joined:
        return user.all_input_nodes[0] is input and input_of(user) is not input
    return name_of(user) == NORM and NormCall.of(user).front is input


def _new_caches(graph: Graph) -> set[Node]:
    """The outputs that are the last frames of a tensor, or a copy, perhaps behind older ones."""

    def is_last_frames(node: Node) -> bool:
        index: Any = node.args[1] if is_frames(node) else None
        cut = index[2] if type(index) is tuple and len(index) > 2 else None
        return type(cut) is slice and type(cut.start) is int and cut.start < 0 and not cut.stop

    def is_frames(node: Node | None) -> bool:
        value = value_of(node)
        return bool(name_of(node) == "getitem" and value and value.rank == 5)

    def is_copy_of_frames(node: Node) -> bool:
        return name_of(node) == "clone" and is_frames(input_of(node))

    def ends_with_frames(node: Node) -> bool:
        last = node.all_input_nodes[-1] if name_of(node) == "cat" else None
        return last is not None and (is_frames(last) or is_copy_of_frames(last))

    outputs = graph.output_node().all_input_nodes
    kinds = is_last_frames, is_copy_of_frames, ends_with_frames
    return {node for node in outputs if any(is_kind(node) for is_kind in kinds)}


class Loan:
    """Puts aliases that a graph may empty into the list of caches, for the length of a call.

    Only if the VAE's own loop over chunks made the call, since that starts afresh after an error.
    Any other caller may try again with the same list.
    """

    def __init__(self, function: Any, keywords: dict[str, Any]) -> None:
        self._caches = _caches_of_own_loop(function, keywords)
        self.is_spent = False  # whether an entry was emptied, and not replaced

    def __enter__(self) -> None:
        for place, cache in enumerate(self._caches):
            if _may_be_emptied(cache):
                self._caches[place] = cache.detach()
                setattr(self._caches[place], _LENT, True)

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        for place, cache in enumerate(self._caches):
            if isinstance(cache, Tensor) and vars(cache).pop(_LENT, False) and not cache.numel():
                self._caches[place], self.is_spent = None, True
        if self.is_spent and error is None:
            raise RuntimeError(
                f"fused_groupnorm freed an entry of {_ARGUMENT} that the model did not replace. "
                "Call unfuse() on it, and please report this"
            )


def unpin_caches(function: Any, keywords: dict[str, Any]) -> None:
    """After an error, the VAE would keep the caches that strips have left in host memory."""
    caches = _caches_of_own_loop(function, keywords)
    for place, cache in enumerate(caches):
        if host_memory.holds_any([cache]):
            caches[place] = cache.new_empty(0)  # None would pass for the start of a clip


def _caches_of_own_loop(function: Any, keywords: dict[str, Any]) -> list[Any]:
    caches: Any = keywords.get(_ARGUMENT)
    is_known = type(caches) is list and has_caches(function) and not torch.is_grad_enabled()
    return caches if is_known and _is_own_loop(function) else []


def _is_own_loop(function: Any) -> bool:
    """Whether the nearest caller from the function's own file is one that makes the list."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals is not function.__globals__:
        frame = frame.f_back
    return frame is not None and _ARGUMENT not in frame.f_code.co_varnames


def release(cache: Tensor) -> None:
    if _LENT in vars(cache):
        cache.set_()  # type: ignore[call-overload]


def _may_be_emptied(cache: object) -> bool:
    if type(cache) is not Tensor or cache.requires_grad or not cache.numel():
        return False
    return torch.is_inference_mode_enabled() or not cache.is_inference()
