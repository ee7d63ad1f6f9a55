"""`process_group`, in real processes. Each `check_` function runs on every rank."""

import contextlib
import copy
import functools
import os
import pickle
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from fused_groupnorm import (
    GroupNorm,
    GroupNormSiLU,
    add_group_norm,
    fuse,
    group_norm,
    group_norm_silu,
    unfuse,
)
from fused_groupnorm.jit.errors import KernelError
from fused_groupnorm.norm.execution import dispatch
from fused_groupnorm.norm.launching.call import KernelCall
from fused_groupnorm.norm.planner.problem import Stage
from fused_groupnorm.norm.sharding import gathering

from checks import ACTIVATIONS, HAS_TORCHSCRIPT, assert_accurate, make, results, trainable, unfused
from hardware import HAS_GPU
from ranks import launched, run_ranks
from slices import (
    BOTH_PASSES,
    check_slices,
    of_all_ranks,
    own_slice,
    stages,
    summed,
    without_kernels,
)

SHAPE = 2, 16, 12, 8  # any number of its rows is whole vectors, so few kernels serve all slices


def rows(*choices):
    """The choice that has a size for each rank. By default uneven parts of SHAPE's rows."""
    choices = choices or ([12], [7, 5], [2, 7, 3])
    return next(sizes for sizes in choices if len(sizes) == dist.get_world_size())


def tensors(device, shape=SHAPE, **options):
    return dict(zip(("input", "weight", "bias"), make(shape, device, **options), strict=True))


def terms(device, shape=(2, 16, 1, 1)):
    return {name: torch.randn(shape).to(device) for name in ("add", "scale", "shift")}


def check_uneven_slices(device):
    for layout in ("contiguous", "channels_last"):
        check_slices(rows(), 4, layout=layout, **tensors(device))
    check_slices(rows(), 4, dim=3, **tensors(device, (2, 16, 8, 12)))
    check_slices(rows(), 4, **tensors(device, (1, 16, 12, 2, 4)))
    check_slices(rows([700], [650, 50], [50, 450, 200]), 2, **tensors(device, (1, 4, 700, 8)))
    assert stages() == BOTH_PASSES * 5


def check_empty_slices(device):
    for sizes in (rows([0, 12], [0, 12, 0]), rows([12, 0], [5, 0, 7])):
        given = tensors(device, values=lambda shape: 1e4 + torch.randn(shape))
        check_slices(sizes, 4, **given)
    assert stages()[:4] == BOTH_PASSES
    input, weight, bias = trainable(*make((0, 16, 3), device))
    group_norm(input, 4, weight, bias, process_group=dist.group.WORLD).sum().backward()
    assert not weight.grad.any()


def check_one_value_per_group(device):
    check_slices(rows([1, 8], [1, 8, 1]), 4, **tensors(device, (1, 4, 7 + dist.get_world_size())))
    assert stages() == BOTH_PASSES


def check_hard_statistics(device):
    """To the fixed limit: PyTorch's own error at such means would excuse nearly anything."""
    sizes = rows([1, 2000], [1, 2000, 3])
    noise = torch.randn(1, 4, sum(sizes), 8)

    def by_rank(*means):
        return torch.tensor(means[: len(sizes)]).repeat_interleave(torch.tensor(sizes))[:, None]

    weight, bias = torch.ones(4).to(device), torch.zeros(4).to(device)
    for values in (100 + 0.01 * noise, 1e4 + noise, noise + by_rank(-31234.5, 10321.1, 9876.5)):
        input = values.to(device)
        exact = unfused(input.double(), 2, weight.double(), bias.double())
        for path in (contextlib.nullcontext, without_kernels):
            with path():
                ours = check_slices(sizes, 2, input=input, weight=weight, bias=bias)
            assert_accurate("output", ours["output"], exact, None)
    assert stages() == BOTH_PASSES * 3


def check_terms_in_half_precision(device):
    given = tensors(device)
    given["input"] = given["input"].bfloat16()
    check_slices(rows(), 4, "gelu", layout="channels_last", **given, **terms(device))
    assert stages() == BOTH_PASSES


def check_every_activation(device):
    with contextlib.nullcontext() if HAS_GPU else without_kernels():
        for activation in ACTIVATIONS:
            check_slices(rows(), 4, activation, **tensors(device), **terms(device))
        check_slices(rows(), 4, input=make(SHAPE, device, torch.float64)[0])


