"""The planner's choices, against the times that GPUs gave for many plans of each case."""

import itertools
import math
import statistics
from pathlib import Path

import pytest

from fused_groupnorm.planner.ranking import candidates

import sweep_data

DATA = Path(__file__).parents[2] / "docs" / "data"


@pytest.mark.parametrize(
    ("gpu", "is_chosen", "mean", "worst"),
    [
        pytest.param("h100", lambda job: job.case.name != sweep_data.RANDOM, 1.02, 1.2, id="score"),
        pytest.param("h100", lambda job: job.is_held_out, 1.03, 1.45, id="held out"),
        pytest.param("h200", lambda _: True, 1.04, 1.3, id="another GPU"),
    ],
)
def test_choice_is_near_the_best_measured_plan(gpu, is_chosen, mean, worst):
    records = [r for r in sweep_data.load(DATA / f"sweep-{gpu}.jsonl.xz") if is_chosen(r.job)]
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
