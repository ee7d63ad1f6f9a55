"""`memory_limit`, and calls that run out of memory."""

import contextlib
import copy
import gc
import re
import sys
import weakref
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from strips import assert_exact_in_strips, cut_into, least_limit, pinned  # noqa: F401
from torch import nn

from fused_groupnorm import fuse, unfuse
from fused_groupnorm.convolution import launch, planner
from fused_groupnorm.graph.ops import norm_ops
from fused_groupnorm.graph.strips import cutter, free_memory, host_memory, planning, sweeps

from fusing import DEVICE, error, prepared, randn, without_tf32
from graphs import any_kernel  # noqa: F401

MIB = 2**20
stand_in = pytest.mark.usefixtures("any_kernel")


class Decoder(nn.Module):
    def __init__(self, width=8, middle=lambda h: h):
        super().__init__()
        self.middle = middle
        self.convs = nn.ModuleList(nn.Conv2d(width, n, 3, 1, 1) for n in (width, width, width, 3))
        self.norms = nn.ModuleList(nn.GroupNorm(4, width) for _ in range(3))

    def forward(self, x):
        x = self.middle(self.convs[0](F.interpolate(x, scale_factor=2)))
        h = self.convs[1](F.silu(self.norms[0](x)))
        x = x + self.convs[2](F.silu(self.norms[1](h)))
        return self.convs[3](F.silu(self.norms[2](x)))


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad(), without_tf32():
        yield


@pytest.fixture
def decoder():
    """A model, an input whose tensors take 256 KiB each, and its result."""
    model, input = prepared(Decoder()), randn(1, 8, 128, 16)
    return model, input, model(input)


def small_wan():
    options = {"dim_mult": [1, 2], "num_res_blocks": 1, "temperal_downsample": [True]}
    return prepared(pytest.importorskip("diffusers").AutoencoderKLWan(base_dim=4, **options))


def memory_notes(report):
    return [note for note in report.notes if "strips" in note]


@pytest.mark.parametrize(
    ("options", "kind", "words"),
    [
        ({"graph": True, "memory_limit": 0}, ValueError, "positive"),
        ({"graph": True, "memory_limit": -1}, ValueError, "positive"),
        ({"graph": True, "memory_limit": 2e9}, TypeError, "integer"),
        ({"graph": True, "memory_limit": "2GB"}, TypeError, "integer"),
        ({"graph": True, "memory_limit": True}, TypeError, "integer"),
        ({"memory_limit": MIB}, ValueError, "graph=True"),
    ],
)
def test_bad_limits(options, kind, words):
    with pytest.raises(kind, match=words):
        fuse(Decoder(), **options)


