"""Streams that own only a part of the GPU."""

import contextlib

import pytest
import torch

from fused_groupnorm import group_norm_silu
from fused_groupnorm.jit import devices
from fused_groupnorm.norm.planner.plan import Strategy

from checks import check, make, results

pytestmark = pytest.mark.gpu

SHAPES = [(2, 640, 64, 64), (1, 512, 128, 128), (1, 256, 24, 24), (1, 128, 512, 512)]


def ok(reply):
    assert not reply[0], reply[0]
    return reply[1] if len(reply) > 1 else None


@contextlib.contextmanager
def green_stream(sm_count, *, as_context=False):
    """Gives the number of SMs, which the driver may round up."""
    from cuda.bindings import driver

    torch.cuda.synchronize()
    gpu, kind = ok(driver.cuDeviceGet(0)), driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM
    whole = ok(driver.cuDeviceGetDevResource(gpu, kind))
    (part,) = ok(driver.cuDevSmResourceSplitByCount(1, whole, 0, sm_count))
    flags = driver.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
    green = ok(driver.cuGreenCtxCreate(ok(driver.cuDevResourceGenerateDesc([part], 1)), gpu, flags))
    with contextlib.ExitStack() as stack:
        if as_context:
            ok(driver.cuCtxPushCurrent(ok(driver.cuCtxFromGreenCtx(green))))
            stack.callback(driver.cuCtxPopCurrent)
            # Autograd's own threads would not have this context.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        else:
            flags = driver.CUstream_flags.CU_STREAM_NON_BLOCKING
            stream = torch.cuda.ExternalStream(
                int(ok(driver.cuGreenCtxStreamCreate(green, flags, 0)))
            )
            stack.enter_context(torch.cuda.stream(stream))
        yield part.sm.smCount
        torch.cuda.current_stream().synchronize()


def arguments_for(shape, device, layout):
    input, weight, bias = make(shape, device, torch.bfloat16, layout)
    return input, 32, weight, bias, torch.randn_like(input)


@pytest.mark.parametrize("as_context", [False, True])
@pytest.mark.parametrize("sm_count", [8, 40])
def test_plans_fit_the_stream(device, launches, layout, sm_count, as_context):
    work = [arguments_for(shape, device, layout) for shape in SHAPES]
    on_whole = [results(group_norm_silu, *arguments) for arguments in work]
    plans, gpu = list(launches), devices.open_device(device)
    with green_stream(sm_count, as_context=as_context) as granted:
        assert gpu.stream_limits().sm_count == granted
        for arguments in work:
            check(*arguments)
        assert gpu.stream_limits().cooperative, "a launch was refused"
    launches.clear()
    for arguments, expected in zip(work, on_whole, strict=True):
        assert all(map(torch.equal, results(group_norm_silu, *arguments), expected))
    assert launches == plans


def test_graph_is_captured_without_a_warm_up(device, layout):
    arguments, graph = arguments_for(SHAPES[1], device, layout), torch.cuda.CUDAGraph()
    with green_stream(16):
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
            captured = results(group_norm_silu, *arguments)
        graph.replay()
        assert all(map(torch.equal, captured, check(*arguments)))


def test_launch_waits_on_a_green_contexts_default_stream(device):
    input, *rest, _ = arguments_for(SHAPES[2], device, "contiguous")
    with green_stream(16, as_context=True):
        expected, late = group_norm_silu(input, *rest), torch.zeros_like(input)
        group_norm_silu(late, *rest)  # leaves a block for the output in PyTorch's allocator
        torch.cuda._sleep(200_000_000)
        assert torch.equal(group_norm_silu(late.copy_(input), *rest), expected)


def test_refused_launch_is_planned_again_and_remembered(device, launches, monkeypatch):
    """With the green context hidden, as other limits on a stream are."""
    from fused_groupnorm.jit.driver import Gpu

    gpu = Gpu(device.index)
    monkeypatch.setattr(devices, "open_device", lambda _: gpu)
    monkeypatch.setattr(gpu, "_green_context", lambda _: None)
    monkeypatch.setattr(gpu, "can_run", lambda launch, ask=gpu.can_run: ask(launch) or True)
    layouts = "contiguous", "channels_last"
    work = [arguments_for(shape, device, layout) for shape in SHAPES for layout in layouts]
    with green_stream(8):
        for arguments in work:
            check(*arguments)
        assert len(launches) > 2 * len(work)
        assert not gpu.stream_limits().cooperative
        launches.clear()
        for arguments in work:
            check(*arguments)
    assert len(launches) == 2 * len(work)
    assert Strategy.GRID not in {plan.strategy for plan in launches}
    assert gpu.stream_limits() == gpu.limits


def test_largest_cluster_is_the_devices(device):
    expected = {9: 16, 10: 16, 12: 8}.get(torch.cuda.get_device_capability()[0], 1)
    assert devices.open_device(device).limits.cluster_size == expected
