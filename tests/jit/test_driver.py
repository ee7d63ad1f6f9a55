"""What jit/driver.py asks of the CUDA driver, and what it makes of the answers."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fused_groupnorm import group_norm_silu
from fused_groupnorm.jit import devices
from fused_groupnorm.jit.errors import KernelError, LaunchRefusedError
from fused_groupnorm.jit.kernel import KernelLaunch
from fused_groupnorm.norm.launching.variant import ClearVariant
from fused_groupnorm.norm.planner import ranking
from fused_groupnorm.norm.planner.plan import Strategy

import stand_in_driver
from checks import unfused
from hardware import BY_ARCHITECTURE, GPUS, SMALL
from stand_in_driver import (
    DEFAULT_STREAM,
    GREEN,
    GREEN_STREAM,
    NO_CONTEXT,
    NOT_GREEN,
    OTHER_GPUS,
    OTHER_GPUS_GREEN,
    OTHER_STREAM,
    PRIMARY,
    Launch,
    StandInDriver,
)

PLAIN = KernelLaunch(ClearVariant(), blocks=32, threads=128, shared_bytes=2048)
COOPERATIVE = PLAIN._replace(cooperative=True)
TOO_LARGE = "CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE"
BAD_CLUSTER = "CUDA_ERROR_INVALID_CLUSTER_SIZE"
NO_MEMORY = "CUDA_ERROR_OUT_OF_MEMORY"


@pytest.fixture
def driver(monkeypatch):
    driver = StandInDriver(monkeypatch)
    driver.thread.contexts = [PRIMARY]
    return driver


@pytest.fixture
def gpu(driver):
    return driver.open()


def cluster(size):
    return PLAIN._replace(cluster_size=size)


def start(gpu, launch=PLAIN):
    gpu.bind(launch, "the plan")(1234)


def use_all_of(gpu):
    gpu.stream_limits()
    for launch in (PLAIN, COOPERATIVE, cluster(4)):
        assert gpu.can_run(launch)
        start(gpu, launch)


# ---- Opening a GPU


@pytest.mark.parametrize("capability", BY_ARCHITECTURE)
def test_limits_are_the_drivers(driver, capability):
    driver.capability, driver.limits = capability, BY_ARCHITECTURE[capability]
    gpu = driver.open()
    assert gpu.capability == capability
    assert gpu.limits == gpu.stream_limits() == driver.limits


@pytest.mark.parametrize("missing", ["CLOCK_RATE", "MEMORY_CLOCK_RATE", "GLOBAL_MEMORY_BUS_WIDTH"])
def test_gpu_that_reports_no_clock_or_bus_is_taken_for_an_ordinary_one(driver, missing):
    driver.attributes[missing] = 0
    limits = driver.open().limits
    assert 1000 <= limits.megahertz <= 3000
    assert 0.5 < limits.sm_bytes_per_cycle < 30


def test_gpu_may_lack_cooperative_launches(driver):
    driver.attributes["COOPERATIVE_LAUNCH"] = 0
    assert driver.open().limits.cooperative is False


@pytest.mark.parametrize(("capability", "attribute"), [(89, 1), (90, 0)])
def test_clusters_need_both_sm_90_and_the_attribute(driver, capability, attribute):
    driver.capability, driver.attributes["CLUSTER_LAUNCH"] = capability, attribute
    gpu = driver.open()
    driver.thread.stream = GREEN_STREAM
    assert gpu.limits.cluster_size == gpu.stream_limits().cluster_size == 1
    assert not driver.compiled


@pytest.mark.parametrize(("answer", "expected"), [(0, 1), (8, 8), (32, 16)])
def test_largest_cluster_is_one_that_the_kernels_can_use(driver, answer, expected):
    driver.limits = driver.limits._replace(cluster_size=answer)
    driver.attributes["CLUSTER_LAUNCH"] = 1
    assert driver.open().limits.cluster_size == expected


def test_failed_cluster_query_means_no_clusters(driver):
    driver.failures["cuOccupancyMaxPotentialClusterSize"] = "CUDA_ERROR_NOT_SUPPORTED"
    assert driver.open().limits == driver.limits._replace(cluster_size=1)


def test_old_gpu_is_refused(driver):
    driver.capability = 72
    with pytest.raises(KernelError, match=r"is sm_72\. Use sm_75 or newer"):
        driver.open()


def test_old_driver_is_refused(driver):
    driver.version = 11080
    with pytest.raises(KernelError, match=r"supports CUDA 11\.8\. Update the NVIDIA driver"):
        driver.open()


# ---- Failures and contexts


@pytest.mark.parametrize(
    "function",
    [
        "cuInit",
        "cuDeviceGet",
        "cuDevicePrimaryCtxRetain",
        "cuDeviceGetAttribute",
        "cuDriverGetVersion",
        "cuCtxPushCurrent",
        "cuCtxGetDevice",
        "cuModuleLoadData",
        "cuModuleGetFunction",
        "cuFuncSetAttribute",
        "cuGreenCtxGetDevResource",
        "cuOccupancyMaxActiveBlocksPerMultiprocessor",
    ],
)
def test_failed_call_names_its_status_and_leaves_the_contexts_alone(driver, function):
    driver.thread.contexts, driver.failures[function] = [OTHER_GPUS, GREEN], NO_MEMORY
    with pytest.raises(KernelError, match=NO_MEMORY):
        use_all_of(driver.open())
    assert driver.thread.contexts == [OTHER_GPUS, GREEN]


@pytest.mark.parametrize(
    ("current", "expected"),
    [
        pytest.param(NO_CONTEXT, PRIMARY, id="none"),
        pytest.param(PRIMARY, PRIMARY, id="primary"),
        pytest.param(NOT_GREEN, PRIMARY, id="not green"),
        pytest.param(OTHER_GPUS, PRIMARY, id="other GPU's"),
        pytest.param(OTHER_GPUS_GREEN, PRIMARY, id="other GPU's green"),
        pytest.param(GREEN, GREEN, id="green"),
    ],
)
def test_launches_in_the_primary_context_unless_a_green_one_is_current(driver, current, expected):
    contexts = [current] if current != NO_CONTEXT else []
    driver.thread.contexts = contexts.copy()
    use_all_of(driver.open())
    assert {launch.context for launch in driver.launches} == {expected}
    assert driver.thread.contexts == contexts


def test_failed_launch_leaves_the_contexts_alone(driver, gpu):
    driver.thread.contexts, driver.failures["cuLaunchKernelEx"] = [OTHER_GPUS], NO_MEMORY
    with pytest.raises(RuntimeError, match=NO_MEMORY):
        start(gpu)
    assert driver.thread.contexts == [OTHER_GPUS]


@pytest.mark.parametrize("context", [PRIMARY, GREEN])
def test_launch_in_the_current_context_is_one_call(driver, gpu, context):
    driver.thread.contexts = [context]
    bound = gpu.bind(PLAIN, None)
    driver.calls.clear()
    bound(1234)
    assert driver.calls == ["cuLaunchKernelEx"]


# ---- Green contexts


@pytest.mark.parametrize(
    ("context", "stream"),
    [(PRIMARY, GREEN_STREAM), (NO_CONTEXT, GREEN_STREAM), (GREEN, DEFAULT_STREAM)],
)
def test_green_stream_has_its_own_limits(driver, gpu, context, stream):
    driver.thread.contexts, driver.thread.stream = [context], stream
    assert gpu.stream_limits() == driver.green_limits
    assert gpu.limits == driver.limits


def test_gpu_opened_in_a_green_context_has_the_limits_of_the_whole(driver):
    driver.thread.contexts = [GREEN]
    assert driver.open().limits == driver.limits


def test_driver_is_asked_for_green_contexts_from_12_4(driver):
    driver.thread.stream = GREEN_STREAM
    driver.version = 12030
    assert driver.open().stream_limits() == driver.limits
    driver.version = 12040
    assert driver.open().stream_limits() == driver.green_limits


def test_stream_that_cannot_be_asked_has_the_whole_gpu(driver, gpu):
    driver.thread.stream = GREEN_STREAM
    driver.failures["cuStreamGetGreenCtx"] = "CUDA_ERROR_NOT_SUPPORTED"
    assert gpu.stream_limits() == driver.limits


# ---- What can run


@pytest.mark.parametrize(("stream", "largest"), [(DEFAULT_STREAM, 8), (GREEN_STREAM, 4)])
def test_cluster_must_fit_the_stream(driver, stream, largest):
    driver.limits, driver.thread.stream = GPUS["RTX 5090"], stream
    gpu = driver.open()
    assert gpu.can_run(cluster(largest))
    assert not gpu.can_run(cluster(largest + 1))


def test_cluster_cannot_run_if_its_query_fails(driver, gpu):
    driver.failures["cuOccupancyMaxActiveClusters"] = BAD_CLUSTER
    assert not gpu.can_run(cluster(2))


def test_only_a_cluster_beyond_eight_needs_the_drivers_permission(driver, gpu):
    assert gpu.can_run(cluster(16))
    driver.failures["cuFuncSetAttribute"] = "CUDA_ERROR_NOT_SUPPORTED"
    assert not gpu.can_run(cluster(9))
    assert gpu.can_run(cluster(8))


@pytest.mark.parametrize(("stream", "sm_count"), [(DEFAULT_STREAM, 132), (GREEN_STREAM, 16)])
def test_cooperative_launch_must_fit_the_stream_at_once(driver, gpu, stream, sm_count):
    driver.thread.stream, driver.blocks_per_sm = stream, 3
    assert gpu.can_run(COOPERATIVE._replace(blocks=3 * sm_count))
    assert not gpu.can_run(COOPERATIVE._replace(blocks=3 * sm_count + 1))
    assert gpu.can_run(PLAIN._replace(blocks=3 * sm_count + 1))


def test_block_may_use_all_shared_memory_and_no_more(gpu):
    assert gpu.can_run(PLAIN._replace(shared_bytes=gpu.limits.shared_per_block))
    assert not gpu.can_run(PLAIN._replace(shared_bytes=gpu.limits.shared_per_block + 1))


# ---- Loading and launching


def test_launch_reaches_the_driver_as_described(driver, gpu):
    driver.thread.stream = OTHER_STREAM
    start(gpu)
    assert driver.launches == [
        Launch(PLAIN.variant, PRIMARY, OTHER_STREAM, (32, 1, 1), (128, 1, 1), 2048, {}, 1234)
    ]


@pytest.mark.parametrize(
    ("capability", "launch", "attributes"),
    [
        (90, cluster(4), {"CLUSTER_DIMENSION": (4, 1, 1)}),
        (80, COOPERATIVE, {"COOPERATIVE": 1}),
        (89, PLAIN._replace(dependent=True), {}),
        (90, PLAIN._replace(dependent=True), {"PROGRAMMATIC_STREAM_SERIALIZATION": 1}),
        (
            100,
            cluster(2)._replace(dependent=True),
            {"CLUSTER_DIMENSION": (2, 1, 1), "PROGRAMMATIC_STREAM_SERIALIZATION": 1},
        ),
    ],
)
def test_launch_has_the_attributes_that_the_gpu_knows(driver, capability, launch, attributes):
    driver.capability = capability
    start(driver.open(), launch)
    assert [launch.attributes for launch in driver.launches] == [attributes]


def test_function_is_compiled_and_loaded_once(driver, gpu):
    use_all_of(gpu)
    assert (
        driver.compiled == driver.modules == [stand_in_driver.runtime.EmptyVariant(), PLAIN.variant]
    )


def test_threads_compile_side_by_side_and_load_once(driver, gpu):
    driver.on_compile = threading.Barrier(4, timeout=10).wait
    load = driver.cuModuleLoadData

    def slow_load(binary):
        threading.Event().wait(0.05)  # lets the others in, if they can get in
        return load(binary)

    driver.cuModuleLoadData = slow_load
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(start, [gpu] * 4))
    assert driver.modules.count(PLAIN.variant) == 1
    assert [launch.context for launch in driver.launches] == [PRIMARY] * 4


def test_failed_load_is_tried_again(driver, gpu):
    driver.failures["cuModuleLoadData"] = NO_MEMORY
    with pytest.raises(KernelError):
        start(gpu)
    driver.failures.clear()
    start(gpu)
    assert [launch.variant for launch in driver.launches] == [PLAIN.variant]


# ---- Refused launches


def refuse(driver, gpu, launch, status):
    driver.failures["cuLaunchKernelEx"] = status
    with pytest.raises(LaunchRefusedError, match=status):
        start(gpu, launch)


@pytest.mark.parametrize("context", [PRIMARY, NO_CONTEXT])
@pytest.mark.parametrize(
    ("launch", "status", "change"),
    [
        (COOPERATIVE, TOO_LARGE, {"cooperative": False}),
        (cluster(16), BAD_CLUSTER, {"cluster_size": 8}),
        (cluster(2), BAD_CLUSTER, {"cluster_size": 1}),
    ],
)
def test_refusal_narrows_only_its_own_stream(driver, gpu, context, launch, status, change):
    driver.thread.contexts = [context]
    refuse(driver, gpu, launch, status)
    assert gpu.stream_limits() == driver.limits._replace(**change)
    driver.thread.stream = OTHER_STREAM
    assert gpu.stream_limits() == gpu.limits == driver.limits
    driver.thread.contexts, driver.thread.stream = [GREEN], DEFAULT_STREAM
    assert gpu.stream_limits() == driver.green_limits


def test_later_refusal_never_widens_the_limits(driver, gpu):
    refuse(driver, gpu, cluster(4), BAD_CLUSTER)
    refuse(driver, gpu, COOPERATIVE, TOO_LARGE)
    refuse(driver, gpu, cluster(16), BAD_CLUSTER)  # as a call that was planned earlier may be
    assert gpu.stream_limits() == driver.limits._replace(cluster_size=2, cooperative=False)


@pytest.mark.parametrize(
    ("launch", "status"),
    [
        (COOPERATIVE, NO_MEMORY),
        (cluster(4), NO_MEMORY),
        (cluster(4), TOO_LARGE),
        (COOPERATIVE, BAD_CLUSTER),
    ],
)
def test_failure_that_no_other_plan_avoids_is_no_refusal(driver, gpu, launch, status):
    driver.failures["cuLaunchKernelEx"] = status
    with pytest.raises(RuntimeError, match=rf"launch failed \({status}\): the plan") as failure:
        start(gpu, launch)
    assert failure.type is RuntimeError
    assert gpu.stream_limits() == driver.limits


# ---- Whole calls. No kernel runs, so their results mean nothing.


@pytest.fixture
def input(driver, monkeypatch):
    """On the CPU, and yet given to the driver."""
    driver.limits, driver.blocks_per_sm = SMALL, SMALL.blocks_per_sm
    gpu = driver.open()
    monkeypatch.setattr(devices, "KERNEL_DEVICE_TYPES", ("cpu",))
    monkeypatch.setattr(devices, "open_device", lambda _: gpu)
    return torch.zeros(1, 8, 64, 64, requires_grad=True)


def pass_of(input, name):
    """A function that runs the forward or the backward pass, and nothing else."""
    if name == "forward":
        return lambda: group_norm_silu(input, 2)
    output = group_norm_silu(input, 2)
    return lambda: torch.autograd.grad(output, input, torch.ones_like(output), retain_graph=True)


@pytest.mark.parametrize("name", ["forward", "backward"])
@pytest.mark.parametrize(
    ("strategy", "attribute", "status"),
    [
        (Strategy.GRID, "COOPERATIVE", TOO_LARGE),
        (Strategy.CLUSTER, "CLUSTER_DIMENSION", BAD_CLUSTER),
    ],
    ids=["grid", "cluster"],
)
def test_refused_call_goes_on_to_another_plan_and_remembers_it(
    driver, input, monkeypatch, name, strategy, attribute, status
):
    def candidates(problem, limits):
        return sorted(ranking.candidates(problem, limits), key=lambda p: p.strategy is not strategy)

    monkeypatch.setattr("fused_groupnorm.norm.launching.launcher.candidates", candidates)
    run = pass_of(input, name)
    driver.launches.clear()
    driver.refuses = lambda launch: attribute in launch.attributes and status
    run()
    accepted = driver.launches.copy()
    assert driver.refused
    assert {launch.variant.backward for launch in accepted if hasattr(launch.variant, "team")} == {
        name == "backward"
    }

    driver.calls.clear()
    run()
    assert driver.launches == 2 * accepted
    assert [call for call in driver.calls if call != "cuCtxGetCurrent"] == [
        "cuLaunchKernelEx"
    ] * len(accepted)

    driver.refuses, driver.thread.stream = lambda _: None, OTHER_STREAM
    driver.launches.clear()
    run()
    assert attribute in driver.launches[0].attributes


@pytest.mark.parametrize("name", ["forward", "backward"])
def test_failed_launch_is_not_hidden_by_the_fallback(driver, input, monkeypatch, name):
    monkeypatch.setenv("FUSED_GROUPNORM_STRICT", "0")
    run = pass_of(input, name)
    driver.refuses = lambda _: "CUDA_ERROR_ILLEGAL_ADDRESS"
    with pytest.raises(RuntimeError, match="CUDA_ERROR_ILLEGAL_ADDRESS"):
        run()
    assert len(driver.refused) == 1


def test_failed_load_falls_back_to_pytorchs_ops(driver, input, monkeypatch):
    monkeypatch.setenv("FUSED_GROUPNORM_STRICT", "0")
    driver.failures["cuModuleLoadData"] = NO_MEMORY
    input = torch.randn_like(input)
    with pytest.warns(RuntimeWarning, match=NO_MEMORY):
        output = group_norm_silu(input, 2)
    torch.testing.assert_close(output, unfused(input, 2))
