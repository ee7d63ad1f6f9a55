"""The pass hands convolutions, and the norms between them, to the convolution kernel."""

import contextlib
import copy
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fused_groupnorm import fuse
from fused_groupnorm.convolution import launch, planner
from fused_groupnorm.graph import warm_up
from fused_groupnorm.jit import devices
from fused_groupnorm.jit.errors import KernelError

from checks import in_layout
from fusing import DEVICE, prepared
from graphs import fused_calls

pytestmark = pytest.mark.usefixtures("hopper", "any_size_pays")
BF16 = torch.bfloat16


@pytest.fixture
def any_size_pays(monkeypatch):
    for name in ("pays", "pays_on_load"):
        monkeypatch.setattr(planner, name, lambda *_: True)
    monkeypatch.setattr(planner, "pays_in_store", lambda layer, _: layer.outputs <= 128)


@contextlib.contextmanager
def kernel_calls():
    """Gives a list that says what each run of the kernel did, such as "norm residual moments"."""
    found, convolve = [], launch.convolve

    def record(plan, load, weight, bias, store):
        did = {
            "norm": load.norm,
            "front": load.front is not None,
            "upsampling": plan.layer.upsamples,
            "residual": store.residual is not None,
            "moments": store.gathers_moments,
            "rms": store.norm,
        }
        found.append(" ".join(filter(did.get, did)))
        return convolve(plan, load, weight, bias, store)

    with mock.patch.object(launch, "convolve", record):
        yield found


@contextlib.contextmanager
def rounding_before_the_bias():
    """As stock does on a GPU. The CPU's convolution rounds only once."""

    def in_two_steps(convolve):
        def run(input, weight, bias, *options):
            result = convolve(input, weight, None, *options)
            return result + bias.to(result.dtype).view(-1, *[1] * (result.dim() - 2))

        return run if DEVICE == "cpu" else convolve

    with mock.patch.multiple(F, conv2d=in_two_steps(F.conv2d), conv3d=in_two_steps(F.conv3d)):
        yield


def leaves(result):
    return torch.utils._pytree.tree_leaves(result)


def compare(stock, run, dtype=BF16, context=contextlib.nullcontext):
    """Holds the fused model to stock's error against float32. `run` takes a model and a dtype."""
    wide = copy.deepcopy(prepared(stock).to(dtype)).float()
    model = copy.deepcopy(stock)
    report = fuse(model, graph=True)
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        exact = leaves(run(wide, torch.float32))
        with context():
            with rounding_before_the_bias():
                theirs = leaves(run(stock, dtype))
            with kernel_calls() as calls, fused_calls() as norms:
                ours = leaves(run(model, dtype))
    for mine, other, wanted in zip(ours, theirs, exact, strict=True):
        assert (mine.shape, mine.dtype) == (other.shape, other.dtype)
        assert mine.stride() == other.stride() or DEVICE == "cpu"  # whose norm keeps any layout
        assert (mine - wanted).norm() <= 1.1 * (other - wanted).norm()
    return SimpleNamespace(calls=calls, norms=norms, report=report, model=model)


def given(*shapes, method="__call__", layout="channels_last"):
    inputs = [torch.randn(shape).to(DEVICE, BF16) for shape in shapes]
    inputs = [in_layout(x, layout) for x in inputs]
    return lambda model, dtype: getattr(model, method)(*(x.to(dtype, copy=True) for x in inputs))


class Layers(nn.Module):
    def __init__(self, function, rank=2, **options):
        super().__init__()
        self.function, conv = function, getattr(nn, f"Conv{rank}d")
        options = {"padding": 1} | options
        self.first, self.second, self.third = (conv(32, 32, 3, **options) for _ in range(3))
        self.norm, self.other_norm = nn.GroupNorm(4, 32), nn.GroupNorm(8, 32)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def block(m, x):
    h = m.first(x)
    return h + m.third(F.silu(m.other_norm(m.second(F.silu(m.norm(h))))))


IMAGES, TERM = (2, 32, 10, 12), (2, 32, 1, 1)


def test_a_block_has_no_pass_of_its_own():
    result = compare(Layers(block), given(IMAGES))
    assert result.calls == ["moments", "norm moments", "norm residual"]
    assert not result.norms


def test_an_embedding_and_a_scale_and_shift():
    def modulated(m, x, add, scale, shift):
        return m.second(F.silu(m.norm(m.first(x) + add) * (1 + scale) + shift))

    result = compare(Layers(modulated), given(IMAGES, TERM, TERM, TERM))
    assert (result.calls, result.norms) == (["moments", "norm"], [])


def with_full_size_term(m, x, y):
    return m.second(F.silu(m.norm(m.first(x) + x) * y))


def test_full_size_terms_stay_in_the_norms_kernel():
    result = compare(Layers(with_full_size_term), given(IMAGES, IMAGES))
    assert (result.calls, len(result.norms)) == (["residual", ""], 1)


