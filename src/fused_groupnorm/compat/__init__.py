"""Every private name of PyTorch that this package uses, and every test of PyTorch's version.

Each private name has a fallback that uses public ones, or that gives the cautious answer. So a
release of PyTorch that drops a name can make us slower, but not wrong, and cannot break the import.
"""

import pkgutil
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.fx.node import map_aggregate


def _private(name: str, fallback: Any) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (AttributeError, ImportError):
        return fallback


def _exists(name: str) -> bool:
    return _private(name, _exists) is not _exists


# ---- Versions


def _is_before(version: str) -> bool:
    return torch.__version__ < version  # TorchVersion compares as versions, not as text


_IS_BEFORE_2_8 = _is_before("2.8.0.dev0")
_IS_BEFORE_2_10 = _is_before("2.10.0.dev0")

# Before 2.15, PyTorch's GroupNorm on CUDA returns a contiguous tensor for any input.
STOCK_NORM_KEEPS_LAYOUT = not _is_before("2.15")

# Asks a compiler to keep the strides of an op's inputs. PyTorch 2.7 can only keep their order.
KEEPS_STRIDES_TAG = (
    getattr(torch.Tag, "needs_exact_strides", None) or torch.Tag.needs_fixed_stride_order
)


def all_gather(gathered: Tensor, tensor: Tensor, group: Any) -> None:
    # Newer releases have renamed it, and warn about the old name.
    function = getattr(torch.distributed, "all_gather_single", None)
    (function or torch.distributed.all_gather_into_tensor)(gathered, tensor, group=group)


def is_statically_true(condition: Any) -> bool:
    # Slow to import, but loaded already wherever sizes are symbolic.
    from torch.fx.experimental import symbolic_shapes

    if _IS_BEFORE_2_8 and torch.compiler.is_compiling():  # its Dynamo cannot trace the other
        return symbolic_shapes.guard_size_oblivious(condition)
    return symbolic_shapes.statically_known_true(condition)


# ---- What PyTorch is doing around a call


class _RefusesTransforms(torch.autograd.Function):
    """Under ``torch.func``, PyTorch refuses to run a function that has no ``setup_context``."""

    @staticmethod
    def forward(ctx: Any) -> None:
        pass


def _raises(function: Callable[..., object], *arguments: object) -> bool:
    try:
        function(*arguments)
    except RuntimeError:
        return True
    return False


def _can_make_dual() -> bool:
    return not _raises(forward_ad.make_dual, *torch.zeros(2, device="cpu"))


def _has_dual_level() -> bool:
    return forward_ad._current_level >= 0


def _yes(*_: object) -> bool:
    return True


def _no() -> bool:
    return False


def _unknown_modes() -> list[object]:
    return [object()]


_Question = Callable[[], bool]
is_jit_tracing: _Question = _private("torch._C:_is_tracing", getattr(torch.jit, "is_tracing", _no))
has_dispatch_mode: _Question = _private("torch._C:_len_torch_dispatch_stack", _yes)
has_function_mode: _Question = _private("torch._C:_is_torch_function_mode_enabled", _yes)
may_autocast: _Question = _private("torch._C:_is_any_autocast_enabled", _yes)
has_func_transform: _Question = _private(
    "torch._C:_are_functorch_transforms_active", lambda: _raises(_RefusesTransforms.apply)
)
has_dual_level: _Question = (
    _has_dual_level if _exists("torch.autograd.forward_ad:_current_level") else _can_make_dual
)
function_modes: Callable[[], list[object]] = _private(
    "torch.overrides:_get_current_function_mode_stack", _unknown_modes
)
dispatch_modes: Callable[[], list[object]] = _private(
    "torch.utils._python_dispatch:_get_current_dispatch_mode_stack", _unknown_modes
)
_saved_tensor_hooks = _private("torch._C:_autograd._top_saved_tensors_default_hooks", None)


def saved_tensor_pack_hook() -> Callable[..., Any] | None:
    """The innermost one. PyTorch 2.7 has no way to ask."""
    hooks = _saved_tensor_hooks and _saved_tensor_hooks(True)
    return hooks[0] if hooks else None


def is_exporting() -> bool:
    if _IS_BEFORE_2_10 and "torch._dynamo" in sys.modules:  # a strict export may not say so yet
        translator = _private("torch._dynamo.symbolic_convert:tls.current_tx", None)
        if translator is not None and translator.export:
            return True
    return torch.compiler.is_exporting()


