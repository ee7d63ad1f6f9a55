"""When ComfyUI's nodes step aside on time. tests/comfyui has it with real models."""

import collections
import random

import pytest
import torch

from fused_groupnorm.comfyui import stopwatch
from fused_groupnorm.comfyui.pacing import Pacer, Sides
from fused_groupnorm.comfyui.stopwatch import Reading

from fake_clock import Clock


class Model:
    """Writes a letter for each call: o for ours, s for stock."""

    def __init__(self, can_repeat=True):
        self.runs, self.traces = "", 0
        self._pacer, self._can_repeat = Pacer(lambda: self.traces), can_repeat

    def ours(self, x, skips):
        self.runs += "o"
        return "o", float(x.add_(1).sum() + skips.pop() + torch.rand(()))

    def stock(self, x, skips):
        self.runs += "s"
        return "s", float(x.add_(1).sum() + skips.pop() + torch.rand(()))

    def calls(self, count, size=4):
        """Returns the sides whose results were used. They must not see that others have run."""
        sides, used = Sides(self.ours, self.stock, lambda: self._can_repeat), ""
        for _ in range(count):
            torch.manual_seed(0)
            expected = float(size + 1 + torch.rand(()))
            torch.manual_seed(0)
            side, result = self._pacer.call(sides, (torch.zeros(size),), {"skips": [1]})
            assert result == expected
            used += side
        return used


@pytest.mark.parametrize(("seconds", "gpu_over_host"), [(0.05, 2), (3, 1)])
def test_stock_never_runs_where_the_gpu_sets_the_pace(monkeypatch, seconds, gpu_over_host):
    clock, model = Clock(monkeypatch, seconds, 0.01, gpu_over_host), Model()
    model.calls(20)
    assert model.runs == "o" * 20
    assert len(clock.sides) == 2


def test_clear_gain_costs_three_trials_for_all_sizes_and_changes_no_result(monkeypatch):
    Clock(monkeypatch, 0.05, 0.07)
    model = Model()
    assert model.calls(20) + model.calls(20, size=8) == "o" * 40
    assert model.runs.count("s") == 3


def test_gain_on_the_gpu_alone_holds_for_one_size(monkeypatch):
    clock, model = Clock(monkeypatch, Reading(0.052, 0.055), Reading(0.05, 0.07)), Model()
    assert model.calls(20) == "o" * 20
    clock.set(0.052, 0.05)
    assert model.calls(30, size=8)[-1] == "s"
    assert model.calls(20) == "o" * 20


def test_loss_is_final_and_for_one_size(monkeypatch):
    clock, model = Clock(monkeypatch, 0.06, [2, *[0.05] * 9]), Model()  # stock's first is slow
    assert model.calls(18) == "o" * 14 + "s" * 4
    clock.set(0.01, 0.05)
    assert model.calls(18, size=8) == "o" * 18
    assert model.calls(12) == "s" * 12


def test_call_that_follows_a_trial_is_not_timed(monkeypatch):
    clock, model = Clock(monkeypatch, 0.05, 0.05), Model()
    for _ in range(22):
        timed, model.runs = len(clock.sides), ""
        model.calls(1)
        assert clock.sides[timed:] == ["stock"] or model.runs == "o"
    assert clock.sides.count("stock") == 5


@pytest.mark.parametrize(
    ("ours", "stock"),
    [([0.05, 0.05, 0.7], 0.065), (0.05, [0.04, 0.06, 0.06]), (0.05, 0.053)],
    ids=["ours stalls", "stock is lucky", "small gain"],
)
def test_unclear_times_keep_our_graphs(monkeypatch, ours, stock):
    Clock(monkeypatch, ours, stock)
    model = Model()
    assert model.calls(60) == "o" * 60
    assert 3 < model.runs.count("s") <= 12


@pytest.mark.parametrize(
    ("ours", "stock"),
    [(0.0495, 0.05), ([0.045, 0.052, 0.052], 0.05), (0.05, [2, 0.7, *[0.05] * 10])],
    ids=["tie", "ours is lucky", "stock stalls"],
)
def test_gain_within_the_noise_goes_to_stock(monkeypatch, ours, stock):
    Clock(monkeypatch, ours, stock)
    assert Model().calls(60)[-1] == "s"