def check_terms_that_vary_in_space(device):
    """A slice of one position takes them as per channel, and so another path than the rest."""
    sizes = rows([1, 11], [1, 11, 0])
    given = {**tensors(device, (2, 16, 12)), **terms(device, (2, 16, 12))}
    with without_kernels():
        check_slices(sizes, 4, **given)
        local = {name: own_slice(given[name], sizes) for name in ("input", "scale")}
        scale = local["scale"].requires_grad_()
        output = group_norm(local["input"], 4, scale=scale, process_group=dist.group.WORLD)
        output.sum().backward()
    torch.testing.assert_close(scale.grad, own_slice(F.group_norm(given["input"], 4), sizes))


def check_residual_and_padding(device):
    def run(input, residual, **options):
        input, residual = trainable(input, residual)
        outputs = add_group_norm(input, residual, 4, activation="silu", **options)
        sum(output.square().sum() for output in outputs).backward()
        return *outputs, input.grad, residual.grad

    whole, group = torch.randn(2, *SHAPE).to(device), dist.group.WORLD
    slices = [own_slice(tensor, rows()) for tensor in whole]
    actual = run(*slices, process_group=group)
    assert stages() == BOTH_PASSES
    torch.testing.assert_close(actual, [own_slice(tensor, rows()) for tensor in run(*whole)])
    with pytest.raises(ValueError, match="pad does not work with a process_group"):
        run(*slices, process_group=group, pad=(1, 1))


def check_a_rank_that_falls_back(device):
    for method, stage in (("forward", Stage.REDUCE), ("backward", Stage.APPLY)):
        working = KernelCall.launcher_for

        def launcher(self, problem, fails=(method == "backward", stage), run=working):
            if dist.get_rank() == 0 and (problem.backward, problem.stage) == fails:
                raise KernelError(f"{fails} cannot be compiled")
            return run(self, problem)

        launched.clear()
        with (
            mock.patch.object(KernelCall, "launcher_for", launcher),
            mock.patch.dict(os.environ, FUSED_GROUPNORM_STRICT="0"),
            warnings.catch_warnings(record=True) as caught,
        ):
            warnings.simplefilter("always")
            check_slices(rows(), 4, **tensors(device))
        dispatch.forget_calls()
        done = 4 if dist.get_rank() else 0 if method == "forward" else 3
        assert stages() == BOTH_PASSES[:done]
        assert sum("slower ops" in str(w.message) for w in caught) == (dist.get_rank() == 0)


def check_ranks_that_need_different_gradients(device):
    whole, weight, bias = make(SHAPE, device)
    grad_output = torch.randn(SHAPE).to(device)
    exact = results(unfused, whole, 4, weight, bias, grad_output, torch.float64)[1]
    input = own_slice(whole, rows()).clone().requires_grad_(dist.get_rank() > 0)
    weight.requires_grad_(dist.get_rank() == 0)
    before = collectives()
    output = group_norm_silu(input, 4, weight, bias, process_group=dist.group.WORLD)
    between = collectives()
    output.mul_(1).backward(own_slice(grad_output, rows()))
    assert [between, collectives()] == [before + 1, before + 2]
    if input.requires_grad:
        assert_accurate("gradient", input.grad, own_slice(exact, rows()), None)
    assert stages() == BOTH_PASSES[: 3 + input.requires_grad]


def check_statistics_have_the_same_bits(device):
    """Though slices of such different sizes get blocks of different sizes."""
    torch.manual_seed(dist.get_rank())
    input = torch.randn(2, 128, rows([2, 300], [2, 300, 1])[dist.get_rank()], 1) + dist.get_rank()
    for path in (contextlib.nullcontext, without_kernels):
        local = input.to(device).expand(-1, -1, -1, 2).contiguous(memory_format=torch.channels_last)
        with path():
            output = group_norm_silu(local.requires_grad_(), 128, process_group=dist.group.WORLD)
        first, *others = of_all_ranks(output.grad_fn.saved_tensors[0])
        assert first.shape == (2, 128, 3)
        assert all(torch.equal(first, other) for other in others)
    assert len(launched) == 2