# Traced by Dynamo, the query is true under torch.compile as well (PyTorch 2.11). This mark has it
# called instead. torch.compiler.assume_constant_result sets it too, but takes seconds to import.
is_exporting._dynamo_marked_constant = True  # type: ignore[attr-defined]


# ---- Tensors

FakeTensor: type[Tensor] = _private("torch._subclasses:FakeTensor", type("Unused", (Tensor,), {}))

# Autograd may pass a tensor that stands for zeros, and has no memory.
may_have_no_memory: Callable[[Tensor], bool] = _private("torch:Tensor._is_zerotensor", _yes)

# ``is_grads_batched=True`` uses an older vmap, which only the tensor itself reveals.
is_batched: Callable[[Tensor], bool] = _private(
    "torch._C:_functorch.is_legacy_batchedtensor", lambda tensor: _raises(tensor.data_ptr)
)

# Whether ``torch.func`` has wrapped it.
is_wrapped: Callable[[Tensor], bool] = _private(
    "torch._C:_functorch.is_functorch_wrapped_tensor", _yes
)

is_view: Callable[[Tensor], bool] = _private("torch:Tensor._is_view", _yes)

_multiply_all = _private("torch:_foreach_mul", lambda tensors, by: [t * by for t in tensors])


def copies_of(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Of dense tensors, in one launch."""
    copies: Sequence[Tensor] = _multiply_all(tensors, 1)
    return copies


_storage_owners = _private("torch._C:_storage_Use_Count", None)


def is_only_owner(tensor: Tensor) -> bool:
    """Whether it is sure that no other tensor sees this one's memory."""
    storage = tensor.untyped_storage()  # which counts as an owner too
    return _storage_owners is not None and bool(_storage_owners(storage._cdata) == 2)


_tree_map = _private("torch.utils._pytree:tree_map", lambda f, tree: map_aggregate(tree, f))


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    """Through tuples, lists, dictionaries and the classes that libraries have registered."""
    return _tree_map(lambda leaf: function(leaf) if isinstance(leaf, Tensor) else leaf, tree)


def leaves_of(tree: Any) -> list[Any]:
    found: list[Any] = []
    if type(tree) not in (list, tuple):
        _tree_map(found.append, tree)
        return found
    for branch in tree:  # each call of a traced model asks, and this is ten times as fast
        is_leaf = branch is None or isinstance(branch, (Tensor, int, float, str))
        found += [branch] if is_leaf else leaves_of(branch)
    return found


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in leaves_of(tree) if isinstance(leaf, Tensor)]


_TensorGuards = _private("torch._C:_dynamo.guards.TensorGuards", None)


def matcher(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A test that is true only for tensors of the same signature.

    That is their shapes, strides, dtypes, devices, kind and ``requires_grad``. The test is
    torch.compile's, and five times as fast as comparing those in Python. It keeps no tensor alive,
    and may be false for other reasons too.
    """
    try:
        guards = _TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    except TypeError:  # a release that has dropped or changed it
        return lambda *_: False
    check: Callable[..., bool] = guards.check
    return check


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """``function.apply`` without the microseconds that it spends on ``torch.func``."""
    apply: Callable[..., Any] = getattr(
        super(torch.autograd.Function, function), "apply", function.apply
    )
    return apply


# ---- CUDA

# What torch.compile's generated code calls. It skips the dispatcher, so it knows only the current
# device, and does not fill new memory as deterministic mode asks.
empty_strided_cuda: Callable[..., Tensor] | None = _private(
    "torch._C:_dynamo.guards._empty_strided_cuda", None
)
current_device: Callable[[], int] = _private("torch._C:_cuda_getDevice", torch.cuda.current_device)
current_raw_stream: Callable[[int], int] = _private(
    "torch._C:_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)
is_deterministic: _Question = _private(
    "torch._C:_get_deterministic_algorithms", torch.are_deterministic_algorithms_enabled
)


# ---- Modules

CALL_METHOD = "_call_impl"
CONVOLUTION_METHOD = "_conv_forward"
_globals = torch.nn.modules.module
_HOOK_KINDS = "forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks"
_KNOWS_MODULES = all(
    _exists(f"torch.nn.modules.module:_global_{kind}") for kind in _HOOK_KINDS
) and all(
    hasattr(nn.Module(), f"_{name}")
    for name in (*_HOOK_KINDS, "compiled_call_impl", "call_impl", "parameters", "modules")
)


def has_global_hooks() -> bool:
    return not _KNOWS_MODULES or bool(
        _globals._global_forward_hooks
        or _globals._global_forward_pre_hooks
        or _globals._global_backward_hooks
        or _globals._global_backward_pre_hooks
    )


def may_have_hooks(module: nn.Module) -> bool:
    """``Module.compile``, and a replacement of one of the module's private methods, count too."""
    own = module.__dict__
    return not _KNOWS_MODULES or bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or has_global_hooks()
        or CONVOLUTION_METHOD in own
        or CALL_METHOD in own
        or module._compiled_call_impl is not None
    )


