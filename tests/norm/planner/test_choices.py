"""The planner's choices, against the times that GPUs gave for many plans of each case."""

import itertools
import math
import statistics
from pathlib import Path

import pytest

from fused_groupnorm.norm.planner.ranking import candidates

import sweep_data

DATA = Path(__file__).parents[3] / "docs" / "data"


def kind(job):
    if job.option == sweep_data.PADDING:
        return f"padded, {job.case.layout}"
    if job.case.name == sweep_data.RANDOM:
        return "held out" if job.is_held_out else "fitted"
    return "scorecard"


@pytest.mark.parametrize(
    ("gpu", "cases", "mean", "worst"),
    [
        ("h100", "scorecard", 1.02, 1.2),
        ("h100", "fitted", 1.025, 1.3),
        ("h100", "held out", 1.03, 1.55),
        ("h100", "padded, channels_last", 1.03, 1.25),
        ("h100", "padded, contiguous", 1.06, 1.45),
        ("h200", "all", 1.04, 1.3),
    ],
)
def test_choice_is_near_the_best_measured_plan(gpu, cases, mean, worst):
    records = sweep_data.load(DATA / f"sweep-{gpu}.jsonl.xz")
    records = [record for record in records if cases in ("all", kind(record.job))]
    ratios = []
    for job, limits, _, times, _ in records:
        (plan,) = itertools.islice(candidates(job.problem(), limits), 1)
        if (time := times.get(sweep_data.plan_key(plan))) is not None:
            ratios.append(time / min(times.values()))
    assert len(ratios) > 0.97 * len(records) > 50, "too many choices were never timed: sweep again"
    assert statistics.geometric_mean(ratios) < mean
    assert max(ratios) < worst


@pytest.mark.parametrize("path", sorted(DATA.glob("sweep-*")), ids=lambda path: path.name)
def test_no_measured_plan_was_wrong(path):
    assert all(math.isfinite(sum(record.times.values())) for record in sweep_data.load(path))
