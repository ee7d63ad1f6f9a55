"""Every private name of PyTorch that this package uses, and every test of PyTorch's version.

Each name exists from PyTorch 2.7 on, unless its comment says otherwise. Those of Dynamo's tracer
are in dynamo.py and the files that it imports, which is slow.
"""

import re
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch._subclasses import FakeTensor as FakeTensor
from torch._subclasses.fake_tensor import in_kernel_invocation_manager
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_leaves, tree_map

_C: Any = torch._C

# ---- Versions


def _is_before(release: str) -> bool:
    """A nightly build counts as the release that it leads to."""
    return torch.__version__ < f"{release}.0.dev0"  # TorchVersion compares as versions


_IS_BEFORE_2_8 = _is_before("2.8")
_IS_BEFORE_2_10 = _is_before("2.10")
_IS_BEFORE_2_11 = _is_before("2.11")

# Before 2.15, PyTorch's GroupNorm on CUDA returns a contiguous tensor for any input.
STOCK_NORM_KEEPS_LAYOUT = not _is_before("2.15")

CAN_MULTIPLY_IN_FLOAT32 = not _IS_BEFORE_2_8  # whether ``product_in_float32`` works on a GPU

# Asks a compiler to keep the strides of an op's inputs. PyTorch 2.7 can only keep their order.
KEEPS_STRIDES_TAG = (
    torch.Tag.needs_fixed_stride_order if _IS_BEFORE_2_8 else torch.Tag.needs_exact_strides
)


def product_in_float32(left: Tensor, right: Tensor) -> Tensor:
    """``bmm`` of 16-bit matrices, with a result that is not rounded to 16 bits."""
    return torch.bmm(left, right, out_dtype=torch.float32)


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

_Question = Callable[[], bool]
is_jit_tracing: _Question = _C._is_tracing
has_dispatch_mode: _Question = _C._len_torch_dispatch_stack
has_function_mode: _Question = _C._is_torch_function_mode_enabled
may_autocast: _Question = _C._is_any_autocast_enabled
has_func_transform: _Question = _C._are_functorch_transforms_active
function_modes: Callable[[], list[object]] = torch.overrides._get_current_function_mode_stack
dispatch_modes: Callable[[], Sequence[object]] = _get_current_dispatch_mode_stack


def has_dual_level() -> bool:
    """Whether forward-mode differentiation is on."""
    return forward_ad._current_level >= 0


def saved_tensor_pack_hook() -> Callable[..., Any] | None:
    """The innermost one. PyTorch 2.7 has no way to ask."""
    hooks = None if _IS_BEFORE_2_8 else _C._autograd._top_saved_tensors_default_hooks(True)
    return hooks[0] if hooks else None


def is_exporting() -> bool:
    if _IS_BEFORE_2_10 and "torch._dynamo" in sys.modules:  # a strict export may not say so yet
        translator = getattr(torch._dynamo.symbolic_convert.tls, "current_tx", None)
        if translator is not None and translator.export:
            return True
    return torch.compiler.is_exporting()


# Traced by Dynamo, the query is true under torch.compile as well (PyTorch 2.11). This mark has it
# called instead. torch.compiler.assume_constant_result sets it too, but takes seconds to import.
is_exporting._dynamo_marked_constant = True  # type: ignore[attr-defined]


# ---- Tensors

_Test = Callable[[Tensor], bool]
is_view: _Test = Tensor._is_view
may_have_no_memory: _Test = Tensor._is_zerotensor  # autograd may pass one that stands for zeros
is_wrapped: _Test = _C._functorch.is_functorch_wrapped_tensor  # by ``torch.func``
# ``is_grads_batched=True`` uses an older vmap, which only the tensor itself reveals.
is_batched: _Test = _C._functorch.is_legacy_batchedtensor


def copies_of(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Of dense tensors, in one launch."""
    return torch._foreach_mul(tuple(tensors), 1)


def is_only_owner(tensor: Tensor) -> bool:
    """Whether no other tensor sees this one's memory."""
    storage = tensor.untyped_storage()  # which counts as an owner too
    return bool(_C._storage_Use_Count(storage._cdata) == 2)


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    """Through tuples, lists, dictionaries and the classes that libraries have registered."""
    return tree_map(lambda leaf: function(leaf) if isinstance(leaf, Tensor) else leaf, tree)


def storage_identity(tensor: Tensor) -> int:
    """The same for all views of a tensor, also of a fake one, which has no address."""
    return int(tensor.untyped_storage()._cdata)


def fake_mode() -> Any:
    return torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True)


class Draws(TorchDispatchMode):
    """Notes whether any op under it takes numbers from a random generator."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.happened = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded in op.tags:
            formal = op._schema.arguments
            given = {x.name: x.default_value for x in formal} | (kwargs or {})
            given |= zip((x.name for x in formal), args, strict=False)
            self.happened |= given.get("dropout_p") != 0  # attention has the tag in any case
        return op(*args, **(kwargs or {}))


def forget_real_inputs(graph: torch.fx.Graph) -> None:
    """Dynamo's weak references to weights would keep ``swap_tensors`` from converting them."""
    for node in graph.find_nodes(op="placeholder"):
        node.meta.pop("grapharg", None)


