"""`profile` measures each side, advises honestly, and leaves the model as it was."""

import copy
import random
import time
import weakref

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fused_groupnorm import functional, fuse, profile, unfuse
from fused_groupnorm.profiling import gpu
from fused_groupnorm.profiling.comparison import compare
from fused_groupnorm.profiling.difference import difference, results_of
from fused_groupnorm.profiling.result import Profile, Row
from fused_groupnorm.profiling.sides import SIDES, Side

import tiny_diffusers as tiny
from fusing import DEVICE
from graphs import any_kernel, fresh_dynamo, fused_calls  # noqa: F401
from hardware import HAS_GPU
from offloading import offload_sequentially, offload_whole

timed = pytest.mark.usefixtures("any_kernel")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(8, 8, 3, padding=1)
        self.norm, self.unused = nn.GroupNorm(2, 8), nn.GroupNorm(2, 8)
        self.batch_norm = nn.BatchNorm2d(8)

    def forward(self, x):
        return self.batch_norm(self.second(F.silu(self.norm(self.first(x)))))


def train(model):
    noise = random.random() + numpy.random.rand()
    output = model(torch.randn(2, 3, 8, 8, device=model.first.weight.device) + noise)
    (output * torch.randn_like(output.contiguous())).sum().backward()
    return output


def everything_about(model):
    tensors = [*model.parameters(), *model.buffers()]
    tensors += [p.grad for p in model.parameters() if p.grad is not None]
    return [
        [(id(type(m)), sorted(vars(m)), len(m._forward_pre_hooks)) for m in model.modules()],
        [(id(t), t.data_ptr(), t.stride(), t.tolist()) for t in tensors],
        random.getstate(),
        numpy.random.get_state()[1].tolist(),
        numpy.random.get_state()[2],
        torch.get_rng_state().tolist(),
        torch.cuda.get_rng_state().tolist() if HAS_GPU else None,
    ]


@timed
def test_measures_each_side_in_turns(capsys):
    model, seen = Net().to(DEVICE), []

    def run(model):
        with fused_calls() as norms:
            output = train(model)
        is_last = not model.first.weight.is_contiguous()
        seen.append(([norm.activation for norm in norms], is_last))
        return output

    result = profile(model, run, seconds=0)
    turn = [(norms, is_last) for norms in ([], [None], ["silu"]) for is_last in (False, True)]
    assert seen[: 1 + 5 * 6] == turn[:1] + 5 * turn
    assert [row.name for row in result.rows] == [side.name for side in SIDES]
    counts = [(row.norms, row.activations) for row in result.rows]
    assert counts == [(0, 0)] * 2 + [(1, 0)] * 2 + [(1, 1)] * 2
    assert all(len(row.times) == 4 and row.difference < 1e-2 for row in result.rows)
    assert result.rows[4].first_call > 10 * result.rows[4].seconds
    assert "round 4 of 4" in capsys.readouterr().err
    if HAS_GPU:
        assert [row.split.ours > 0 for row in result.rows] == [False] * 2 + [True] * 4
        assert all(row.split.maths and row.split.rest and row.peak_bytes for row in result.rows)


@timed
@pytest.mark.parametrize("options", [None, {"channels_last": True}, {"graph": True}], ids=str)
@pytest.mark.parametrize("is_interrupted", [False, True])
def test_leaves_everything_as_it_was(options, is_interrupted):
    model, steps = Net().to(DEVICE), []
    if options:
        fuse(model, **options)
    train(model)
    alias = model.second.weight.detach()
    values, before = alias.clone(), everything_about(model)

    def run(model):
        steps.append(train(model).detach())
        assert alias.equal(values)
        if is_interrupted and len(steps) == 5:
            assert not model.first.weight.is_contiguous()
            raise KeyboardInterrupt

    if is_interrupted:
        with pytest.raises(KeyboardInterrupt):
            profile(model, run, seconds=0)
    else:
        result = profile(model, run, seconds=0)
        assert [row.failure for row in result.rows] == [None] * 6
        assert (result.rows[0].norms, result.rows[2].norms) == (0, 1)
    assert everything_about(model) == before
    unfuse(model)
    assert type(model.norm) is nn.GroupNorm
    assert model.first.weight.is_contiguous()


@timed
def test_makes_no_second_copy_of_the_weights():
    model, addresses = Net().to(DEVICE), set()
    profile(model, lambda m: addresses.add(m.first.weight.data_ptr()) or train(m), seconds=0)
    assert addresses == {model.first.weight.data_ptr()}


@timed
def test_side_that_fails_is_a_row_and_a_wrong_one_is_not_recommended(monkeypatch):
    monkeypatch.setattr(functional, "run", lambda operands, *_: operands[0] * 0)

    def run(model):
        is_stock, is_last = "forward" not in vars(model), not model.first.weight.is_contiguous()
        if is_last:
            raise torch.OutOfMemoryError if is_stock else KeyError("no such thing")
        time.sleep(0.1 * is_stock)
        return train(model)

    result = profile(Net().to(DEVICE), run, seconds=0)
    assert result.rows[4].seconds < result.rows[0].seconds
    assert result.line is None
    text = str(result)
    assert text.count("failed: out of memory") == 2
    assert "failed: KeyError: 'no such thing'" in text
    assert "Not recommended: graph." in text