def own_parameters(module: nn.Module) -> Mapping[str, nn.Parameter | None]:
    """Unlike ``getattr``, this never runs a parametrization."""
    return module._parameters if _KNOWS_MODULES else dict(module.named_parameters(recurse=False))


def unshare_children(copy: nn.Module) -> None:
    """Lets a shallow copy of a module get other children than the original has."""
    if _KNOWS_MODULES:
        copy._modules = copy._modules.copy()


def convolve(conv: Any, input: Tensor, bias: Tensor | None) -> Tensor:
    """With another bias. If PyTorch drops this method, no convolution counts as plain."""
    output: Tensor = conv._conv_forward(input, conv.weight, bias)
    return output


# ---- torch.compile. Dynamo takes seconds to import, so these look their names up when called.

# If a module has this attribute, a call of the module calls it. Dynamo looks past it.
CALL_OVERRIDE = "_compiled_call_impl"
FIRST_READ_BY_SETATTR = "_parameters"  # with ``self.__dict__.get``
TELEMETRY_FUNCTION = "_log_api_usage_once"
POOLS_MODULE = "torch._jit_internal"  # it makes F.max_pool2d and its like
_frame_callback = _private("torch._C:_dynamo.eval_frame.get_eval_frame_callback", lambda: None)


def is_checkpoint(target: object) -> bool:
    return getattr(target, "__name__", "") == "tag_activation_checkpoint"


def inference_mode_change(target: object) -> int:
    """1 for the call in a graph that enters that mode, and -1 for the one that leaves it."""
    changes = {"_enter_inference_mode": 1, "_exit_inference_mode": -1}
    return changes.get(getattr(target, "__name__", ""), 0)


def checkpoint_context(body: torch.fx.GraphModule) -> Any:
    return body.meta.get("_checkpoint_context_fn")


def is_custom_function(target: object) -> bool:
    """Whether a graph's node stands for a user's ``autograd.Function``."""
    return getattr(target, "__name__", "") == "autograd_function_apply"


def is_users_compile(module: nn.Module) -> bool:
    """Whether it came from ``torch.compile`` or has had ``Module.compile`` called."""
    return type(module).__name__ == "OptimizedModule" or bool(vars(module).get(CALL_OVERRIDE))


def is_dynamo_watching() -> bool:
    """Whether this runs inside a ``torch.compile``, in a frame that it has not traced."""
    return _frame_callback() is not None


def ends_recomputation(error: BaseException) -> bool:
    """A checkpoint raises this through the model, once it has all that backward needs."""
    return isinstance(error, torch.utils.checkpoint._StopRecomputationError)


def was_written(example: Tensor) -> bool:
    """Takes Dynamo's example of a graph's input."""
    return not example.is_inference() and example._version > 0


def call_with_hooks(module: nn.Module, args: Any, kwargs: Any) -> Any:
    return module._call_impl(*args, **kwargs)


def compile_with_inductor(
    module: torch.fx.GraphModule, inputs: Sequence[object], mode: str | None, options: Any
) -> Callable[..., Any]:
    """As ``torch.compile`` does by default, which changes no global configuration."""
    backend = _private("torch:_TorchCompileInductorWrapper", None)
    if backend is None:
        raise RuntimeError("this PyTorch has moved Inductor. Use backend='fused_groupnorm'")
    compiled: Callable[..., Any] = backend(mode, options, None)(module, inputs)
    return compiled