def check_modules_and_their_copies(device):
    whole = torch.randn(SHAPE).to(device)
    group, input = dist.group.WORLD, own_slice(whole, rows())
    fused = nn.Sequential(nn.GroupNorm(4, 16), nn.SiLU())
    fuse(fused, process_group=group)
    for module in (
        GroupNorm(4, 16, activation="silu", process_group=group),
        GroupNormSiLU(4, 16, process_group=group),
        fused,
    ):
        module.to(device)
        for duplicate in (module, copy.copy(module), copy.deepcopy(module)):
            torch.testing.assert_close(duplicate(input), own_slice(unfused(whole, 4), rows()))
        assert not set(duplicate.parameters()) & set(module.parameters())
        with pytest.raises(TypeError, match="cannot pickle a GroupNorm that has a process_group"):
            pickle.dumps(module)
    unfuse(fused)
    torch.testing.assert_close(pickle.loads(pickle.dumps(fused))(input), unfused(input, 4))


def check_a_fused_model_trains(device):
    """The convolution's bias moves into the norm, and its gradient stays this rank's part."""
    stock = nn.Sequential(nn.Conv2d(3, 16, 1), nn.GroupNorm(4, 16), nn.SiLU()).to(device).double()
    model, whole = copy.deepcopy(stock), torch.randn(2, 3, 12, 8).to(device).double()
    assert fuse(model, process_group=dist.group.WORLD).fused
    stock(whole).square().sum().backward()
    with without_kernels():
        model(own_slice(whole, rows())).square().sum().backward()
    for ours, theirs in zip(model.parameters(), stock.parameters(), strict=True):
        torch.testing.assert_close(summed(ours.grad), theirs.grad)


def check_compilation_and_checkpointing(device):
    module = GroupNormSiLU(4, 16, device=device, process_group=dist.group.WORLD)
    (input,) = trainable(own_slice(torch.randn(SHAPE).to(device), rows()))

    def model(input):
        return module(2 * input).sin()

    def step(function):
        output = function(input)
        return output, *torch.autograd.grad(output.sum(), (input, module.weight))

    expected = step(model)
    torch.testing.assert_close(step(torch.compile(model, backend="eager")), expected)
    with torch.device(device):  # a function mode, which must not cost the kernels
        torch.testing.assert_close(step(model), expected)
    assert stages() == BOTH_PASSES * 3
    selective = functools.partial(create_selective_checkpoint_contexts, [])
    for options in ({}, {"context_fn": selective}):
        checkpointed = functools.partial(checkpoint, model, use_reentrant=False, **options)
        torch.testing.assert_close(step(checkpointed), expected, rtol=1e-4, atol=1e-4)
    torch.compiler.reset()
    with pytest.raises(torch._dynamo.exc.Unsupported):
        torch.compile(model, backend="eager", fullgraph=True)(input)


def check_what_is_refused(device):
    module = GroupNormSiLU(4, 16, device=device, process_group=dist.group.WORLD)
    (input,) = trainable(torch.randn(SHAPE).to(device))
    torchscript = (
        (lambda: torch.jit.script(nn.Sequential(module)), "TorchScript cannot compile"),
        (lambda: torch.jit.trace(module, input), "cannot be exported or traced"),
    )
    for attempt, message in (
        *(torchscript if HAS_TORCHSCRIPT else ()),
        (lambda: torch.fx.symbolic_trace(module), "cannot be exported or traced"),
        (
            lambda: torch.export.export(module, (input,), strict=False),
            "cannot be exported or traced",
        ),
        (lambda: torch.func.vmap(module)(input[None]), "torch.func"),
        (lambda: torch.autograd.grad(module(input).sum(), input, create_graph=True), "double"),
    ):
        with pytest.raises(NotImplementedError, match=message):
            attempt()
    with pytest.raises(RuntimeError, match="divisible by num_groups"):
        group_norm(input, 5, process_group=dist.group.WORLD)


def across_ranks(device, samples=2, channels=8, num_groups=2, dtype=None, trains=False, **options):
    input = torch.randn(samples, channels, 6, dtype=dtype).to(device).requires_grad_(trains)
    return group_norm(input, num_groups, process_group=dist.group.WORLD, **options)


def collectives():
    return dist.group.WORLD._get_sequence_number_for_group()


DISAGREEMENTS = [
    ({"channels": 16}, "the number of channels.*: 8 on rank 0 of the group, but 16 on rank 1"),
    ({"samples": 3}, "the batch size"),
    ({"samples": 0}, "the batch size"),
    ({"samples": 5000}, "the batch size"),  # more than any message so far has room for
    ({"num_groups": 4}, "num_groups"),
    ({"eps": 1e-6}, "eps"),
    ({"dtype": torch.float64}, "float64"),
    ({"trains": True}, "gradients are needed"),
]


