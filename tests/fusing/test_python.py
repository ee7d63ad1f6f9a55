"""A traced model keeps Python's own behaviour: errors, side effects and random numbers."""

import contextlib
import copy
import functools
import random
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from fused_groupnorm import fuse
from fused_groupnorm.fusing.traced import tracing

from checks import in_layout
from fusing import DEVICE, error, without_tf32
from graphs import (  # noqa: F401
    Parts,
    any_kernel,
    assert_same_step,
    autocast,
    fresh_dynamo,
    fused_calls,
    observed,
    sample,
)

pytestmark = pytest.mark.usefixtures("any_kernel")
GOOD, BAD = torch.tensor([0]), torch.tensor([9])


def pair_of(function, rank=2):
    stock = Parts(function, rank)
    stock.log, stock.steps = [], 0
    stock.register_buffer("count", torch.zeros(2, device=DEVICE))
    stock.statistics = nn.BatchNorm2d(8).to(DEVICE)
    model = copy.deepcopy(stock)
    return model, stock, fuse(model, graph=True)


def block(m, x):
    return F.silu(m.norm(m.first(x)))


def pick(index):
    """Fails only at run time, on `BAD`. On the CPU, since a GPU would not recover."""
    return torch.ones(2)[index].sum()


def outcome(model, *inputs):
    """All that one call returns, raises and leaves behind."""
    torch.manual_seed(1)
    random.seed(1)
    np.random.seed(1)
    model.log.clear()
    try:
        with without_tf32():
            output, raised = model(*inputs), None
    except Exception as exception:
        output, raised = torch.ones(1), (type(exception), str(exception))
    modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    modes += torch.is_autocast_enabled(DEVICE), torch.backends.cuda.flash_sdp_enabled()
    draws = torch.rand(1).item(), torch.rand(1, device=DEVICE).item(), random.random()
    state = raised, modes, draws, np.random.rand(), list(model.log), model.steps
    return state, [output, *(buffer + 1.0 for buffer in model.buffers())]


def assert_same_outcome(model, stock, *inputs, limit=1e-4):
    """Returns how many activations were fused."""
    state, tensors = outcome(stock, *inputs)
    with fused_calls() as norms:
        our_state, our_tensors = outcome(model, *inputs)
    assert our_state == state
    assert max(map(error, our_tensors, tensors)) < limit
    return sum(norm.activation is not None for norm in norms)


def handles(m, x, index):
    h = block(m, x)
    try:
        return h * pick(index)
    except IndexError:
        return -h


def suppresses(m, x, index):
    h = block(m, x)
    with contextlib.suppress(IndexError):
        h = h + pick(index)
    return h


def cleans_up(m, x, index):
    try:
        return block(m, x) * pick(index)
    finally:
        m.steps += 1


def has_earlier_effects(m, x, index):
    m.log.append("before")
    m.count += 1
    h = F.dropout(m.statistics(block(m, x)), 0.5) * pick(index)
    m.log.append("after")
    return h


def within(mode):
    def function(m, x, index):
        h = block(m, x)
        with mode():
            h = h * pick(index)
        return h + 1

    return function


def after_a_break(m, x, index):
    h = block(m, x)
    torch._dynamo.graph_break()
    return has_earlier_effects(m, h, index) + handles(m, h, index)


def overwrites(m, x, index):
    m.steps += 1
    x += block(m, x.clone())
    return x * pick(index)


FAILING = {
    **{f.__name__: f for f in (handles, suppresses, cleans_up, has_earlier_effects, after_a_break)},
    "no_grad": within(torch.no_grad),
    "inference_mode": within(torch.inference_mode),
    "autocast": within(autocast),
    "sdpa_kernel": within(lambda: nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH)),
}


@pytest.mark.parametrize("name", FAILING)
def test_error_at_run_time(name):
    model, stock, _ = pair_of(FAILING[name])
    fused = [assert_same_outcome(model, stock, sample(), i) for i in (GOOD, BAD, GOOD)]
    assert min(fused) > 0


def test_error_after_an_input_was_overwritten():
    model, stock, _ = pair_of(overwrites)
    for trains in (False, True):
        ours, theirs = [x := sample(), x.clone()]
        with torch.set_grad_enabled(trains), without_tf32():
            for each, input in ((model, ours), (stock, theirs)):
                with pytest.raises(IndexError):
                    each(input, BAD)
        assert error(ours, theirs) < 1e-4