def leaves_of(tree: Any) -> list[Any]:
    if type(tree) not in (list, tuple):
        return tree_leaves(tree)
    found: list[Any] = []
    for branch in tree:  # each call of a traced model asks, and PyTorch's own walk is slow
        is_leaf = branch is None or isinstance(branch, (Tensor, int, float, str))
        found += [branch] if is_leaf else leaves_of(branch)
    return found


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in leaves_of(tree) if isinstance(leaf, Tensor)]


def matcher(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A test that is true only for tensors of the same signature.

    That is their shapes, strides, dtypes, devices, kind and ``requires_grad``. The test is
    torch.compile's, and five times as fast as comparing those in Python. It keeps no tensor alive,
    and may be false for other reasons too, such as one tensor that is given twice.
    """
    unknown = {"dynamic_dims_sizes": None, "dynamic_dims_strides": None}
    check: Callable[..., bool] = _C._dynamo.guards.TensorGuards(*tensors, **unknown).check
    return check


def matcher_of_modes() -> Callable[[], bool]:
    """A test of whether gradients, autocast and the like are still set as they are now."""
    check: Callable[[], bool] = _C._dynamo.guards.GlobalStateGuard().check
    return check


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """``function.apply`` without the microseconds that it spends on ``torch.func``."""
    base: Any = super(torch.autograd.Function, function)
    apply: Callable[..., Any] = base.apply
    return apply


# ---- CUDA

# What torch.compile's generated code calls. It skips the dispatcher, so it knows only the current
# device, and does not fill new memory as deterministic mode asks.
empty_strided_cuda: Callable[..., Tensor] = _C._dynamo.guards._empty_strided_cuda
is_deterministic: _Question = _C._get_deterministic_algorithms
# A CPU build has neither of these, and never needs them.
current_device: Callable[[], int] = vars(_C).get("_cuda_getDevice")
current_raw_stream: Callable[[int], int] = vars(_C).get("_cuda_getCurrentRawStream")


class ProfiledEvent(NamedTuple):
    name: str
    id: int
    op_id: int = 0  # the id of the innermost op that was running at a kernel's launch, if any
    stream: tuple[int, int] | None = None  # with its device. None for the host's events
    start: int = 0  # nanoseconds
    end: int = 0


def profiled_events(profiler: Any) -> list[ProfiledEvent]:
    """The public ``events()`` is many times slower, and drops ``op_id`` in older releases."""
    found = []
    for event in profiler.profiler.kineto_results.events():
        # An annotation has a span on the GPU too, over its kernels. 2.7 has no hidden events.
        if event.is_user_annotation() or getattr(event, "is_hidden_event", bool)():
            continue
        identity = event.name(), event.correlation_id()
        if event.device_type().name == "CUDA":
            stream = event.device_index(), event.device_resource_id()
            times = event.start_ns(), event.end_ns()
            found.append(ProfiledEvent(*identity, event.linked_correlation_id(), stream, *times))
        else:
            found.append(ProfiledEvent(*identity))
    return found


# ---- Modules

CALL_METHOD = "_call_impl"
CONVOLUTION_METHOD = "_conv_forward"
# If a module has this attribute, a call of the module calls it. Dynamo looks past it.
CALL_OVERRIDE = "_compiled_call_impl"
FIRST_READ_BY_SETATTR = "_parameters"  # with ``self.__dict__.get``
_globals = torch.nn.modules.module


def has_global_hooks() -> bool:
    return bool(
        _globals._global_forward_hooks
        or _globals._global_forward_pre_hooks
        or _globals._global_backward_hooks
        or _globals._global_backward_pre_hooks
    )


def may_have_hooks(module: nn.Module) -> bool:
    """``Module.compile``, and a replacement of one of the module's private methods, count too."""
    own = module.__dict__
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or has_global_hooks()
        or CONVOLUTION_METHOD in own
        or CALL_METHOD in own
        or module._compiled_call_impl is not None
    )


def forward_hooks(module: nn.Module) -> list[Any]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def call_with_hooks(module: nn.Module, args: Any, kwargs: Any) -> Any:
    return module._call_impl(*args, **kwargs)


def own_parameters(module: nn.Module) -> Mapping[str, nn.Parameter | None]:
    """Unlike ``getattr``, this never runs a parametrization."""
    return module._parameters


def own_children(module: nn.Module) -> Mapping[str, Any]:
    return module._modules


def unshare_children(copy: nn.Module) -> None:
    """Lets a shallow copy of a module get other children than the original has."""
    copy._modules = copy._modules.copy()


def convolve(conv: Any, input: Tensor, bias: Tensor | None) -> Tensor:
    """The module's convolution, with another bias."""
    output: Tensor = conv._conv_forward(input, conv.weight, bias)
    return output


# ---- torch.compile, and the graphs that it makes

TELEMETRY_FUNCTION = "_log_api_usage_once"
POOLS_MODULE = "torch._jit_internal"  # it makes F.max_pool2d and its like


