"""Turns a plan into kernel launches, and runs them on raw addresses."""

from .arguments import PARAMETERS, pack_geometry, thread_buffer
from .device import Device, KernelLaunch
from .errors import KernelError
from .geometry import Plan, Strategy
from .plan import candidates
from .problem import Problem, ceil_div
from .variant import AFFINE_GRADIENT_THREADS, AffineGradientsVariant, PassVariant

_pack = PARAMETERS.pack_into


def kernel_launches(plan: Plan) -> list[KernelLaunch]:
    problem = plan.problem
    launches = [
        KernelLaunch(
            PassVariant(
                backward=problem.backward,
                exchange=exchange,
                real=problem.real,
                input=problem.input,
                result=problem.result,
                affine=problem.affine,
                channels_last=problem.channels_last,
                width=plan.cut.width,
                bundle=plan.bundle,
                sm_threads=plan.sm_threads,
            ),
            plan.blocks,
            plan.threads,
            plan.shared_bytes,
            cluster_size=plan.team_size if plan.strategy is Strategy.CLUSTER else 1,
            cooperative=plan.strategy is Strategy.GRID,
        )
        for exchange in plan.strategy.value
    ]
    if plan.sum_rows:
        launches.append(
            KernelLaunch(
                AffineGradientsVariant(problem.real, problem.affine),
                ceil_div(problem.channels, plan.sum_columns),
                AFFINE_GRADIENT_THREADS,
                AFFINE_GRADIENT_THREADS * 2 * problem.real.size,
                dependent=True,
            )
        )
    return launches


def choose_plan(problem: Problem, device: Device) -> Plan:
    """The planner's best candidate that the device confirms it can run."""
    for plan in candidates(problem, device.limits):
        if all(device.can_run(launch) for launch in kernel_launches(plan)):
            return plan
    raise KernelError(f"no launch of {problem} fits {device.limits}. Please report this message")


class Launcher:
    """A plan with its kernels loaded and its geometry packed."""

    __slots__ = ("_geometry", "_starts", "plan", "scratch_bytes")

    def __init__(self, plan: Plan, device: Device) -> None:
        self.plan = plan
        self.scratch_bytes = plan.scratch_bytes
        self._geometry = pack_geometry(plan)
        self._starts = [device.bind(launch, plan) for launch in kernel_launches(plan)]

    def run(self, *tensors: float) -> None:
        """Takes the fields of ``Tensors`` in kernels/parameters.cuh, with 0 for an absent one."""
        memory, pointers = thread_buffer.memory_and_pointers
        _pack(memory, 0, *tensors, self._geometry)
        for start in self._starts:
            start(pointers)
