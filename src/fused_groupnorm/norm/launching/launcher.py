"""Turns a plan into kernel launches, and runs them on raw addresses."""

from collections.abc import Mapping, Sequence
from itertools import chain, islice

from ...jit.errors import KernelError
from ...jit.kernel import Device, KernelLaunch
from ...jit.limits import DeviceLimits
from ..planner.constants import SMALL_KERNEL_THREADS
from ..planner.plan import (
    CLEARED_BYTES,
    Kernel,
    Plan,
    Strategy,
    bundle_channels,
    bundles_are_groups,
    chunk_steps,
    most_groups,
    sums_bytes,
    thread_edges,
)
from ..planner.problem import Problem, Stage
from ..planner.ranking import candidates
from .arguments import Packer, pack_geometry, thread_buffer
from .variant import (
    ClearVariant,
    ExportVariant,
    PassVariant,
    PositionVariant,
    SumRowsVariant,
    family_types,
)

# The C++ class that implements each strategy. The ring kernel is launched once for each name
# listed.
_REGISTER_TEAMS = {
    Strategy.BLOCK: "BlockSum",
    Strategy.CLUSTER: "ClusterSum",
    Strategy.GRID: "GridSum",
    Strategy.LAGGED: "BlockSum",
}
_RING_TEAMS = {
    (Strategy.BLOCK, Stage.WHOLE): ["WithinBlock"],
    (Strategy.CLUSTER, Stage.WHOLE): ["WithinCluster"],
    (Strategy.GRID, Stage.WHOLE): ["WithinGrid"],
    (Strategy.SPLIT, Stage.WHOLE): ["SplitReduce", "SplitApply"],
    (Strategy.SPLIT, Stage.REDUCE): ["SplitReduce"],
    (Strategy.SPLIT, Stage.APPLY): ["ImportTotals"],
}


def kernel_launches(plan: Plan) -> list[KernelLaunch]:
    """The kernels that the plan runs, helpers included, in the order of their launch."""
    problem, strategy = plan.problem, plan.strategy
    if plan.register_steps:
        teams = [_REGISTER_TEAMS[strategy]]
    else:
        teams = _RING_TEAMS[strategy, problem.stage]
    if not problem.has_output:
        teams = [team for team in teams if team != "SplitApply"]
    launches = [
        KernelLaunch(
            _position_variant(plan)
            if plan.kernel is Kernel.POSITIONS
            else _pass_variant(plan, team),
            plan.blocks,
            plan.threads,
            plan.shared_bytes,
            cluster_size=plan.team_size if strategy is Strategy.CLUSTER else 1,
            cooperative=strategy is Strategy.GRID,
            dependent=strategy is Strategy.LAGGED,
        )
        for team in teams
    ]
    if strategy is Strategy.LAGGED:
        blocks = plan.exchange_bytes // CLEARED_BYTES
        launches.insert(0, KernelLaunch(ClearVariant(), blocks, SMALL_KERNEL_THREADS, 0))
    if problem.stage is Stage.REDUCE:
        export = ExportVariant(problem.backward, problem.real)
        launches.append(KernelLaunch(export, plan.teams, SMALL_KERNEL_THREADS, 0, dependent=True))
    if blocks := plan.row_blocks:
        launches.append(
            KernelLaunch(
                SumRowsVariant(problem.real, family_types(problem)),
                blocks,
                SMALL_KERNEL_THREADS,
                SMALL_KERNEL_THREADS * sums_bytes(problem, 1),
                dependent=True,
            )
        )
    return launches


def _pass_variant(plan: Plan, team: str) -> PassVariant:
    problem, width = plan.problem, plan.partition.width
    edges = thread_edges(problem, plan.partition)
    if plan.kernel is Kernel.RING:  # edges are too cheap there to compile a variant without them
        edges = int(not problem.channels_last and width > 1 and not problem.is_padded)
    return PassVariant(
        kernel=plan.kernel,
        backward=problem.backward,
        team=team,
        activation=problem.activation,
        real=problem.real,
        input=problem.input,
        result=problem.result,
        families=family_types(problem),
        streams=problem.streams,
        smallest_element=problem.element_bytes.smallest,
        border=problem.padding.border,
        channels_last=problem.channels_last,
        width=width,
        bundle=bundle_channels(problem, width),
        bundles_are_groups=plan.register_steps > 0 and bundles_are_groups(problem, plan.partition),
        has_packed_rows=problem.packed_rows > 1,
        groups_interleave=problem.groups_interleave,
        has_replicas=plan.replicas > 1,
        thread_edges=edges,
        chunk_steps=plan.register_steps or chunk_steps(problem, width),
        register_steps=plan.register_steps,
        most_groups=most_groups(plan.partition.set_groups) if plan.register_steps else 0,
        sm_threads=plan.sm_threads,
    )


def _position_variant(plan: Plan) -> PositionVariant:
    problem = plan.problem
    return PositionVariant(
        backward=problem.backward,
        activation=problem.activation,
        real=problem.real,
        input=problem.input,
        result=problem.result,
        families=family_types(problem),
        streams=problem.streams,
        border=problem.padding.border,
        channels_last=problem.channels_last,
        width=plan.partition.width,
        steps=plan.steps,
        norm=problem.norm,
        has_column_parts=plan.team_size > plan.partition.row_parts,
        sm_threads=plan.sm_threads,
    )


def first_launches(problem: Problem, limits: DeviceLimits) -> list[KernelLaunch]:
    """Returns the kernel launches of the plan that the planner ranks first."""
    return kernel_launches(next(candidates(problem, limits)))


def choose_plan(
    problem: Problem, limits: DeviceLimits, device: Device, tuned_rank: int | None = None
) -> tuple[Plan, list[KernelLaunch]]:
    """Returns the best plan that the device can run, a tuned one first, and its launches."""
    tuned = (
        list(islice(candidates(problem, limits), tuned_rank, tuned_rank + 1)) if tuned_rank else []
    )
    for plan in chain(tuned, candidates(problem, limits)):
        if all(map(device.can_run, launches := kernel_launches(plan))):
            return plan, launches
    raise KernelError(f"no launch of {problem} fits {limits}. Please report this message")


def is_runnable(plan: Plan, device: Device) -> bool:
    return all(device.can_run(launch) for launch in kernel_launches(plan))


class Launcher:
    """A plan with its kernels loaded and its geometry packed.

    It is valid only for the CUDA stream that was current when it was made.
    """

    __slots__ = ("_geometry", "_starts", "plan", "scratch_bytes")

    def __init__(
        self,
        plan: Plan,
        device: Device,
        sample_strides: Mapping[str, int],
        launches: Sequence[KernelLaunch] = (),
    ) -> None:
        """Pass the plan's ``launches`` if they are at hand, to save working them out again."""
        self.plan = plan
        self.scratch_bytes = plan.scratch_bytes
        self._geometry = pack_geometry(plan, sample_strides)
        self._starts = [device.bind(launch, plan) for launch in launches or kernel_launches(plan)]

    def run(self, pack: Packer, fields: Sequence[float]) -> None:
        """Launches the kernels. ``fields`` are the values of the fields that ``pack`` writes."""
        memory, pointers = thread_buffer.memory_and_pointers
        pack(memory, 0, self._geometry, *fields)
        for start in self._starts:
            start(pointers)