def test_fault_of_run_is_raised():
    model = Net()
    optimizer, before = torch.optim.SGD(model.parameters(), 1), everything_about(model)
    with pytest.raises(ValueError, match="steps an optimizer"):
        profile(model, lambda model: (train(model), optimizer.step()))
    with pytest.raises(ZeroDivisionError):
        profile(model, lambda model: (train(model), 1 / 0))
    assert everything_about(model) == before
    optimizer.step()


@pytest.mark.parametrize(
    ("model", "run", "seconds", "message"),
    [
        ("unet", train, 1, "not str"),
        (Net(), torch.ones(1), 1, "run must be a function"),
        (Net(), train, -1, "seconds must be"),
        (nn.Sequential(nn.LazyConv2d(2, 1)), train, 1, "0 is a lazy module"),
    ],
)
def test_bad_arguments(model, run, seconds, message):
    with pytest.raises((TypeError, ValueError), match=message):
        profile(model, run, seconds=seconds)


def test_without_a_gpu_says_what_would_be_fused():
    model = Net()
    result = profile(model, train)
    assert [(row.norms, row.activations) for row in result.rows[2:]] == [(1, 0)] * 2 + [(1, 1)] * 2
    assert not any(row.times for row in result.rows)
    assert result.line is None
    assert "nothing was timed" in str(result)
    report = fuse(model, graph=True)
    train(model)
    assert not report.fused


@timed
def test_pipeline():
    pipeline = tiny.diffusers.DDPMPipeline(tiny.unet()[0], tiny.diffusers.DDPMScheduler())
    pipeline.set_progress_bar_config(disable=True)
    stock = copy.deepcopy(pipeline.unet)
    result = profile(pipeline, lambda pipeline: pipeline(num_inference_steps=1), seconds=0)
    assert all(row.difference < 0.02 for row in result.rows)
    assert result.rows[4].activations >= result.rows[2].activations > 0
    assert [id(type(m)) for m in pipeline.unet.modules()] == [id(type(m)) for m in stock.modules()]


@timed
@pytest.mark.parametrize("offload", [offload_sequentially, offload_whole])
def test_offloaded_model(offload):
    model, input = Net().eval().to(DEVICE), torch.randn(2, 3, 8, 8).to(DEVICE)
    offload(model, None)
    run = torch.no_grad()(lambda model: model(input))
    before = run(model)
    result = profile(model, run, seconds=0)
    assert result.is_timed or not HAS_GPU
    assert all(row.failure is None and row.difference < 1e-2 for row in result.rows[2:])
    assert [row.norms for row in result.rows[2:]] == [1] * 4
    assert run(model).equal(before)


def rows(*times, norms=1):
    return [
        Row(side.name, side.line, times=list(steps), difference=0.0, norms=norms)
        for side, steps in zip(SIDES, times, strict=True)
    ]


@pytest.mark.parametrize(
    ("times", "norms", "ending"),
    [
        ([[4], [4], [3], [2], [1], [0.99]], 1, "4.00 times as fast as stock:\n" + SIDES[4].line),
        ([[4], [4], [3], [2], [2], [3]], 1, "fuse(model, channels_last=True)"),
        ([[4], [1], [4], [4], [3.95], [5]], 1, "no side is reliably faster than stock."),
        ([[2, 4, 6], *[[1.5, 3.5, 5.5]] * 5], 1, "no side is reliably faster than stock."),
        ([[4], *[[1]] * 5], 0, "Nothing is gained: no norm was fused."),
        ([[], *[[1]] * 5], 1, "Fastest of the sides that ran:\nfused_groupnorm.fuse(model)"),
    ],
)
def test_advice(times, norms, ending):
    assert str(Profile(rows(*times, norms=norms), True)).endswith(ending)


def test_difference():
    def between(ours, stock):
        return difference(results_of(ours, []), results_of(stock, []))

    nan, inf, x = float("nan"), float("inf"), torch.tensor([3.0, 4.0])
    assert between({"a": [x, x + torch.tensor([0, 1])]}, {"a": [x, x]}) == pytest.approx(0.2)
    assert between(numpy.array([3, 5], "uint8"), numpy.array([3, 4], "uint8")) == 0.2
    assert between(torch.tensor([nan, inf, 1]), torch.tensor([nan, inf, 1])) == 0
    assert between([x, x * nan], [x, x]) == between(x[:1], x) == inf
    assert between("text", None) is None


@timed
def test_peak_leaves_out_what_other_sides_keep(monkeypatch):
    """Stock's cache is replaced by each step, and the other side keeps a table for good."""
    live, tables = weakref.WeakValueDictionary(), []

    def allocate(size):
        tensor = torch.zeros(size)
        live[id(tensor)] = tensor
        return tensor

    def run(model):
        model.cache = allocate(10)

    for name in ("allocated_bytes", "peak_bytes"):
        monkeypatch.setattr(gpu, name, lambda: sum(map(len, live.values())))
    model, other = nn.Linear(1, 1), Side("other", lambda _: tables.append(allocate(1000)))
    with compare(model.to(DEVICE), run) as comparison:
        comparison.warm_up(SIDES[0])
        comparison.warm_up(other)
        comparison.take_turns(0)
        stock, other = (row.peak_bytes for row in comparison.rows.values())
    assert (stock, other) == (20, 1020)  # the cache, and the one that it replaces