@pytest.mark.parametrize("mode", ["replicate", "reflect"])
def test_padding_modes(mode):
    result = compare(Layers(block, padding_mode=mode), given(IMAGES))
    assert (result.calls, result.norms) == (["moments", "norm moments", "norm residual"], [])


def test_padding_that_is_called_same():
    assert len(compare(Layers(block, padding="same"), given(IMAGES)).calls) == 3


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements():
    """A tensor that repeats downwards has nearly the statistics of some of its periods."""

    def upsampled_block(m, x):
        h = m.first(F.interpolate(x, scale_factor=2))
        return m.third(F.silu(m.other_norm(m.second(F.silu(m.norm(h)))))) + m.shortcut(h)

    stock = Layers(upsampled_block)
    stock.shortcut = nn.Conv2d(32, 32, 1)
    model = copy.deepcopy(prepared(stock).to(BF16))
    fuse(model, graph=True)
    period = torch.randn(1, 8, 4100, 32, device=DEVICE, dtype=BF16)
    with torch.no_grad(), kernel_calls() as calls:
        ours = model(period.repeat(1, 513, 1, 1).movedim(-1, 1))
        wanted = stock(period.repeat(1, 16, 1, 1).movedim(-1, 1))[:, :, -32:].float()
    assert ours.numel() > 2**31
    assert calls == ["upsampling moments", "norm moments", "norm residual"]
    assert (ours[:, :, -32:] - wanted).norm() < 0.02 * wanted.norm()


def test_rows_that_are_joined_in_front_are_no_frames():
    def joined(m, x, rows):
        return m.second(torch.cat([rows, F.silu(m.norm(m.first(x)))], 2))

    assert compare(Layers(joined), given(IMAGES, (2, 32, 2, 12))).calls == ["", ""]


def test_a_default_device_changes_nothing():
    result = compare(Layers(block), given(IMAGES), context=lambda: torch.device(DEVICE))
    assert result.calls == ["moments", "norm moments", "norm residual"]


def test_branches_do_not_keep_their_inputs_until_they_are_summed():
    def branches(m, x):
        parts = [
            conv(F.silu(m.norm(x * n))) for n, conv in enumerate((m.first, m.second, m.third), 1)
        ]
        return parts[0] + x + parts[1] + parts[2]

    assert compare(Layers(branches), given(IMAGES)).calls.count("residual") <= 1


def test_the_report_names_the_convolutions_of_each_size(monkeypatch):
    monkeypatch.setattr(planner, "pays", lambda layer, *_: layer.rows.size > 8)
    result = compare(Layers(block), given((2, 32, 6, 12)))
    assert not result.report.convolutions
    with torch.no_grad():
        given(IMAGES)(result.model, BF16)
    assert result.report.convolutions == {
        "first": "with the next norm's statistics",
        "second": "with the norm before it, the next norm's statistics",
        "third": "with the norm before it, the residual sum",
    }
    assert "Convolutions on our kernel: 3" in repr(result.report)


@pytest.mark.parametrize("residual", ["dead", "input", "returned", "read later", "normalised"])
def test_a_sum_overwrites_only_a_residual_that_nothing_needs(residual):
    def summing(m, x):
        skip = x if residual == "input" else m.first(x)
        h = F.silu(m.norm(skip))
        h = h if residual == "normalised" else F.silu(m.other_norm(m.second(h)))
        total = m.third(h) + skip
        return (
            total * skip if residual == "read later" else total,
            skip if residual == "returned" else x,
        )

    with mock.patch.object(launch, "convolve", wraps=launch.convolve) as kernel:
        assert compare(Layers(summing), given(IMAGES)).calls[-1].endswith("residual")
    assert (kernel.call_args.args[4].target is not None) == (residual == "dead")


def test_autocast():
    def run(model, dtype):
        return given_input(model, torch.float32)

    given_input = given(IMAGES)
    result = compare(Layers(block), run, torch.float32, lambda: torch.autocast(DEVICE, BF16))
    assert result.calls == ["moments", "norm residual"]  # the first one's input is float32


@pytest.mark.parametrize(
    "options", [{"stride": 2}, {"dilation": 2, "padding": 2}, {"groups": 2}], ids=str
)
def test_other_convolutions_stay_with_pytorch(options):
    function = lambda m, x: m.second(F.silu(m.norm(m.first(x))))  # noqa: E731
    assert not compare(Layers(function, **options), given(IMAGES)).calls


def test_gradients_and_float32_stay_with_pytorch():
    for dtype, trains in (BF16, True), (torch.float32, False):
        model = prepared(Layers(block)).to(dtype)
        fuse(model, graph=True)
        with kernel_calls() as calls, fused_calls() as norms, torch.set_grad_enabled(trains):
            given(IMAGES)(model, dtype)
        assert (calls, len(norms)) == ([], 2)