OBJECT_EXAMPLE: Any = ()  # what a graph's node gets, while it is traced, for a Python object
BATCH_SYMBOL = "fused_groupnorm_batch_of_one"  # an attribute that sizes.py gives to a ``ShapeEnv``


def is_free(size: Any) -> bool:
    """Whether a size of Dynamo's example may be another in the next call."""
    return isinstance(size, torch.SymInt) and not size.node.expr.is_number


def is_fixed(example: Tensor) -> bool:
    """Whether Dynamo has taken all of its sizes and strides for constants."""
    return all(type(size) is int for size in (*example.shape, *example.stride()))


def has_batch_of_one(size: Any) -> bool:
    """Whether a size depends on a batch that is free, but was 1 in the call that was traced."""
    return (
        is_free(size)
        and getattr(size.node.shape_env, BATCH_SYMBOL, None) in size.node.expr.free_symbols
    )


def typical_size(size: Any) -> Any:
    """What it was in the call that was traced, but for a batch of 2 in place of such a one."""
    if not isinstance(size, torch.SymInt):
        return size
    if not has_batch_of_one(size):
        return size.node.hint
    shapes: Any = size.node.shape_env
    doubled = size.node.expr.subs(getattr(shapes, BATCH_SYMBOL), 2)
    return typical_size(shapes.create_symintnode(doubled, hint=None))


def described(argument: Any) -> Any:
    """A key that is equal for examples and sizes that no op can tell apart."""
    if isinstance(argument, torch.SymInt):
        return argument.node.expr
    if argument is None or type(argument) in (bool, int, float, str, torch.dtype, torch.device):
        return type(argument), argument
    is_plain = type(argument) is FakeTensor and argument.constant is None
    if not is_plain or argument.layout != torch.strided or is_wrapped(argument):
        raise TypeError("it has no such key")  # to hash a symbolic float would add a guard
    sizes = tuple(map(described, (*argument.shape, *argument.stride(), argument.storage_offset())))
    return sizes, argument.dtype, argument.fake_device, id(argument.fake_mode)


def example_like(example: Any) -> Tensor:
    """Another example with the same description, without SymPy's work on its sizes."""
    with in_kernel_invocation_manager(example.fake_mode):
        return FakeTensor(example.fake_mode, example, example.fake_device)


def path_in(source: str, variable: str) -> tuple[str, ...] | None:
    """The names of the children through which a guard's text leads from a module in a variable."""
    step = r"\._modules\['([^']*)'\]"
    is_plain = re.fullmatch(rf"L\['{variable}'\](?:{step})*", source)
    return tuple(re.findall(step, source)) if is_plain else None


def may_enable_gradients(target: object) -> bool:
    """Whether a graph's node switches between modes with and without gradients."""
    return target is _C._set_grad_enabled or bool(inference_mode_change(target))


def is_checkpoint(target: object) -> bool:
    return getattr(target, "__name__", "") == "tag_activation_checkpoint"


def checkpoint_context(body: torch.fx.GraphModule) -> Any:
    return body.meta.get("_checkpoint_context_fn")


def ends_recomputation(error: BaseException) -> bool:
    """A checkpoint raises this through the model, once it has all that backward needs."""
    return isinstance(error, torch.utils.checkpoint._StopRecomputationError)


def is_custom_function(target: object) -> bool:
    """Whether a graph's node stands for a user's ``autograd.Function``."""
    return getattr(target, "__name__", "") == "autograd_function_apply"


def inference_mode_change(target: object) -> int:
    """1 for the call in a graph that enters that mode, and -1 for the one that leaves it."""
    changes = {"_enter_inference_mode": 1, "_exit_inference_mode": -1}
    return changes.get(getattr(target, "__name__", ""), 0)


def was_written(example: Tensor) -> bool:
    """Takes Dynamo's example of a graph's input."""
    return not example.is_inference() and example._version > 0


def unguarded_state(module: nn.Module) -> object:
    """Changes with what older releases miss: a submodule's own method, or a hook's keywords."""
    if not _IS_BEFORE_2_11:
        return None
    attributes = list(map(vars, module.modules()))
    names = "_forward_hooks_with_kwargs", "_forward_pre_hooks_with_kwargs"
    return sum(map(len, attributes)), *(sum(len(own[n]) for own in attributes) for n in names)


def is_users_compile(module: nn.Module) -> bool:
    """Whether it came from ``torch.compile`` or has had ``Module.compile`` called."""
    return type(module).__name__ == "OptimizedModule" or bool(vars(module).get(CALL_OVERRIDE))


def is_dynamo_watching() -> bool:
    """Whether this runs inside a ``torch.compile``, in a frame that it has not traced."""
    return _C._dynamo.eval_frame.get_eval_frame_callback() is not None


def compile_with_inductor(
    module: torch.fx.GraphModule, inputs: Sequence[object], mode: str | None, options: Any
) -> Callable[..., Any]:
    """As ``torch.compile`` does by default, which changes no global configuration."""
    backend = torch._TorchCompileInductorWrapper(mode, options, None)
    compiled: Callable[..., Any] = backend(module, inputs)
    return compiled
