"""Each rewrite happens, and gives eager's result through the real kernels."""

import pytest
import torch
import torch.nn.functional as F

import fused_groupnorm

from fusing import with_kernels  # noqa: F401
from graphs import autocast, compare, fresh_dynamo, sample  # noqa: F401


def times_sigmoid_in_place(h):
    h *= torch.sigmoid(h)
    return h


def result_unused(h):
    h.relu_()
    return h


ACTIVATIONS = {
    "F.silu": ("silu", F.silu),
    "F.silu in place": ("silu", lambda h: F.silu(h, inplace=True)),
    "x * sigmoid(x)": ("silu", lambda h: h * torch.sigmoid(h)),
    "x.sigmoid().mul(x)": ("silu", lambda h: h.sigmoid().mul(other=h)),
    "h *= sigmoid(h)": ("silu", times_sigmoid_in_place),
    "F.relu": ("relu", F.relu),
    "F.relu, positional": ("relu", lambda h: F.relu(h, True)),
    "torch.relu_": ("relu", torch.relu_),
    "result unused": ("relu", result_unused),
    "F.relu6": ("relu6", F.relu6),
    "nn.ReLU6": ("relu6", lambda h: F.hardtanh(h, 0.0, 6.0, True)),
    "F.leaky_relu": ("leaky_relu", lambda h: F.leaky_relu(input=h, negative_slope=0.3)),
    "F.leaky_relu_": ("leaky_relu", lambda h: F.leaky_relu_(h, 0.2)),
    "F.gelu": ("gelu", F.gelu),
    "F.gelu, tanh": ("gelu_tanh", lambda h: F.gelu(h, approximate="tanh")),
    "F.elu in place": ("elu", lambda h: F.elu(h, inplace=True)),
    "F.mish": ("mish", F.mish),
    "x * tanh(softplus(x))": ("mish", lambda h: h.mul(F.softplus(h).tanh())),
}


@pytest.mark.parametrize("idiom", ACTIVATIONS)
def test_activation(idiom):
    name, activate = ACTIVATIONS[idiom]
    result = compare(lambda m, x: activate(m.norm(x)))
    assert result.activations == [name]
    assert result.norms[0].has_kernel
    assert set(result.ops) == {"our_norm", "our_reorder"}


@pytest.mark.parametrize(
    "norm",
    [
        lambda m, x: F.group_norm(x, 2),
        lambda m, x: F.group_norm(input=x, num_groups=2, bias=m.bias, weight=m.weight, eps=0.5),
        lambda m, x: torch.group_norm(x, 2, m.weight, m.bias, 0.5, False),
        lambda m, x: F.instance_norm(x, weight=m.weight, bias=m.bias, eps=0.5),
        lambda m, x: torch.instance_norm(x, m.weight, None, None, None, True, 0.1, 0.5, True),
        lambda m, x: fused_groupnorm.group_norm(x, 2, m.weight, m.bias, 0.5),
    ],
)
@pytest.mark.parametrize("trains", [False, True])
def test_norm(norm, trains):
    assert compare(lambda m, x: F.silu(norm(m, x)), trains=trains).activations == ["silu"]


@pytest.mark.parametrize(
    "reshape",
    [
        lambda h: h.reshape(1, 2, 8, 6, 4).permute(0, 2, 1, 3, 4),
        lambda h: h.flatten(2).transpose(1, 2).contiguous(),
        lambda h: h.view(h.size(0), -1).unsqueeze(0),
        lambda h: h[:, :, None][:, :, 0],
    ],
)
def test_activation_moves_before_reshapes(reshape):
    assert compare(lambda m, x: F.silu(reshape(m.norm(x)), True)).activations == ["silu"]


def test_casts_around_the_norm():
    def function(m, x):
        return F.silu(F.group_norm(x.float(), 2, m.weight.float(), m.bias.float()).type_as(x))

    result = compare(function, dtype=torch.bfloat16, limit=1e-2)
    assert result.norms[0].dtypes == (torch.bfloat16, torch.bfloat16)
    assert result.ops == ["float", "float", "our_norm", "our_reorder"]  # of the parameters


def test_cast_that_autocast_would_make():
    def function(m, x):
        with autocast():
            return m.first(F.silu(m.norm(x)))

    assert compare(function, limit=2e-2).norms[0].dtypes == (torch.float32, torch.bfloat16)


def modulate_in_place(m, h):
    h *= m.scale + 1
    h += m.shift
    return h


MODULATIONS = {
    "1 + scale": ({"scale", "shift"}, lambda m, h: h * (1 + m.scale) + m.shift),
    "mirrored": ({"scale", "shift"}, lambda m, h: m.shift + (m.scale + 1.0) * h),
    "in place": ({"scale", "shift"}, modulate_in_place),
    "addcmul": ({"scale", "shift"}, lambda m, h: torch.addcmul(m.shift, h, m.scale + 1)),
    "factor": ({"factor", "shift"}, lambda m, h: m.scale * h + m.shift),
    "tiny factor": ({"factor"}, lambda m, h: h * (1e-7 * m.scale)),
    "shared factor": ({"factor", "shift"}, lambda m, h: h * m.scale[0] + m.shift),
    "shift": ({"shift"}, lambda m, h: h + m.shift),
}