@stand_in
def test_a_call_that_fits_is_not_cut_and_one_that_does_not_is(decoder, pinned):  # noqa: F811
    model, input, wanted = decoder
    report = fuse(model, graph=True, memory_limit=2 * MIB)
    whole = model(input)
    assert not memory_notes(report)
    fuse(model, graph=True, memory_limit=MIB // 3)
    cut = model(input)
    assert "in host memory" in memory_notes(report)[0]
    assert error(cut, wanted) < 1e-5
    assert cut.stride() == whole.stride()
    assert torch.equal(model(input), cut)
    assert (len(report.traces), pinned) == (1, set())
    unfuse(model)
    assert torch.equal(model(input), wanted)


@stand_in
def test_the_least_limit_that_the_error_names_works(decoder):
    model, input, wanted = decoder
    least = least_limit(model, lambda m: m(input))
    assert wanted.numel() * 4 < least < MIB // 4
    fuse(model, graph=True, memory_limit=least)
    assert error(model(input), wanted) < 1e-5
    fuse(model, graph=True, memory_limit=least - 100)
    with pytest.raises(torch.OutOfMemoryError, match="too little"):
        model(input)


@stand_in
def test_heavy_weights_do_not_shrink_strips_to_single_rows():
    model, input = prepared(Decoder(128)), randn(1, 128, 512, 2)  # each weight is over 0.5 MiB
    report = fuse(model, graph=True, memory_limit=11 * MIB // 2)
    model(input)
    assert int(re.search(r"strips of (\d+)", memory_notes(report)[0])[1]) >= 16


@stand_in
def test_a_graph_that_cannot_be_cut_names_the_op():
    def counting(h):
        seen.add_(1)
        return h

    seen = torch.zeros((), device=DEVICE)
    model, input = prepared(Decoder(middle=counting)), randn(1, 8, 128, 16)
    fuse(model, graph=True, memory_limit=MIB // 2)
    with pytest.raises(torch.OutOfMemoryError, match=r"add_ changes a tensor.*memory_limit of \d+"):
        model(input)
    assert not seen


@stand_in
def test_a_graph_with_no_norm_keeps_the_limit_too():
    class Checking(Decoder):
        def forward(self, x):
            x = self.norms[0](x)
            if x.isnan().any():
                raise ValueError
            return self.convs[3](F.interpolate(x, scale_factor=8))

    model, input = prepared(Checking()), randn(1, 8, 16, 16)
    wanted = model(input)
    fuse(model, graph=True, memory_limit=wanted.nbytes)
    with pytest.raises(torch.OutOfMemoryError, match="too little"):
        model(input)
    fuse(model, graph=True, memory_limit=2 * MIB)
    assert error(model(input), wanted) < 1e-5


def test_a_model_that_is_not_traced_refuses_a_limit():
    with pytest.raises(ValueError, match="has no norm"):
        fuse(nn.Conv2d(8, 8, 3), graph=True, memory_limit=MIB)


@stand_in
@pytest.mark.skipif(torch.__version__ < "2.11", reason="its Dynamo keeps weak references")
def test_weights_can_be_swapped_after_strips(decoder):
    model, input, _ = decoder
    fuse(model, graph=True, memory_limit=MIB // 3)
    model(input)
    assert not any(map(weakref.getweakrefs, model.parameters()))


@stand_in
def test_too_little_host_memory(decoder, monkeypatch):
    model, input, _ = decoder
    monkeypatch.setattr(host_memory, "available_bytes", lambda: 1000)
    fuse(model, graph=True, memory_limit=MIB // 3)
    with pytest.raises(torch.OutOfMemoryError, match=r"needs 0\.\d+ MiB of host memory"):
        model(input)


@stand_in
def test_gradients_are_not_cut(decoder):
    model, input, _ = decoder
    report = fuse(model, graph=True, memory_limit=1000)
    with torch.enable_grad():
        model(input).sum().backward()
    assert "needs gradients" in memory_notes(report)[0]


@stand_in
def test_an_interruption_leaves_nothing_pinned(decoder, pinned):  # noqa: F811
    model, input, wanted = decoder
    fuse(model, graph=True, memory_limit=MIB // 3)
    normalise = sweeps.Run._normalise

    def interrupted(*arguments):
        if pinned:
            raise KeyboardInterrupt
        return normalise(*arguments)

    gc.disable()
    try:
        with (
            mock.patch.object(sweeps.Run, "_normalise", interrupted),
            pytest.raises(KeyboardInterrupt) as held,
        ):
            model(input)
        assert held.tb
        assert not pinned
    finally:
        gc.enable()
    assert error(model(input), wanted) < 1e-5


@stand_in
def test_long_work_shows_progress(decoder, monkeypatch, capsys):
    model, input, _ = decoder
    fuse(model, graph=True, memory_limit=MIB // 3)
    model(input)
    assert "Strips" not in capsys.readouterr().err
    monkeypatch.setattr(cutter, "_SECONDS_BEFORE_PROGRESS", 0)
    model(input)
    assert "Strips" in capsys.readouterr().err


@pytest.fixture
def little_memory(monkeypatch):
    """Has the norms of large tensors run out of memory. Gives a list of those failures."""
    failures, run_form = [], norm_ops.functional.run

    def failing(operands, *options):
        if operands[0].numel() >= 2**16 and type(operands[0]) is torch.Tensor:
            failures.append(operands[0].shape)
            raise torch.OutOfMemoryError("CUDA out of memory")
        return run_form(operands, *options)

    monkeypatch.setattr(norm_ops.functional, "run", failing)
    monkeypatch.setattr(free_memory, "free_bytes", lambda _: MIB // 2)
    return failures


@stand_in
def test_a_call_that_runs_out_of_memory_finishes_and_the_next_does_not_fail(decoder, little_memory):
    model, input, wanted = decoder
    report = fuse(model, graph=True)
    assert error(model(input), wanted) < 1e-5
    assert error(model(input), wanted) < 1e-5
    assert len(little_memory) == 1
    assert "cut into strips" in memory_notes(report)[0]


@pytest.fixture
def fragments(monkeypatch):
    """Has strips fail if they are planned for over `room` bytes. `limits` lists the attempts."""
    found, plan, run = mock.Mock(limits=[]), planning.Planner.plan, sweeps.Run.run

    def planning_for(planner, arguments, limit, *rest):
        found.limits.append(limit)
        return plan(planner, arguments, limit, *rest)

    def failing(*arguments):
        if found.limits[-1] > found.room:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return run(*arguments)

    monkeypatch.setattr(planning.Planner, "plan", planning_for)
    monkeypatch.setattr(sweeps.Run, "run", failing)
    return found


@stand_in
def test_strips_that_run_out_of_memory_start_again_with_less(decoder, little_memory, fragments):
    model, input, wanted = decoder
    fragments.room = 3 * MIB // 8
    fuse(model, graph=True)
    for _ in range(2):
        assert error(model(input), wanted) < 1e-5
    assert [limit > fragments.room for limit in fragments.limits] == [True, False, False]


@stand_in
def test_strips_that_keep_running_out_of_memory_give_up_for_one_call(
    decoder, little_memory, fragments
):
    model, input, wanted = decoder
    fragments.room, report = 0, fuse(model, graph=True)
    with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory"):
        model(input)
    assert "they ran out of memory too" in memory_notes(report)[0]
    fragments.room = MIB
    assert error(model(input), wanted) < 1e-5


@stand_in
def test_with_more_room_the_largest_share_is_tried_again(
    decoder, little_memory, fragments, monkeypatch
):
    model, input, _ = decoder
    fragments.room = 3 * MIB // 8
    fuse(model, graph=True)
    model(input)
    fragments.room = MIB
    monkeypatch.setattr(free_memory, "free_bytes", lambda _: 5 * MIB // 8)
    model(input)
    assert fragments.limits[2:] == [MIB // 2]


@stand_in
def test_a_call_that_seemed_to_fit_does_not_fail_twice(decoder, little_memory, monkeypatch):
    model, input, wanted = decoder
    monkeypatch.setattr(free_memory, "free_bytes", lambda _: 3 * MIB // 2)
    fuse(model, graph=True)
    for _ in range(2):
        assert error(model(input), wanted) < 1e-5
    assert len(little_memory) == 1


@stand_in
def test_a_limit_above_the_free_memory(decoder, little_memory, fragments):
    model, input, wanted = decoder
    fragments.room = MIB // 2
    fuse(model, graph=True, memory_limit=3 * MIB // 4)
    for _ in range(2):
        assert error(model(input), wanted) < 1e-5
    assert [limit > fragments.room for limit in fragments.limits] == [True, False, False]


@stand_in
@pytest.mark.parametrize("limit", [None, MIB // 3])
def test_a_failure_to_pin_is_not_put_down_to_the_gpu(decoder, little_memory, monkeypatch, limit):
    model, input, _ = decoder
    pin = mock.Mock(side_effect=host_memory.PinningError("could not be pinned"))
    monkeypatch.setattr(host_memory, "_pin", pin)
    fuse(model, graph=True, memory_limit=limit)
    with pytest.raises(torch.OutOfMemoryError, match="pinned"):
        model(input)
    assert pin.call_count == 1


@stand_in
def test_where_strips_do_not_help_the_error_is_pytorchs(decoder, little_memory, monkeypatch):
    model, input, _ = decoder
    monkeypatch.setattr(free_memory, "free_bytes", lambda _: 1000)
    report = fuse(model, graph=True)
    with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory"):
        model(input)
    assert "too little" in memory_notes(report)[0]


@stand_in
def test_running_out_of_memory_does_not_hold_the_input(decoder, little_memory, monkeypatch):
    model, input, _ = decoder
    monkeypatch.setattr(free_memory, "free_bytes", lambda _: 1000)
    fuse(model, graph=True)
    model(randn(1, 8, 16, 16))
    own = input.clone()
    alive = weakref.ref(own)
    gc.disable()
    try:
        with contextlib.suppress(torch.OutOfMemoryError):
            model(own)
        del own
        assert little_memory
        assert alive() is None
    finally:
        gc.enable()


@stand_in
@pytest.mark.parametrize(
    "middle",
    [
        lambda h: F.alpha_dropout(h, 0.5, True),
        lambda h: F.scaled_dot_product_attention(h, h, h, dropout_p=0.5),
        lambda h: torch.poisson(h.abs()),
        nn.InstanceNorm2d(8, track_running_stats=True),
    ],
    ids=["alpha_dropout", "attention", "poisson", "running statistics"],
)
def test_a_graph_with_effects_does_not_run_twice(middle, little_memory, monkeypatch):
    monkeypatch.setattr(free_memory, "free_bytes", lambda _: 2**30)
    model = prepared(Decoder(middle=middle)).train()
    fuse(model, graph=True)
    with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory"):
        model(randn(1, 8, 128, 16))


@stand_in
@pytest.mark.parametrize(
    "middle",
    [
        lambda h: F.scaled_dot_product_attention(h, h, h),
        lambda h: torch.where((h > 0) & (h < 1), h, 0),
        lambda h: F.interpolate(input=h, scale_factor=2.0),
        lambda h: torch.reshape(input=h, shape=(1, 2, 4, 256, 32)).flatten(1, 2),
        lambda h: F.pad(input=h, pad=(1, 1, 1, 1), mode="reflect"),
        lambda h: h * F.conv2d(h, h).sign(),
    ],
    ids=["attention", "and", "interpolate", "reshape", "pad", "its own weight"],
)
def test_a_graph_that_only_computes_runs_again(middle, little_memory, monkeypatch):
    monkeypatch.setattr(free_memory, "free_bytes", lambda _: 2**30)
    model, input = prepared(Decoder(middle=middle)), randn(1, 8, 128, 16)
    wanted = model(input)
    fuse(model, graph=True)
    assert error(model(input), wanted) < 1e-5
    assert little_memory


@stand_in
def test_weights_that_comfyui_would_evict_count_as_free(decoder, little_memory, monkeypatch):
    model, input, wanted = decoder
    monkeypatch.setattr(free_memory, "free_bytes", lambda _: 1000)
    monkeypatch.setitem(sys.modules, "comfy.memory_management", mock.Mock(aimdo_enabled=True))
    vbars = mock.Mock(vbars_analyze=lambda index: MIB // 2)
    monkeypatch.setitem(sys.modules, "comfy_aimdo.model_vbar", vbars)
    report = fuse(model, graph=True)
    assert error(model(input), wanted) < 1e-5
    assert memory_notes(report)[0].startswith("A call of the model was cut into strips")


def test_strips_use_the_convolution_kernel(hopper, monkeypatch):
    for name in ("pays", "pays_on_load"):
        monkeypatch.setattr(planner, name, lambda *_: True)
    stock, input = prepared(Decoder(32)).half(), randn(2, 32, 4, 3).half()
    with mock.patch.object(launch, "convolve", wraps=launch.convolve) as kernel:
        assert_exact_in_strips(stock, lambda m: m(input), 3, limit=2e-3)
    loads, stores = ([call.args[place] for call in kernel.call_args_list] for place in (1, 4))
    assert sum(load.norm is not None for load in loads) == 9  # three strips of three layers
    assert sum(store.residual is not None for store in stores) == 3


@pytest.mark.parametrize(("samples", "height"), [(1, 2), (1, 3), (2, 3), (2, 8)])
def test_where_there_is_room_a_block_overwrites_its_residual(hopper, monkeypatch, samples, height):
    for name in ("pays", "pays_on_load"):
        monkeypatch.setattr(planner, name, lambda *_: True)
    stock, input = prepared(Decoder(32)).half(), randn(samples, 32, 4, 3).half()
    schedule = assert_exact_in_strips(stock, lambda m: m(input), height, limit=2e-3, spills=False)
    assert len(schedule.overwrites) == 1


@stand_in
@pytest.mark.models
def test_a_video_keeps_one_set_of_caches_and_none_if_interrupted(monkeypatch, pinned):  # noqa: F811
    vae = small_wan()
    fuse(vae, graph=True, memory_limit=2**34)
    alive, most, empty = weakref.WeakSet(), [], host_memory._Block.__init__

    def counting(block, *arguments):
        empty(block, *arguments)
        alive.add(block)
        most.append(len(alive))

    monkeypatch.setattr(host_memory._Block, "__init__", counting)
    with cut_into(100):
        vae.decode(randn(1, 16, 4, 3, 4))
    caches = sum(isinstance(m, nn.Conv3d) and m.kernel_size[0] > 1 for m in vae.decoder.modules())
    assert caches / 2 < max(most) <= caches + 4

    def interrupted(*arguments):  # in the second chunk
        if len(ran) > 1:
            assert pinned
            raise KeyboardInterrupt
        return run(*arguments)

    run = sweeps.Run.run
    with (
        mock.patch.object(sweeps.Run, "run", interrupted),
        cut_into(100) as ran,
        pytest.raises(KeyboardInterrupt),
    ):
        vae.decode(randn(1, 16, 4, 3, 4))
    gc.collect()
    assert not pinned


@stand_in
@pytest.mark.models
def test_the_limits_that_a_video_is_told_of_rise_until_one_works():
    vae = small_wan()
    limits, latent = [1], randn(1, 16, 6, 6, 6)
    for _ in range(12):
        fuse(vae, graph=True, memory_limit=limits[-1])
        try:
            vae.decode(latent)
            break
        except torch.OutOfMemoryError as error:
            limits.append(int(re.search(r"memory_limit of (\d+)", str(error))[1]))
    assert limits == sorted(set(limits))
    assert 1 < len(limits) < 12


def peak_of(step):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    result = step()
    return result, torch.cuda.max_memory_allocated() - before


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_the_limit_holds(dtype, pinned):  # noqa: F811
    stock, input = prepared(Decoder(64)).to(dtype), randn(2, 64, 301, 250).to(dtype)
    model = copy.deepcopy(stock)
    wanted, least = stock(input), least_limit(model, lambda m: m(input))
    for limit in least, 30 * MIB, 100 * MIB, 200 * MIB, 400 * MIB, 800 * MIB:
        fuse(model, graph=True, memory_limit=limit)
        result, peak = peak_of(lambda: model(input))
        assert peak <= limit
        assert error(result, wanted) < (2e-2 if dtype == torch.bfloat16 else 1e-5)
        assert not pinned


@pytest.mark.gpu
def test_really_running_out_of_memory():
    stock, input = prepared(Decoder(64)).bfloat16(), randn(1, 64, 1000, 500).bfloat16()
    wanted, report = stock(input), fuse(stock, graph=True)
    torch.cuda.empty_cache()
    # The whole call could otherwise fit into the gaps of segments that are partly in use.
    blocks = (block for segment in torch.cuda.memory_snapshot() for block in segment["blocks"])
    gaps = sorted(block["size"] for block in blocks if block["state"] == "inactive")
    _plugs = [torch.empty(size, dtype=torch.uint8, device=DEVICE) for size in gaps if size > MIB]
    allowed = torch.cuda.memory_reserved() + 300 * MIB
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        assert error(stock(input), wanted) < 2e-2
        failures = torch.cuda.memory_stats()["num_ooms"]
        assert error(stock(input), wanted) < 2e-2
        assert torch.cuda.memory_stats()["num_ooms"] == failures
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "cut into strips" in memory_notes(report)[0]