@pytest.mark.parametrize(("gain", "side"), [(0.96, "s"), (1.2, "o")])
def test_host_whose_speed_changes_seldom_misleads(monkeypatch, gain, side):
    """As on a shared machine: calls vary by 5%, and slow spells come and go."""
    generator, clock, verdicts = random.Random(0), Clock(monkeypatch, 0, 0), ""
    for _ in range(100):
        seconds, is_slow = [], False
        for _ in range(26):
            is_slow ^= generator.random() < 0.1
            seconds.append((0.06 if is_slow else 0.04) * generator.lognormvariate(0, 0.05))
        clock.set(seconds[:1] + seconds[1::2], [gain * each for each in seconds[2::2]])
        verdicts += Model().calls(52)[-1]
    assert verdicts.count(side) >= 97


@pytest.mark.parametrize(
    ("ours", "side"), [(Reading(0.05, 0.055), "o"), (Reading(0.06, 0.06), "s")]
)
def test_trials_have_a_limit_though_the_size_keeps_changing(monkeypatch, ours, side):
    clock, model = Clock(monkeypatch, ours, Reading(0.05, 0.06)), Model()
    used = [model.calls(20, size) for size in range(1, 21)]
    assert clock.sides.count("stock") == 24
    assert used[-1] == "o" * 5 + side * 15


def test_sizes_that_never_stay_for_a_round_keep_our_graphs(monkeypatch):
    clock, model = Clock(monkeypatch, 0.05, 0.07), Model()
    assert "".join(model.calls(6, size) for size in range(1, 31)) == "o" * 180
    assert clock.sides.count("stock") == 24


def test_both_sides_are_timed_on_the_same_half_of_a_step(monkeypatch):
    clock, model, timed = Clock(monkeypatch, 0.05, 0.05), Model(), set()
    for half in ["with prompt", "without"] * 20:
        before = len(clock.sides)
        model.calls(1)
        timed |= {(side, half) for side in clock.sides[before:]}
    assert timed == {("ours", "without"), ("stock", "without")}


def test_call_that_cannot_be_repeated_is_made_once(monkeypatch):
    Clock(monkeypatch, 0.05, 0.07)
    model = Model(can_repeat=False)
    assert model.calls(20) == model.runs == "ooooosooosooosoooooo"


def test_calls_that_trace_do_not_count(monkeypatch):
    class Tracing(Model):
        def ours(self, x, skips):
            self.traces += len(self.runs) < 10
            return super().ours(x, skips)

    Clock(monkeypatch, 0.05, 0.07)
    model = Tracing()
    model.calls(16)
    assert model.runs == "o" * 15 + "so"


def test_nothing_waits_for_the_gpu(monkeypatch):
    clock, model = Clock(monkeypatch, 0.06, 0.05), Model()
    clock.is_gpu_done = False
    model.calls(10)
    assert model.runs == "o" * 10
    clock.is_gpu_done = True
    assert model.calls(14)[-1] == "s"


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, RuntimeError])  # as cuDNN's or CUDA's is
def test_trial_that_runs_out_of_memory_is_the_last_of_its_size(monkeypatch, error):
    class Large(Model):
        def stock(self, x, skips):
            if len(x) == 4:
                self.runs += "s"
                raise error
            return super().stock(x, skips)

    Clock(monkeypatch, 0.06, 0.05)
    model = Large()
    assert model.calls(20) == "o" * 20
    assert model.runs.count("s") == 1
    assert model.calls(20, size=2)[-1] == "s"


def test_trial_in_place_of_our_call_fails_only_once(monkeypatch):
    class Large(Model):
        def stock(self, x, skips):
            raise torch.OutOfMemoryError

    Clock(monkeypatch, 0.06, 0.05)
    model = Large(can_repeat=False)
    with pytest.raises(torch.OutOfMemoryError):
        model.calls(6)
    assert model.calls(20) + model.calls(20, size=8) == "o" * 40


def test_trial_does_not_use_up_the_lists_in_any_kind_of_dictionary(monkeypatch):
    def run(x, control):
        return control["output"].pop()

    clock, pacer = Clock(monkeypatch, 0.05, 0.07), Pacer(lambda: 0)
    for _ in range(8):
        control = collections.defaultdict(list, output=[1, 2])
        assert pacer.call(Sides(run, run, lambda: True), (torch.zeros(4), control), {}) == 2
    assert "stock" in clock.sides


@pytest.mark.gpu
def test_stopwatch_is_read_once_the_gpu_is_done():
    device = torch.device("cuda", 0)
    assert stopwatch.can_time(device)
    watch = stopwatch.Stopwatch(device)
    torch.ones(8, device=device)
    watch.stop()
    torch.cuda.synchronize()
    assert min(watch.read()) > 0