@pytest.mark.parametrize("idiom", MODULATIONS)
def test_modulation(idiom):
    terms, modulate = MODULATIONS[idiom]
    result = compare(lambda m, x: F.silu(modulate(m, m.norm(x))))
    assert (result.activations, result.terms) == (["silu"], [terms])


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_convolution_bias(rank):
    result = compare(lambda m, x: F.silu(m.norm(m.first(x))), sample(*[4] * rank))
    assert (result.terms, result.biased) == ([{"add"}], 0)


def test_bias_and_time_embedding():
    result = compare(lambda m, x: F.silu(m.norm(m.first(x) + m.shift)))
    assert (result.terms, result.biased) == ([{"add"}], 0)
    (total,) = (node for node in result.nodes if node.name.startswith("add"))
    assert not any("conv" in input.name for input in total.all_input_nodes)


def test_biases_wait_along_a_residual_stream():
    def function(m, x):
        h = m.first(x)
        h = (h + m.second(F.silu(m.norm(h)))) / 1.0
        h = h + m.third(F.silu(m.other_norm(h)))
        return F.silu(m.norm(h))

    result = compare(function)
    assert (result.terms, result.biased) == ([{"add"}, *[{"add", "residual"}] * 2], 0)


def test_two_biases_are_added_in_one_pass():
    result = compare(lambda m, x: m.shortcut(x) + m.first(F.silu(m.norm(x))))
    assert result.biased == 0


@pytest.mark.parametrize(
    "nothing",
    [
        lambda h: h / 1,
        lambda h: 1.0 * h,
        lambda h: F.dropout(h, 0.5, training=False),
        lambda h: F.dropout(h, 0.0, inplace=True),
        lambda h: F.pad(h, (0, 0, 0, 0)),
        lambda h: h.to(torch.float32),
        lambda h: h.contiguous(),
    ],
)
def test_no_op(nothing):
    result = compare(lambda m, x: m.second(F.silu(nothing(m.norm(nothing(m.first(x)))))))
    assert (result.activations, result.terms) == (["silu"], [{"add"}])
    assert not {"div", "mul", "dropout", "dropout_", "pad", "to", "contiguous"} & set(result.ops)


def between_blocks(op):
    def function(m, x):
        h = m.second(F.silu(m.norm(m.first(x))))
        return m.first(F.silu(m.other_norm(m.third(op(h)))))

    return function


KEEP_THE_LAYOUT = {
    "cat": lambda h: torch.cat([h, h.tanh()], 2),
    "nearest": lambda h: F.interpolate(h, scale_factor=2.0),
    "fractional": lambda h: F.interpolate(h, scale_factor=1.5),
    "linear": lambda h: F.interpolate(
        h, scale_factor=2, mode="bilinear" if h.dim() == 4 else "trilinear"
    ),
    "max_pool": lambda h: getattr(F, f"max_pool{h.dim() - 2}d")(h, 3, 2, 1),
    "avg_pool": lambda h: getattr(F, f"avg_pool{h.dim() - 2}d")(h, 3, 2, ceil_mode=True),
    "adaptive": lambda h: getattr(F, f"adaptive_avg_pool{h.dim() - 2}d")(h, 4),
    "pad": lambda h: F.pad(h, (1, 2, -1, 1), value=0.5),
    "batch_norm": lambda h: F.batch_norm(h, None, None, training=True),
    "gate": lambda h: h * h.mean((-1, -2), keepdim=True).sigmoid(),
}


@pytest.mark.parametrize("op", KEEP_THE_LAYOUT)
@pytest.mark.parametrize("spatial", [(8, 6), (4, 6, 6)], ids=["2d", "3d"])
def test_channels_last_region(op, spatial):
    result = compare(between_blocks(KEEP_THE_LAYOUT[op]), sample(*spatial))
    assert result.norms[0].is_channels_last
    assert result.ops.count("our_reorder") == 2  # into the region, and out of it


def test_region_that_would_cost_more_stays_contiguous():
    def function(m, x):
        for conv in (m.first, m.second):
            x = conv(F.pad(F.silu(m.norm(x)), (1, 1, 1, 1), mode="circular"))
        return x

    assert [norm.is_channels_last for norm in compare(function).norms] == [False, False]


def test_tokens_are_normalised_where_they_lie():
    def function(m, x):
        h = m.second(F.silu(m.norm(m.first(x)))).view(2, 8, -1)
        return F.linear(m.other_norm(h).transpose(1, 2), m.shortcut.weight.flatten(1))

    assert [norm.is_channels_last for norm in compare(function).norms] == [True, True]


@pytest.mark.parametrize("spatial", [(), (24,), (2, 3, 2, 2)], ids=["pooled", "1-D", "4-D"])
def test_norm_of_another_rank_beside_images(spatial):
    def function(m, x):
        h = m.first(F.silu(m.norm(x)))
        return F.silu(m.other_norm(h.reshape(2, 8, *spatial) if spatial else h.mean((2, 3))))

    assert compare(function).activations == ["silu", "silu"]