def test_graph_that_keeps_failing_gives_way_to_stock_code():
    model, stock, report = pair_of(handles)
    for _ in range(3):
        assert_same_outcome(model, stock, sample(), BAD)
    assert assert_same_outcome(model, stock, sample(), BAD) == 0
    assert "Stock code runs in the model: its graph met IndexError." in report.notes


def checks(m, x):
    m.steps += 1
    h = block(m, x)
    with torch.no_grad():
        if x.shape[2] == 3:
            raise KeyError("three rows")
        m.count += 1
        sums = x.sum(3) @ x.new_ones(6)
    return h, sums


@pytest.mark.parametrize("rows", [3, 5], ids=["raised by the model", "raised by an op"])
def test_error_while_tracing_costs_no_fusion_later(rows):
    model, stock, _ = pair_of(lambda m, x: checks(m, x)[0])
    assert_same_outcome(model, stock, sample(rows, 4))
    assert assert_same_outcome(model, stock, sample()) == 1


def test_assert_on_a_tensor():
    scope = {"block": block}  # pytest would rewrite the statement
    exec("def function(m, x):\n h = block(m, x)\n assert (h < 0).all(), 'sign'\n return h", scope)
    assert assert_same_outcome(*pair_of(scope["function"])[:2], sample()) == 1


def test_failed_trace_runs_stock_code(monkeypatch):
    monkeypatch.delenv("FUSED_GROUPNORM_STRICT")
    monkeypatch.setattr(tracing, "for_python", lambda *_: 1 / 0)
    model, stock, report = pair_of(block)
    assert assert_same_outcome(model, stock, sample()) == 0
    assert "Stock code runs in the model and 1 more: ZeroDivisionError" in str(report)


@pytest.mark.parametrize("draw", [lambda: random.random(), lambda: float(np.random.rand())])
def test_random_numbers_of_python_and_numpy(draw):
    model, stock, _ = pair_of(lambda m, x: block(m, x) * draw())
    for _ in range(2):
        assert_same_outcome(model, stock, sample())


def test_cached_tensor_is_made_once():
    noise = functools.lru_cache(lambda width: torch.randn(width, device=DEVICE))
    model, stock, _ = pair_of(lambda m, x: block(m, x) + noise(4))
    noise(4)
    assert assert_same_outcome(model, stock, sample()) == 1


def test_numpy_keeps_its_dtypes():
    def function(m, x):
        return block(m, x) * torch.tensor(np.arange(4) / 3, device=DEVICE)

    assert assert_same_outcome(*pair_of(function)[:2], sample()) == 1


def test_numpy_flag_stays_numpys():
    model, stock, _ = pair_of(lambda m, x: block(m, x) * (2 if ~m.flag else 3))
    model.flag = stock.flag = np.True_
    fuse(model, graph=True)
    assert_same_outcome(model, stock, sample())
    assert model.flag is np.True_


def test_lazy_modules_get_the_same_weights():
    def run(fuses):
        torch.manual_seed(0)
        layers = nn.LazyConv2d(8, 3), nn.Dropout(), nn.GroupNorm(2, 8), nn.SiLU(), nn.LazyLinear(3)
        model, x = nn.Sequential(*layers).to(DEVICE), sample()
        if fuses:
            fuse(model, graph=True)
        with fused_calls() as norms, without_tf32():
            return [model(x), model(x), *model.parameters()], [norm.activation for norm in norms]

    (ours, activations), (theirs, _) = run(True), run(False)
    assert max(map(error, ours[:4], theirs)) < 1e-4
    assert ours[-2].equal(theirs[-2])
    assert activations == [None, "silu"]


def test_another_threads_random_numbers_do_not_repeat(monkeypatch):
    drawn, for_python = [], tracing.for_python

    def draw():
        drawn.extend(
            [random.random(), torch.rand(1).item(), torch.rand(2, device=DEVICE)[1].item()]
        )

    def draw_meanwhile(*arguments):
        thread = threading.Thread(target=draw)
        thread.start()
        thread.join()
        return for_python(*arguments)

    monkeypatch.setattr(tracing, "for_python", draw_meanwhile)
    model, x, set_state = pair_of(block)[0], sample(), random.setstate
    model(x)
    draw()
    assert len(set(drawn)) == 6
    assert random.setstate is set_state


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        return 3 * ctx.saved_tensors[0] ** 2 * gradient


