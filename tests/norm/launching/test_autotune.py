"""`autotune` picks the plan that timed best, and later processes get it from the disk."""

import itertools
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fused_groupnorm import autotune, group_norm_silu
from fused_groupnorm.jit import devices
from fused_groupnorm.norm.execution import dispatch
from fused_groupnorm.norm.launching import launcher, trials, tuned_plans
from fused_groupnorm.norm.planner.problem import FLOAT, Problem
from fused_groupnorm.norm.planner.ranking import candidates

from checks import check, make
from hardware import TINY

SHAPE = 2, 32, 20, 24


def new_process():
    tuned_plans._ranks.cache_clear()
    dispatch.forget_calls()


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSED_GROUPNORM_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(trials, "_LEADING_PLANS", 3)
    new_process()
    yield tmp_path / "cache"
    new_process()


@pytest.fixture
def timed(monkeypatch):
    """The last plan wins. Lists how many were timed each time."""
    counts = []

    def microseconds(calls, *_):
        counts.append(len(calls))
        return list(range(len(calls), 0, -1))

    monkeypatch.setattr(trials, "microseconds", microseconds)
    return counts


def rank(plan, device):
    ranked = candidates(plan.problem, devices.open_device(device).limits)
    return list(itertools.islice(ranked, 3)).index(plan)


def test_winners_last(device, launches, timed, capsys):
    input, weight, bias = make(SHAPE, device)
    check(input, 4, weight, bias)
    assert [rank(plan, device) for plan in launches] == [0, 0]
    with autotune():
        for _ in range(2):
            check(input, 4, weight, bias)  # which also sees that no input changes
    assert timed == [3, 3]
    assert "backward, contiguous [2, 32, 480]... 3.0 to 1.0 us" in capsys.readouterr().err

    for start in (dispatch.forget_calls, new_process):
        start()
        launches.clear()
        check(input, 4, weight, bias)
        assert [rank(plan, device) for plan in launches] == [2, 2]
    with autotune():
        check(input, 4, weight, bias)
    assert timed == [3, 3]


def test_the_call_that_tunes_has_the_winners_bits_and_draws_no_number(device, launches, timed):
    input, weight, bias = make(SHAPE, device)
    state = torch.cuda.get_rng_state if device.type == "cuda" else torch.get_rng_state
    before = state()
    with autotune():
        first = group_norm_silu(input, 4, weight, bias)
    assert rank(launches[-1], device) == 2
    assert first.equal(group_norm_silu(input, 4, weight, bias))
    assert state().equal(before)


def test_wrong_plan_cannot_win(device, launches, timed, monkeypatch):
    run = launcher.Launcher.run

    def with_another_eps(self, pack, fields):
        run(self, pack, [fields[0], 1.0, *fields[2:]] if rank(self.plan, device) == 2 else fields)

    monkeypatch.setattr(launcher.Launcher, "run", with_another_eps)
    with autotune():
        group_norm_silu(make(SHAPE, device)[0], 4)
    assert (timed, rank(launches[-1], device)) == ([2], 1)


def test_results_that_are_not_finite_tune_nothing(device, timed, folder):
    with autotune():
        assert group_norm_silu(torch.full(SHAPE, torch.nan, device=device), 4).isnan().all()
    assert not timed
    assert not list(folder.glob("tuned-*"))


def test_damaged_entry_is_ignored_with_a_warning(device, launches, timed, folder):
    input = make(SHAPE, device)[0]
    with autotune():
        group_norm_silu(input, 4)
    (entry,) = folder.glob("tuned-*")
    entry.write_bytes(entry.read_bytes()[:-1])
    new_process()
    with pytest.warns(RuntimeWarning, match="ignores .*tuned-.*, which is damaged"):
        group_norm_silu(input, 4)
    assert rank(launches[-1], device) == 0


def test_entries_are_for_one_version_and_one_gpu(monkeypatch):
    cpu, problem = torch.device("cpu"), Problem(1, 8, 64, 2, False, FLOAT, FLOAT, FLOAT)
    tuned_plans.save(cpu, problem, TINY, 5)
    assert tuned_plans.rank_of(cpu, problem, TINY) == 5
    assert tuned_plans.rank_of(cpu, problem, TINY._replace(l2_bytes=1)) is None
    monkeypatch.setattr(tuned_plans, "VERSION", "99")
    assert tuned_plans.rank_of(cpu, problem, TINY) is None


def test_concurrent_writers_lose_no_entry():
    cpu = torch.device("cpu")
    problems = [Problem(1, 8, size, 2, False, FLOAT, FLOAT, FLOAT) for size in range(64)]
    with ThreadPoolExecutor(8) as pool:
        list(
            pool.map(
                lambda problem: tuned_plans.save(cpu, problem, TINY, problem.spatial), problems
            )
        )
    new_process()
    assert [tuned_plans.rank_of(cpu, problem, TINY) for problem in problems] == list(range(64))


@pytest.mark.skipif(os.name != "posix", reason="needs permission bits")
def test_folder_that_cannot_keep_the_winners(device, launches, timed, folder):
    folder.mkdir()
    folder.chmod(0o777)
    with pytest.warns(RuntimeWarning, match="cannot save"), autotune():
        group_norm_silu(make(SHAPE, device)[0], 4)
    assert rank(launches[-1], device) == 2


@pytest.mark.gpu
def test_real_timing_but_none_during_capture(device, folder):
    input, weight, bias = make(SHAPE, device)
    expected, graph = group_norm_silu(input, 4, weight, bias), torch.cuda.CUDAGraph()
    with autotune():
        with torch.cuda.graph(graph):
            output = group_norm_silu(input, 4, weight, bias)
        graph.replay()
        assert output.equal(expected)
        assert not list(folder.glob("tuned-*"))
        check(input, 4, weight, bias)
    assert len(list(folder.glob("tuned-*"))) == 2
