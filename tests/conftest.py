"""Points the tests at the GPU if there is one, and otherwise at the simulator."""

import functools
import gc
import os
import random

import pytest
import torch

from fused_groupnorm.convolution import launch
from fused_groupnorm.fusing.traced import tracing, versions
from fused_groupnorm.graph.ops import norm_ops, routes
from fused_groupnorm.jit import devices, errors
from fused_groupnorm.norm.execution import dispatch
from fused_groupnorm.norm.launching import launcher, tuned_plans
from fused_groupnorm.norm.planner import ranking, search
from fused_groupnorm.norm.planner.plan import Strategy
from fused_groupnorm.norm.planner.problem import Norm
from fused_groupnorm.strided import launch as strided

from hardware import GPUS, HAS_GPU, SMALL, TINY
from simt import Simulator
from ways import WAYS, way_of

os.environ["FUSED_GROUPNORM_STRICT"] = "1"
torch.set_num_threads(1)  # the tensors are small, and pytest may run a process per core


def pytest_addoption(parser):
    parser.addoption(
        "--no-clusters", action="store_true", help="plan as for a GPU without clusters"
    )


@pytest.hookimpl(tryfirst=True)  # before -m chooses
def pytest_collection_modifyitems(items):
    """The simulator compiles slowly, so there each test of `any_path` takes every other way."""
    for item in () if HAS_GPU else items:
        path = getattr(item, "callspec", None) and item.callspec.params.get("any_path")
        if path in WAYS and (list(WAYS).index(path) + len(item.originalname)) % 2:
            item.add_marker("wide")


def pytest_collection_finish():
    gc.set_threshold(50_000)


def pytest_report_header():
    return f"kernels run on: {torch.cuda.get_device_name() if HAS_GPU else 'the CPU simulator'}"


def pytest_runtest_setup(item):
    # The libraries' millions of objects never die, and each trace ends with a search of them.
    gc.collect()
    gc.freeze()
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs an NVIDIA GPU")
    if item.get_closest_marker("simulator") and HAS_GPU:
        pytest.skip("tests the simulator, which is not used where there is a GPU")


@pytest.fixture(autouse=True)
def _fresh_state(request, monkeypatch):
    torch.manual_seed(0)
    dispatch.forget_calls()
    versions.forget_all()
    monkeypatch.setattr(tracing, "_have_adapters_changed", False)
    monkeypatch.setattr(errors, "_warned", set())
    routes.forget_routes()
    monkeypatch.setattr(devices, "_failed", set())
    if request.path.name != "test_autotune.py":  # what the user has tuned must not steer a test
        monkeypatch.setattr(tuned_plans, "_ranks", dict)
    if request.config.getoption("--no-clusters"):
        monkeypatch.setattr(
            launcher,
            "candidates",
            lambda problem, limits: ranking.candidates(problem, limits._replace(cluster_size=1)),
        )


@pytest.fixture(scope="session")
def simulator():
    return Simulator(TINY, capacity=SMALL)


@pytest.fixture
def launches(monkeypatch):
    """The plans that have run so far."""
    plans, run = [], launcher.Launcher.run

    def recording_run(self, *tensors):
        plans.append(self.plan)
        run(self, *tensors)

    monkeypatch.setattr(launcher.Launcher, "run", recording_run)
    return plans


@pytest.fixture
def as_if_large(monkeypatch):
    """Has small tensors go the way of large ones. Gives the strided kernel's variants that run."""
    variants, start = [], strided._start

    def recording(plan, *rest):
        variants.append(plan.launch.variant)
        start(plan, *rest)

    monkeypatch.setattr(strided, "_start", recording)
    monkeypatch.setattr(strided, "FEWEST_ELEMENTS", 1)
    monkeypatch.setattr(norm_ops, "FEWEST_TO_SUM", 0)
    return variants


@pytest.fixture
def device(monkeypatch, simulator):
    """A device whose tensors get the real kernels."""
    if HAS_GPU:
        return torch.device("cuda", 0)
    monkeypatch.setattr(devices, "KERNEL_DEVICE_TYPES", ("cpu",))
    monkeypatch.setattr(devices, "open_device", lambda _: simulator)
    return torch.device("cpu")


@pytest.fixture(scope="session")
def hopper_simulator():
    return Simulator(GPUS["H100"]._replace(sm_count=3), capability=90)


@pytest.fixture
def hopper(monkeypatch, hopper_simulator):
    """A device that also runs the convolution kernel."""
    launch.forget_launchers()
    if HAS_GPU:
        if torch.cuda.get_device_capability() != (9, 0):
            pytest.skip("needs sm_90")
        return torch.device("cuda", 0)
    monkeypatch.setattr(devices, "KERNEL_DEVICE_TYPES", ("cpu",))
    monkeypatch.setattr(devices, "open_device", lambda _: hopper_simulator)
    return torch.device("cpu")


@pytest.fixture
def force(request, monkeypatch):
    """force(way) has later calls take a random plan of that way for the tiny device."""
    rng = random.Random(request.node.name)

    def force(way, accept=lambda _: True):
        if way.strategy is Strategy.CLUSTER and (
            request.config.getoption("--no-clusters")
            or (HAS_GPU and torch.cuda.get_device_capability() < (9, 0))
        ):
            pytest.skip("no clusters")

        @functools.cache  # like the planner, it gives a problem the same plan each time
        def candidates(problem, _):
            if problem.norm is not Norm.GROUP:  # it has a single way
                return ranking.candidates(problem, TINY)
            limits = SMALL if way.in_registers else TINY
            plans = [p for p in search.plans(problem, limits) if way_of(p) == way and accept(p)]
            assert plans, f"no such {way} plan for {problem}"
            return [ranking.with_hints(rng.choice(plans), limits)]

        monkeypatch.setattr(launcher, "candidates", candidates)
        dispatch.forget_calls()

    return force


@pytest.fixture(params=["planned", *WAYS, "cpu", "reference"])
def any_path(request, force, launches, monkeypatch):
    """A device, with calls steered down each path in turn: the contract holds on all of them."""
    if request.param == "reference":  # as on MPS or ROCm
        monkeypatch.setattr(dispatch, "CpuCall", lambda *_: None)
    if request.param in ("cpu", "reference"):
        yield torch.device("cpu")
        assert not launches
        return
    device = request.getfixturevalue("device")
    if request.param != "planned":
        force(WAYS[request.param])
    yield device
    assert launches


@pytest.fixture(params=WAYS)
def way(request):
    return WAYS[request.param]


@pytest.fixture(params=["contiguous", "channels_last"])
def layout(request):
    return request.param


@pytest.fixture(
    params=[torch.float16, torch.bfloat16, torch.float32, torch.float64],
    ids=lambda dtype: str(dtype).removeprefix("torch."),
)
def dtype(request):
    return request.param