@pytest.mark.parametrize("written", ["input", "weight", "norm's weight", "sum"])
def test_what_is_changed_in_place_is_read_in_time(written):
    def changing(m, x):
        h = m.first(x)
        if written == "input":
            x.mul_(2)
        if written == "weight":
            m.first.weight.neg_()
        total = h + x
        a = F.silu(m.norm(total))
        if written == "norm's weight":
            m.norm.weight.mul_(2)
        if written == "sum":
            total.mul_(2)
        return m.second(a), total

    assert len(compare(Layers(changing), given(IMAGES)).calls) == 2


def test_a_weight_changed_through_data_shows_in_the_next_call():
    run = given(IMAGES)
    model = compare(Layers(block), run).model
    model.third.weight.data.zero_()
    model.third.bias.data.zero_()
    with torch.no_grad():
        torch.testing.assert_close(run(model, BF16), run(model.first, BF16), rtol=0.02, atol=0.02)


def test_each_size_makes_its_own_choice(monkeypatch):
    monkeypatch.setattr(planner, "pays", lambda layer, *_: layer.rows.size > 8)
    result = compare(Layers(block), given((2, 32, 6, 12)))
    assert (result.calls, len(result.norms)) == ([], 2)
    with torch.no_grad(), kernel_calls() as calls:
        given(IMAGES)(result.model, BF16)
    assert (len(calls), len(result.report.traces)) == (3, 1)


@pytest.mark.parametrize("left_out", range(3))
def test_any_link_of_a_chain_may_stay_with_pytorch(monkeypatch, left_out):
    monkeypatch.setattr(planner, "pays", lambda layer, *_: layer.rows.size != 12 - 2 * left_out)

    def shrinking(m, x):
        h = m.second(F.silu(m.norm(m.first(x))))
        return m.third(F.silu(m.other_norm(h + x[..., 2:-2, 2:-2])))

    assert len(compare(Layers(shrinking, padding=0), given((2, 32, 12, 14))).calls) == 2


def test_a_kernel_that_does_not_compile_warns_and_changes_no_result(monkeypatch):
    monkeypatch.setenv("FUSED_GROUPNORM_STRICT", "0")
    convolve = launch.convolve

    def failing(plan, load, *others):
        if load.norm:
            raise KernelError("NVRTC failed")
        return convolve(plan, load, *others)

    monkeypatch.setattr(launch, "convolve", failing)
    with pytest.warns(RuntimeWarning, match="NVRTC failed"):
        assert len(compare(Layers(block), given(IMAGES)).norms) == 2


def vae(family, **options):
    return getattr(pytest.importorskip("diffusers"), f"AutoencoderKL{family}")(**options)


def decoding(*shape):
    run = given(shape, method="decode", layout="contiguous")
    return lambda model, dtype: run(model, dtype).sample


def image_vae():
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 2}
    blocks["up_block_types"] = ("UpDecoderBlock2D",) * 2
    return vae("", block_out_channels=(32, 32), layers_per_block=0, **blocks)


def wan_vae():
    return vae("Wan", base_dim=32, dim_mult=[1, 2], num_res_blocks=0, temperal_downsample=[True])


def test_an_image_vae():
    result = compare(image_vae(), decoding(1, 4, 5, 6))
    assert result.calls[-4:] == [
        "upsampling moments",
        "norm moments",
        "norm residual moments",
        "norm",
    ]


@pytest.mark.models
def test_wans_vae_copies_no_cached_frames():
    result = compare(wan_vae(), decoding(1, 16, 3, 4, 5))
    assert result.calls[-4:] == ["upsampling", "front rms", "front residual rms", "front"]


@pytest.mark.models
@pytest.mark.wide
def test_hunyuans_vae():
    model = vae("HunyuanVideo", block_out_channels=(32,) * 4, layers_per_block=0, norm_num_groups=2)
    result = compare(model, decoding(1, 16, 2, 2, 3))
    assert result.calls[-4:] == [
        "upsampling moments",
        "norm moments",
        "norm residual moments",
        "norm",
    ]


@pytest.mark.models
@pytest.mark.wide
def test_cogvideoxs_vae():
    blocks = {"down_block_types": ("CogVideoXDownBlock3D",) * 2}
    blocks["up_block_types"] = ("CogVideoXUpBlock3D",) * 2
    model = vae("CogVideoX", block_out_channels=(32, 32), layers_per_block=0, **blocks)
    assert "front residual" in compare(model, decoding(1, 16, 5, 4, 5)).calls


def test_the_warm_up_compiles_just_the_kernels_that_run(monkeypatch):
    ahead, bound, gpu = set(), set(), devices.open_device(torch.device(DEVICE, 0))
    bind = gpu.bind
    monkeypatch.setattr(
        warm_up, "load_kernels", lambda all, _: ahead.update(x.variant for x in all)
    )
    monkeypatch.setattr(gpu, "bind", lambda one, why: bound.add(one.variant) or bind(one, why))
    compare(Layers(block), given(IMAGES))
    compare(Layers(with_full_size_term), given(IMAGES, IMAGES))
    assert ahead == bound
