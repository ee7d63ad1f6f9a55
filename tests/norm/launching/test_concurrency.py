"""Threads, streams and CUDA graphs."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fused_groupnorm import group_norm_silu
from fused_groupnorm.norm.execution import dispatch

from checks import check, make, results

# Sizes at which real GPUs use teams that span the device, once and for several rounds.
LARGE = [(2, 320, 64, 64), (1, 128, 512, 512)]


def random_arguments(shape, device, layout):
    input, weight, bias = make(shape, device, torch.bfloat16, layout)
    return input, 8, weight, bias, torch.randn_like(input)


def test_threads_do_not_share_arguments(device):
    work = [random_arguments((2, 64, 8, 8), device, "contiguous") for _ in range(4)]
    expected = [results(group_norm_silu, *arguments) for arguments in work]

    def repeat(arguments, expected):
        outcomes = [results(group_norm_silu, *arguments) for _ in range(50)]
        return all(all(map(torch.equal, outcome, expected)) for outcome in outcomes)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(repeat, work, expected))


def test_endless_new_shapes_are_not_all_remembered(device, monkeypatch):
    monkeypatch.setattr(dispatch, "_CALLS_REMEMBERED", 10)
    storage = torch.randn(2, 8, 100, device=device)
    for length in range(4, 100, 2):
        group_norm_silu(storage[..., :length], 2)
    gc.collect()
    assert 0 < sum(type(thing) is dispatch.Call for thing in gc.get_objects()) <= 10


def assert_graph_replays(shape, device, layout):
    arguments = random_arguments(shape, device, layout)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # without a warm-up, so kernels may be loaded during capture
        captured = results(group_norm_silu, *arguments)
    for _ in range(3):
        for tensor in (arguments[0], *arguments[2:]):
            tensor.normal_()
        graph.replay()
        assert all(map(torch.equal, captured, check(*arguments)))


@pytest.mark.gpu
def test_graph_of_each_strategy_replays_with_new_data(device, force, layout, way):
    force(way)
    assert_graph_replays((3, 64, 20, 24), device, layout)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", LARGE, ids=str)
def test_large_graph_replays_with_new_data(device, layout, shape):
    assert_graph_replays(shape, device, layout)


@pytest.mark.gpu
def test_runs_on_the_current_stream_without_waiting(device, layout):
    arguments = random_arguments(LARGE[1], device, layout)
    expected = results(group_norm_silu, *arguments)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        late = torch.zeros_like(arguments[0])
        results(group_norm_silu, late, *arguments[1:])  # fills this stream's memory pool
        torch.cuda._sleep(500_000_000)
        late.copy_(arguments[0])
        outcome = results(group_norm_silu, late, *arguments[1:])
        assert not torch.cuda.current_stream().query()
    torch.cuda.synchronize()
    assert all(map(torch.equal, outcome, expected))


@pytest.mark.gpu
@pytest.mark.parametrize("shape", LARGE, ids=str)
def test_no_starvation_beside_other_streams(device, layout, shape):
    work = [random_arguments(shape, device, layout) for _ in range(2)]
    expected = [results(group_norm_silu, *arguments) for arguments in work]
    matrix = torch.randn(4096, 4096, device=device, dtype=torch.bfloat16)
    busy, *streams = (torch.cuda.Stream() for _ in range(3))
    torch.cuda.synchronize()
    outcomes = []
    for _ in range(10):
        with torch.cuda.stream(busy):
            for _ in range(4):
                matrix @ matrix
        for stream, arguments in zip(streams, work, strict=True):
            with torch.cuda.stream(stream):
                outcomes.append(results(group_norm_silu, *arguments))
    torch.cuda.synchronize()
    for outcome, wanted in zip(outcomes, expected * 10, strict=True):
        assert all(map(torch.equal, outcome, wanted))


@pytest.mark.gpu
def test_thread_without_a_current_context(device):
    from cuda.bindings import driver

    input = torch.randn(2, 64, 8, 8, device=device)
    expected = group_norm_silu(input, 8)
    group_norm_silu(-input, 8)  # leaves a block for the output in PyTorch's allocator
    _, primary = driver.cuCtxPopCurrent()
    try:
        output = group_norm_silu(input, 8)
    finally:
        driver.cuCtxSetCurrent(primary)
    assert torch.equal(output, expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensor_on_another_gpu(layout):
    check(*random_arguments(LARGE[0], torch.device("cuda", 1), layout))
    assert torch.cuda.current_device() == 0