def test_double_backward_through_a_custom_function():
    model, stock, report = pair_of(lambda m, x: Cube.apply(block(m, x)))
    x = sample().requires_grad_()

    def penalty(model):
        with without_tf32():
            (gradient,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
            return torch.autograd.grad(gradient.square().sum(), model.first.weight)[0]

    assert error(penalty(model), penalty(stock)) < 1e-3
    assert "norm" in report.norm_only
    assert "Stock code runs in the model: it calls an autograd.Function" in str(report)


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("needs_gradient", [False, True])
def test_checkpoint_gives_gradients_where_stock_does(reentrant, needs_gradient):
    def function(m, x):
        return m.second(checkpoint(block, m, x, use_reentrant=reentrant))

    model, stock, _ = pair_of(function)
    x = sample().requires_grad_(needs_gradient)
    with fused_calls() as norms, without_tf32():
        for each in (model, stock):
            each(x).square().sum().backward()
    assert norms
    for ours, theirs in zip(model.parameters(), stock.parameters(), strict=True):
        assert (ours.grad is None) == (theirs.grad is None)
        assert ours.grad is None or error(ours.grad, theirs.grad) < 1e-3


def test_checkpoint_saves_no_weight_or_buffer():
    def function(m, x):
        return checkpoint(lambda h: F.dropout(m.statistics(block(m, h))), x, use_reentrant=False)

    model, stock, _ = pair_of(function)
    x = sample()
    with fused_calls() as norms, without_tf32():
        for each in (model, stock):
            torch.manual_seed(1)
            output = each(x)
            with torch.no_grad():
                each.first.weight.mul_(2)
            (output * x).sum().backward()
    assert [norm.activation for norm in norms] == ["silu"] * 2
    assert error(model.first.weight.grad, stock.first.weight.grad) < 1e-3


def test_checkpoint_around_a_model_with_side_effects():
    model, stock, _ = pair_of(cleans_up)
    x = sample()
    for each in (model, stock):
        with without_tf32():
            checkpoint(each, x, GOOD, use_reentrant=False).square().sum().backward()
    assert error(model.first.weight.grad, stock.first.weight.grad) < 1e-3


def test_one_channel_output_can_be_detached_in_place():
    def function(m, x):
        return F.conv2d(F.silu(m.other_norm(m.second(block(m, x)))), m.third.weight[:1])

    model, _, report = pair_of(function)
    for trains in (False, True):
        with torch.set_grad_enabled(trains):
            assert not model(sample()).detach_().requires_grad
    assert "channels-last" in report.fused["other_norm"]


VOLUME_OPS = {
    "constant": lambda h: F.pad(h, (1,) * 6),
    "replicate": lambda h: F.pad(h, (1,) * 6, mode="replicate"),
    "reflect": lambda h: F.pad(h, (1,) * 6, mode="reflect"),
    "nearest": lambda h: F.interpolate(h, scale_factor=2.0),
    "trilinear": lambda h: F.interpolate(h, scale_factor=2.0, mode="trilinear"),
    "average": lambda h: F.avg_pool3d(h, 2),
    "largest": lambda h: F.max_pool3d(h, 2),
    "InstanceNorm": F.instance_norm,
}


@pytest.mark.parametrize("name", VOLUME_OPS)
def test_channels_last_volume_keeps_stock_strides_and_masks(name):
    def function(m, x):
        first, second = VOLUME_OPS[name](x * 2), VOLUME_OPS[name](F.silu(m.norm(x)))
        return first, second, F.dropout(second, 0.5), F.dropout(F.silu(m.norm(first)), 0.5)

    model, stock, _ = pair_of(function, 3)
    inputs = [in_layout(sample(4, 6, 4), "channels_last")]
    with fused_calls() as norms:
        actual = observed(model, model, inputs, True)
    assert_same_step(actual, observed(stock, stock, inputs, True), 1e-4)
    assert [norm.activation for norm in norms if norm.activation] == ["silu"] * 2
