"""Programs in which a rewrite would be wrong. Each gives eager's result."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from fused_groupnorm import compat
from fused_groupnorm.graph import backend, phases
from fused_groupnorm.graph.analysis import calls

from checks import in_layout
from fusing import DEVICE, error
from graphs import Parts, any_kernel, autocast, compare, fresh_dynamo, fused_calls, sample  # noqa: F401

pytestmark = pytest.mark.usefixtures("any_kernel")
TRAPS = {}
FAILING_PHASE = phases.Phase("fail", [lambda _: 1 / 0], [])


def trap(function):
    TRAPS[function.__name__] = function


def block(m, x):
    """Long enough to become channels-last."""
    return m.third(F.silu(m.other_norm(m.second(F.silu(m.norm(m.first(x)))))))


@trap
def norm_is_returned_too(m, x):
    h = m.norm(x)
    return F.silu(h), h


@trap
def view_sees_an_in_place_activation(m, x):
    h = m.norm(m.first(x))
    flat = h.view(2, -1)
    return m.second(h.relu_()), flat * 2


@trap
def activation_in_place_on_a_slice(m, x):
    h = m.norm(m.first(x))
    h[:, :4].relu_()
    return m.second(h)


@trap
def second_in_place_op_is_seen_by_a_view_of_the_first(m, x):
    h = m.norm(x).add_(1)
    flat = h.flatten()
    return h.mul_(2) + 1, flat + 1


@trap
def sigmoid_is_used_twice(m, x):
    h = m.norm(x)
    gate = h.sigmoid()
    return h * gate, gate


@trap
def sigmoid_of_another_tensor(m, x):
    return m.norm(x) * x.sigmoid()


@trap
def input_changes_before_the_scale_is_known(m, x):
    h = m.norm(x * 2) + 0
    g = m.other_norm(x.detach().clone())
    x.mul_(3)
    return g * (1 + x.mean((2, 3), keepdim=True)), h


@trap
def scale_changes_after_one_is_added(m, x):
    scale = m.scale * 2
    factor = 1 + scale
    scale.zero_()
    return m.norm(x) * factor, scale


@trap
def embedding_changes_before_the_norm(m, x):
    embedding = m.shift * 2
    h = m.first(x) + embedding
    embedding.mul_(5)
    return m.norm(h), embedding


@trap
def embedding_changes_after_the_norm(m, x):
    embedding = m.shift * 2
    h = m.norm(m.first(x) + embedding) + embedding
    embedding.mul_(5)
    return h, embedding


@trap
def summand_changes_after_the_norm(m, x):
    h = m.norm(x + m.shift)
    x += h
    return x


@trap
def division_by_one_is_a_copy(m, x):
    return x / 1, m.norm(x)


@trap
def copy_is_written(m, x):
    h = m.norm(x).sigmoid()
    copy = h / 1
    copy[0] = 0
    return copy + h


@trap
def contiguous_returns_the_tensor_itself(m, x):
    h = block(m, x)
    same = h.contiguous()
    same[:, 0] = 1
    return m.first(h), same


@trap
def outputs_share_memory(m, x):
    h = block(m, x)
    return h, h.view(2, -1), h[:, 1:3]


@trap
def view_needs_stock_strides(m, x):
    return block(m, x).view(2, 2, -1).softmax(-1)


@trap
def view_as_another_type(m, x):
    return (block(m, x).detach().view(torch.int16)[..., 1::2] < 0).float()


@trap
def strides_are_read(m, x):
    return block(m, x).as_strided((4, 4), (4, 1)) * 2


@trap
def one_channel_and_one_pixel(m, x):
    h = block(m, x)
    return F.conv2d(h, m.first.weight[:1]), F.adaptive_avg_pool2d(h, 1)


@trap
def slice_leaves_the_region(m, x):
    return block(m, x)[:, 2:6, ::2].cumsum(1)


@trap
def input_is_written(m, x):
    x += block(m, x.clone())
    return m.norm(x)


@trap
def padded_average_pool(m, x):
    return block(m, F.avg_pool2d(block(m, x), 3, 1, 1, count_include_pad=False))


@trap
def dropout_draws_the_same_mask(m, x):
    return block(m, F.dropout(block(m, x), 0.5))


@trap
def noise_is_the_same(m, x):
    h = block(m, x)
    return h + torch.randn_like(h)


@trap
def add_with_alpha(m, x):
    h = m.norm(torch.add(m.first(x), m.shift, alpha=2))
    return F.silu(h.add(m.shift, alpha=-1))


@trap
def addcmul_with_value(m, x):
    return torch.addcmul(m.shift, m.norm(x), m.scale, value=2)


@trap
def shift_before_scale(m, x):
    return (m.norm(x) + m.shift) * m.scale * (1 + m.scale)


@trap
def scale_after_the_activation(m, x):
    return F.silu(m.norm(x)) * m.scale + m.shift


@trap
def sum_that_broadcasts_the_tensor(m, x):
    return m.norm(m.first(x[:1]) + m.shift) + m.other_norm(x[:1]) * m.scale


@trap
def term_along_the_width(m, x):
    by_column = m.bias[:4]
    return F.silu(m.norm(m.first(x) + by_column) * by_column)


@trap
def convolution_is_used_twice(m, x):
    h = m.first(x)
    return m.norm(h) * h, h + h


@trap
def unbatched_convolution(m, x):
    return F.group_norm(m.first(x[0]), 2)


@trap
def keyword_convolution(m, x):
    h = F.conv_transpose2d(input=x, bias=m.first.bias, weight=m.first.weight, stride=2)
    return m.norm(h)


@trap
def negative_padding(m, x):
    return block(m, F.pad(F.silu(m.norm(x)), (0, 0, -1, 0)))


@trap
def rounding_division(m, x):
    return torch.div(m.norm(x), 1, rounding_mode="floor")


@trap
def rounding_is_meant(m, x):
    return m.norm(x).to(torch.float8_e4m3fn).float(), m.norm(x.round()).half().double()


@trap
def activation_without_gradients(m, x):
    h = m.norm(x)
    with torch.no_grad():
        return F.silu(h)


@trap
def in_place_without_gradients(m, x):
    h = m.norm(x)
    with torch.no_grad():
        h += 1
    return h


@trap
def first_exit_is_without_gradients(m, x):
    h = block(m, x)
    with torch.no_grad():
        largest = h.amax()
    return h.cumsum(1) / largest


@trap
def shape_changes_in_place(m, x):
    h = m.first(x)
    before = h * 2
    h.transpose_(2, 3)
    return m.norm(h), m.other_norm(before)


@trap
def negative_base_of_a_power(m, x):
    return m.norm(x) * (-1) ** torch.arange(4, device=x.device)


@trap
def graph_break_between_norm_and_activation(m, x):
    h = m.norm(block(m, x))
    torch._dynamo.graph_break()
    return block(m, F.silu(h))


@pytest.mark.parametrize("name", TRAPS)
@pytest.mark.parametrize("trains", [False, True], ids=["inference", "training"])
def test_trap(name, trains):
    assert compare(TRAPS[name], trains=trains).norms


def test_graph_break_costs_only_the_fusion_across_it():
    result = compare(TRAPS["graph_break_between_norm_and_activation"])
    assert result.activations == ["silu", "silu", None, "silu", "silu"]


def test_padded_average_pool_gets_a_contiguous_tensor():
    result = compare(TRAPS["padded_average_pool"])
    (pool,) = (node for node in result.nodes if calls.name_of(node) == "avg_pool2d")
    assert all(norm.is_channels_last for norm in result.norms)
    assert pool.args[0].args[1] == (0, 1, 2, 3)


def test_channels_last_input():
    assert compare(block, in_layout(sample(), "channels_last")).activations == ["silu"] * 2


def test_cast_does_not_move_before_a_view_as_a_type():
    assert compare(
        lambda m, x: m.norm(x).view(torch.float32).half(), trains=False, limit=1e-3
    ).norms


def test_rounding_before_widening_is_kept():
    result = compare(lambda m, x: m.norm(x).bfloat16().float(), limit=1e-3)
    assert result.norms[0].dtypes[1] == torch.bfloat16


def rms(x):
    return x * (x.square().mean(1, keepdim=True) + 1e-3).rsqrt()


ROUNDINGS = {
    "RMS norm": lambda m, x: rms(x).bfloat16().float(),
    "wider weight": lambda m, x: rms(x).bfloat16() * torch.ones_like(m.weight).view(8, 1, 1),
    "activation": lambda m, x: F.relu(rms(x).bfloat16()).float(),
    "two half types": lambda m, x: m.norm(x).bfloat16().half().float(),
    "from one half type": lambda m, x: F.group_norm(x.half(), 2).bfloat16().half().float(),
}


@pytest.mark.parametrize("name", ROUNDINGS)
def test_rounded_values_stay_rounded(name):
    compiled = torch.compile(Parts(ROUNDINGS[name]), backend=backend.fused_groupnorm)
    with torch.no_grad(), fused_calls() as norms:
        output = compiled(sample())
    assert norms
    assert output.bfloat16().float().equal(output)


def test_rounded_divisor_and_embedding_stay_rounded():
    def function(m, x):
        divisor = (x.square().mean(1, keepdim=True) + 1e-3).rsqrt().bfloat16()
        return x * divisor, m.norm(m.first(x) + x + m.shift.bfloat16())

    assert compare(function, trains=False, limit=1e-5).norms


def test_inputs_that_are_views_of_one_tensor():
    def function(m, x, alias):
        h = m.norm(x)
        alias.mul_(-1)
        return h * alias.mean((2, 3), keepdim=True)

    model, x = Parts(function), sample()
    with torch.no_grad():
        compiled = torch.compile(model, backend=backend.fused_groupnorm)
        compiled(sample(), sample())
        ours, theirs = x.clone(), x.clone()
        assert error(compiled(ours, ours[:]), model(theirs, theirs[:])) < 1e-5


def test_gradient_of_one_output_by_another():
    def function(m, x):
        h = block(m, x)
        return h, block(m, h).square().sum()

    model, x = Parts(function), sample()
    ours = torch.compile(model, backend=backend.fused_groupnorm)(x)
    gradients = [torch.autograd.grad(loss, h)[0] for h, loss in (ours, model(x))]
    assert error(*gradients) < 1e-2


def test_second_derivatives():
    model, x = Parts(block), sample().requires_grad_()

    def penalty(run):
        (gradient,) = torch.autograd.grad(run(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), model.first.weight)[0]

    compiled = torch.compile(model, backend=backend.fused_groupnorm)
    assert error(penalty(compiled), penalty(model)) < 1e-2


def test_weights_written_through_data_are_seen():
    model, x = Parts(block), sample()
    compiled = torch.compile(model, backend=backend.fused_groupnorm)
    with torch.no_grad():
        compiled(x)
        for parameter in model.parameters():
            parameter.data.add_(torch.randn_like(parameter), alpha=0.1)
        assert error(compiled(x), model(x)) < 1e-2


def test_running_statistics_stay_with_pytorch():
    norm = torch.nn.InstanceNorm2d(8, track_running_stats=True)
    result = compare(torch.nn.Sequential(torch.nn.GroupNorm(2, 8), norm).to(DEVICE))
    assert len(result.norms) == 1
    assert "instance_norm" in result.ops


@pytest.mark.parametrize("owner", [F, torch], ids=["F", "torch"])
def test_replaced_norm_is_not_bypassed(monkeypatch, owner):
    stock = torch.group_norm  # under a mode, F's would call its replacement again
    doubled = functools.wraps(owner.group_norm)(lambda *a: 2 * stock(*a))
    monkeypatch.setattr(owner, "group_norm", doubled)
    assert "silu" not in compare(lambda m, x: F.silu(m.norm(x))).activations


def test_fp32_residual_keeps_its_type_under_autocast():
    def function(m, x):
        with autocast():
            h = x + m.first(F.silu(m.norm(x)))
            g = m.second(F.silu(m.other_norm(h)))
            g += h
            return g, m.shortcut(x) + m.third(h)

    assert compare(function, limit=2e-2).activations == ["silu"] * 2


@pytest.mark.parametrize("dynamic", [None, True])
def test_no_more_graphs_than_the_eager_backend(dynamic):
    def function(m, x):
        h = block(m, x)
        norm = m.norm(h + m.shift)
        up = F.interpolate(F.leaky_relu(norm.view(norm.shape), m.norm.eps), scale_factor=2.0)
        return block(m, F.pad(up, (0, h.shape[-1] % 2))).view(2, 8, -1)

    def graphs_made(compile_graph):
        torch.compiler.reset()
        made = []
        compiled = torch.compile(
            model, backend=lambda g, x: made.append(g) or compile_graph(g, x), dynamic=dynamic
        )
        with torch.no_grad():
            for size in [(6, 4), (8, 6), (10, 10), (12, 6), (5, 14), (7, 9)]:
                x = sample(*size)
                assert error(compiled(x), model(x)) < 1e-2
        return made

    model = Parts(function)
    ours = graphs_made(backend.fused_groupnorm)
    assert len(ours) <= len(graphs_made(lambda graph, _: graph.forward))
    last = [node.kwargs for node in ours[-1].graph.nodes if calls.name_of(node) == calls.NORM]
    assert [norm.get("activation") for norm in last] == [
        "silu",
        "silu",
        "leaky_relu",
        "silu",
        "silu",
    ]


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint_still_recomputes(reentrant):
    def function(m, x):
        return checkpoint(lambda h: F.dropout(block(m, h), 0.5), x, use_reentrant=reentrant)

    model, x = Parts(function), sample().requires_grad_()
    gradients = []
    for run in (model, torch.compile(model, backend=backend.fused_groupnorm, fullgraph=True)):
        torch.manual_seed(0)
        model.zero_grad()
        with fused_calls() as norms:
            run(x).square().sum().backward()
        gradients.append(model.first.weight.grad)
    assert error(*gradients) < 1e-2
    assert [norm.activation for norm in norms] == ["silu"] * 4


def test_failure_of_the_pass_leaves_the_graph(monkeypatch):
    monkeypatch.delenv("FUSED_GROUPNORM_STRICT")
    monkeypatch.setattr(phases, "PHASES", (*phases.PHASES, FAILING_PHASE))
    with pytest.warns(RuntimeWarning, match="left a graph as it was.*ZeroDivisionError"):
        assert not compare(block).norms


def test_failure_of_the_pass_leaves_a_graph_that_inductor_takes(monkeypatch):
    monkeypatch.delenv("FUSED_GROUPNORM_STRICT")
    monkeypatch.setattr(phases, "PHASES", (*phases.PHASES, FAILING_PHASE))
    traced = torch._dynamo.lookup_backend("aot_eager")  # what Inductor does first
    monkeypatch.setattr(compat, "compile_with_inductor", lambda *given: traced(*given[:2]))
    model, input = Parts(block), sample()
    with pytest.warns(RuntimeWarning, match="left a graph as it was"):
        output = torch.compile(model, backend=backend.fused_groupnorm_inductor)(input)
    torch.testing.assert_close(output, model(input))