def check_ranks_that_disagree(device):
    """Whether the call is new to both ranks, to one of them, or to neither."""
    is_odd = dist.get_rank() == 1
    for change, message in DISAGREEMENTS:
        for agreed in ({}, change, None):
            with without_kernels():
                with pytest.raises(RuntimeError, match=f"disagree on .*{message}"):
                    across_ranks(device, **(change if is_odd else {}))
                if agreed is not None:
                    assert across_ranks(device, **agreed).isfinite().all()
    for change, message in (({"channels": 7}, "channels"), ({"activation": "?"}, "are valid")):
        own_error = "divisible by|activation must be"
        with pytest.raises((RuntimeError, ValueError), match=own_error if is_odd else message):
            across_ranks(device, **(change if is_odd else {}))
    output = across_ranks(device, trains=True)
    with pytest.raises(RuntimeError, match="the order of calls"):
        output.sum().backward() if is_odd else across_ranks(device, trains=True)

    before = collectives()
    across_ranks(device)
    assert collectives() == before + 1


def check_disagreement_without_waiting(device):
    """What happens under NCCL, which needs a GPU for each rank."""
    with mock.patch.object(gathering, "_waits_anyway", return_value=False):
        for channels in (8, 16, 8):
            assert across_ranks(device, channels=channels).isfinite().all()
        assert across_ranks(device, channels=8 + 8 * dist.get_rank()).isnan().all()
        with pytest.raises(RuntimeError, match="number of channels in an earlier call"):
            across_ranks(device)
        assert across_ranks(device).isfinite().all()


def check_no_host_synchronisation(device):
    input, weight, bias = trainable(*make(SHAPE, device))
    grad_output = torch.randn_like(input)

    def step():
        output = group_norm_silu(input, 4, weight, bias, process_group=dist.group.WORLD)
        return output.detach(), *torch.autograd.grad(output, (input, weight, bias), grad_output)

    expected = step()  # compiles, and connects NCCL
    torch.cuda.synchronize()
    torch.cuda._sleep(4 * 10**9)  # about two seconds
    slept = torch.cuda.Event()
    slept.record()
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not slept.query(), "the host waited for the GPU"
    assert all(map(torch.equal, actual, expected))
    assert stages() == BOTH_PASSES * 2


def check_cuda_graph(device):
    input, weight, bias = make(SHAPE, device)
    arguments = input, 4, weight, bias, torch.randn_like(input)

    def step():
        return results(group_norm_silu, *arguments, process_group=dist.group.WORLD)

    step()
    graph = torch.cuda.CUDAGraph()
    # NCCL's watchdog thread may query an event meanwhile, which the default mode forbids.
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        captured = step()
    input.normal_(3, 2)
    graph.replay()
    assert all(map(torch.equal, captured, step()))
    assert stages() == BOTH_PASSES * 3
    torch.cuda.synchronize()
    graph.reset()  # or destroying the process group would wait for it


@pytest.mark.parametrize("size", [2, 3])
def test_over_gloo(size, tmp_path):
    checks = [
        check_ranks_that_disagree,
        check_uneven_slices,
        check_empty_slices,
        check_one_value_per_group,
        check_hard_statistics,
        check_terms_in_half_precision,
        check_every_activation,
        check_terms_that_vary_in_space,
        check_a_rank_that_falls_back,
        check_ranks_that_need_different_gradients,
        check_statistics_have_the_same_bits,
        check_residual_and_padding,
        check_modules_and_their_copies,
        check_a_fused_model_trains,
    ]
    if size == 2:
        checks += [check_compilation_and_checkpointing, check_what_is_refused]
        checks += [check_disagreement_without_waiting] * HAS_GPU
    run_ranks(size, checks, tmp_path, kernels="gpu" if HAS_GPU else "simulator")


@pytest.mark.gpu
def test_over_nccl_with_one_rank(tmp_path):
    checks = [check_uneven_slices, check_no_host_synchronisation, check_cuda_graph]
    run_ranks(1, checks, tmp_path, kernels="gpu", backend="nccl")


@pytest.mark.parametrize("group", ["nccl", -100])  # new_group returns that to other ranks
def test_not_a_process_group(group):
    with pytest.raises(TypeError, match=f"process_group must be .* but got .*{group}"):
        GroupNormSiLU(2, 4, process_group=group)(torch.randn(2, 4, 3))


def test_a_module_pickled_without_the_attribute():
    module, input = GroupNormSiLU(2, 4), torch.randn(2, 4, 3)
    del module.process_group
    torch.testing.assert_close(pickle.loads(pickle.dumps(module))(input), unfused(input, 2))
