"""NVRTC builds the kernels for every supported GPU. None is needed for that."""

import itertools
import re

import pytest
import torch
from builds import machine_code, spilled_bytes

from fused_groupnorm.cli.bench.cases import scorecard
from fused_groupnorm.cli.bench.precompile import variants_of
from fused_groupnorm.jit import compiler
from fused_groupnorm.jit.errors import KernelError
from fused_groupnorm.norm.launching.launcher import kernel_launches
from fused_groupnorm.norm.launching.parameters import LIBRARY
from fused_groupnorm.norm.launching.variant import SumRowsVariant
from fused_groupnorm.norm.planner.plan import Strategy
from fused_groupnorm.norm.planner.problem import (
    ABSENT,
    BFLOAT16,
    DOUBLE,
    FLOAT,
    HALF,
    Border,
    Gradient,
    Norm,
    Padding,
    Problem,
    SmallGradients,
    Stage,
    Streams,
)
from fused_groupnorm.norm.planner.ranking import candidates
from fused_groupnorm.norm.spec.activations import DEFINITIONS

from hardware import BY_ARCHITECTURE
from ways import WAYS, way_of

every_architecture = pytest.mark.parametrize(
    "architecture", [pytest.param(number, marks=pytest.mark.matrix) for number in BY_ARCHITECTURE]
)


@pytest.fixture(autouse=True)
def _needs_nvrtc():
    if torch.version.cuda is None:
        pytest.skip("a CPU build of PyTorch brings no NVRTC")


@every_architecture
def test_every_strategy_compiles(architecture):
    limits = BY_ARCHITECTURE[architecture]
    scalars, activations = [HALF, BFLOAT16, FLOAT, DOUBLE], [d.struct for d in DEFINITIONS.values()]
    variants = set()
    for number, (way, backward) in enumerate(itertools.product(WAYS.values(), (False, True))):
        if way.strategy is Strategy.CLUSTER and limits.cluster_size == 1:
            continue
        number += architecture
        scalar, last = scalars[number % 4], number // 2 % 2 == 0
        problem = Problem(2, 64, 121, 8, last, scalar, scalar, scalar, 16, backward)._replace(
            gradients=SmallGradients(affine=Gradient(backward)),
            activation=activations[number % len(activations)],
            add=scalar if number % 3 else ABSENT,
            modulation=ABSENT if number % 3 else scalar,
            stage=list(Stage)[number % 3] if way.strategy is Strategy.SPLIT else Stage.WHOLE,
        )
        plan = next(p for p in candidates(problem, limits) if way_of(p) == way)
        variants |= {launch.variant for launch in kernel_launches(plan)}
    assert len(variants) >= 10
    for variant in variants:
        spilled_bytes(variant, architecture)


@every_architecture
def test_neighbours_and_the_rms_norm_compile(architecture):
    limits, streams = BY_ARCHITECTURE[architecture], Streams(HALF, HALF, HALF, rounds_sum=True)
    problem = Problem(2, 64, 4096, 8, architecture % 2 == 0, HALF, HALF, HALF)
    forward = problem._replace(
        padding=Padding(Border.REFLECT, (1, 64, 64), ((0, 0), (1, 1), (1, 1)))
    )
    backward = problem._replace(backward=True, streams=Streams(sum_gradient=HALF))
    for problem in (forward._replace(streams=streams), backward):
        launch = kernel_launches(next(candidates(problem, limits)))[-1]
        spilled_bytes(launch.variant, architecture)
    for problem in (forward, backward):
        plan = next(candidates(problem._replace(groups=1, norm=Norm.RMS), limits))
        spilled_bytes(kernel_launches(plan)[0].variant, architecture)


def scorecard_variants(architecture):
    problems = [case.problem(backward) for case in scorecard() for backward in (False, True)]
    return set().union(*(variants_of(p, BY_ARCHITECTURE[architecture]) for p in problems))


@pytest.mark.matrix
@pytest.mark.parametrize(
    "architecture",
    [pytest.param(number, marks=[pytest.mark.wide] * (number != 90)) for number in BY_ARCHITECTURE],
)
def test_scorecard_kernels_do_not_spill(architecture):
    variants = scorecard_variants(architecture)
    if architecture == 89:  # a kernel gets the same registers there as on sm_86
        variants -= scorecard_variants(86)
    spills = {v: size for v in variants if (size := spilled_bytes(v, architecture))}
    assert spills == {}


def test_sum_rows_reads_its_parameters_before_it_waits(tmp_path):
    """The first read of each 64 bytes of them is slow, and should overlap the backward kernel."""
    code = machine_code(SumRowsVariant(FLOAT, (HALF, ABSENT, ABSENT)), 90, tmp_path)
    before, after = (
        {int(offset, 16) // 64 for offset in re.findall(r"c\[0x0\]\[(0x\w+)\]", part)}
        for part in code.split("ACQBULK")
    )
    assert after
    assert after <= before


@pytest.mark.parametrize("architecture", [80, 90, 100, 120])
def test_copies_with_a_cache_policy_are_legal(architecture, tmp_path):
    """See copy_async in ptx.cuh. The illegal form adds a uniform register to the target."""
    problem = Problem(1, 512, 65536, 32, False, BFLOAT16, BFLOAT16, BFLOAT16, backward=True)
    problem = problem._replace(gradients=SmallGradients(affine=Gradient.SHARED))
    plans = candidates(problem, BY_ARCHITECTURE[architecture])
    plan = next(plan for plan in plans if plan.strategy is Strategy.LAGGED)
    code = machine_code(kernel_launches(plan)[1].variant, architecture, tmp_path)
    copies = re.findall(r"LDGSTS[^;]*", code)
    assert copies
    assert [copy for copy in copies if re.search(r"\+UR|desc\[UR\d*[13579]\]", copy)] == []


def test_gpu_newer_than_the_compiler_gets_ptx():
    target = compiler.target_for(990)
    problem = Problem(1, 8, 64, 2, False, FLOAT, FLOAT, FLOAT)
    launch = kernel_launches(next(candidates(problem, BY_ARCHITECTURE[120])))[0]
    assert (
        b".entry fused_groupnorm"
        in compiler.compile_source(launch.variant.source(), LIBRARY, target)[0]
    )


def test_compiler_error_carries_the_log():
    with pytest.raises(KernelError, match="planted"):
        compiler.compile_source("#error planted", LIBRARY, "sm_80")
