"""The VAEs that keep frames from one chunk of a video for the next."""

import copy

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from fused_groupnorm import fuse, unfuse
from fused_groupnorm.fusing.traced import tracing
from fused_groupnorm.graph import backend
from fused_groupnorm.graph.strips import free_memory
from fused_groupnorm.quirks import frame_caches

from architectures import ARCHITECTURES, VIDEO_VAES, WAN, video_vae
from fusing import DEVICE, error, without_tf32
from graphs import any_kernel, fresh_dynamo, fused_calls  # noqa: F401

pytestmark = pytest.mark.usefixtures("any_kernel")


def pair(family=None):
    stock = VIDEO_VAES[family]() if family else short_wan()
    model = copy.deepcopy(stock)
    return model, stock, fuse(model, graph=True)


def round_trip(vae, video):
    latent = vae.encode(video).latent_dist.mode()
    return latent, vae.decode(latent).sample


def assert_same_round_trips(model, stock, *shapes):
    for shape in shapes:
        video = torch.randn(shape).to(DEVICE)
        with torch.no_grad(), without_tf32():
            expected = round_trip(stock, video)
            with fused_calls() as norms:
                actual = round_trip(model, video)
        for ours, theirs in zip(actual, expected, strict=True):
            assert (ours.shape, ours.stride()) == (theirs.shape, theirs.stride())
            assert error(ours, theirs) < 1e-4
        assert sum(norm.activation == "silu" for norm in norms) > 0.75 * len(norms)


@pytest.mark.models
@pytest.mark.wide
@pytest.mark.parametrize("family", VIDEO_VAES)
def test_one_video_after_another_and_in_tiles(family):
    model, stock, report = pair(family)
    lengths = (1, 1) if family == "QwenImage" else (9, 1, 9)  # it is Wan's, for images
    assert_same_round_trips(model, stock, *[(1, 3, frames, 16, 16) for frames in lengths])
    assert report.fused
    assert (report.skipped, report.notes) == ({}, [])
    for vae in (model, stock):
        vae.enable_tiling(tile_sample_min_height=16, tile_sample_min_width=16)
        vae.tile_sample_stride_height = vae.tile_sample_stride_width = 8
    assert_same_round_trips(model, stock, (1, 3, min(lengths[0], 5), 8, 24))


def short_wan():
    """With one upsampling, of time and space."""
    shape = {"dim_mult": [1, 2], "temperal_downsample": [True], "scale_factor_spatial": 2}
    return video_vae("Wan", **(WAN | shape))()


def cogvideox():
    return ARCHITECTURES["diffusers/AutoencoderKLCogVideoX"]()[0]


@pytest.mark.parametrize(
    ("make", "frames", "tiles"),
    [
        (short_wan, (3, 5, 1, 4), (12, 12, 8, 8)),
        pytest.param(cogvideox, (5, 7, 3, 5), (48, 48, 1 / 3, 1 / 3), marks=pytest.mark.wide),
    ],
)
def test_only_the_first_clip_traces(make, frames, tiles):
    stock, counts = make(), []
    model = copy.deepcopy(stock)
    report = fuse(model, graph=True)
    for count, size in zip(frames, [(4, 4), (6, 8), (8, 2), (10, 14)], strict=True):
        if size == (10, 14):
            for vae in (model, stock):
                vae.enable_tiling(*tiles)
        latent = torch.randn(1, 4, count, *size).to(DEVICE)
        with torch.no_grad(), without_tf32(), fused_calls() as norms:
            actual, expected = (vae.decode(latent).sample for vae in (model, stock))
        assert actual.stride() == expected.stride()
        assert error(actual, expected) < 1e-4
        assert sum(norm.activation == "silu" for norm in norms) > 0.75 * len(norms)
        counts.append(len(report.traces))
    assert len(set(counts)) == 1
    second = fuse(stock, graph=True)  # another checkpoint
    with torch.no_grad(), without_tf32():
        stock.decode(latent)
    assert (second.traces, second.fused) == ([], report.fused)


def decode_chunk(vae, chunk, caches):
    with torch.no_grad(), without_tf32():
        return vae.decoder(chunk, feat_cache=caches, feat_idx=[0])


@pytest.fixture
def graphs(monkeypatch):
    found = []
    monkeypatch.setattr(
        tracing, "for_python", lambda *a: found.append(a[0]) or backend.for_python(*a)
    )
    return found


def test_wan_makes_one_graph_per_chunk_and_leaves_its_callers_caches_whole(graphs):
    model, stock, report = pair()
    chunks = torch.randn(4, 1, 4, 1, 4, 4).to(DEVICE)
    ours, theirs = [None] * 40, [None] * 40
    for chunk in chunks[:3]:
        held = [(cache, cache.clone()) for cache in ours if torch.is_tensor(cache)]
        with fused_calls() as norms:
            assert (
                error(decode_chunk(model, chunk, ours), decode_chunk(stock, chunk, theirs)) < 1e-4
            )
        assert all(cache.equal(before) for cache, before in held)
    assert len(graphs) == 3
    assert all(norm.form.pad for norm in norms if norm.activation)
    assert all("channels-last" in description for description in report.fused.values())
    if DEVICE == "cuda":  # the CPU's convolution of small volumes is always contiguous
        assert all(norm.is_channels_last for norm in norms)
    assert any(not cache.is_contiguous() for cache, _ in held)

    unfuse(model)  # stock code goes on from our caches
    actual, expected = decode_chunk(model, chunks[3], ours), decode_chunk(stock, chunks[3], theirs)
    assert actual.stride() == expected.stride()
    assert error(actual, expected) < 1e-4


def test_wan_returns_an_old_cache_to_the_allocator_at_once(monkeypatch):
    alive, release = [], frame_caches.release

    def note(cache):
        storage = StorageWeakRef(cache.untyped_storage())
        release(cache)
        alive.append(not storage.expired())

    monkeypatch.setattr(frame_caches, "release", note)
    model, _, _ = pair()
    with torch.no_grad():
        model.decode(torch.randn(1, 4, 2, 4, 4).to(DEVICE))
    assert set(alive) == {False}


@torch.library.custom_op("tests::may_run_out", mutates_args=())
def may_run_out(x: torch.Tensor) -> torch.Tensor:
    if FAILURES and FAILURES[0](x):
        raise torch.OutOfMemoryError
    return x.clone()


may_run_out.register_fake(torch.empty_like)
FAILURES = []


def with_failing_end(*vaes):
    for vae in vaes:
        vae.decoder.conv_out.register_forward_pre_hook(lambda _, a: (may_run_out(a[0]), *a[1:]))


@pytest.mark.wide
def test_wan_chunk_can_be_tried_again(monkeypatch):
    model, stock, _ = pair()
    with_failing_end(model, stock)
    chunks, results = torch.randn(3, 1, 4, 1, 4, 4).to(DEVICE), []
    for vae in (stock, model):
        caches = [None] * 40
        for chunk in chunks[:2]:
            decode_chunk(vae, chunk, caches)
        with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):  # noqa: PT012
            patch.setitem(globals(), "FAILURES", [lambda _: True])
            decode_chunk(vae, chunks[2], caches)
        with fused_calls() as norms:
            results.append(decode_chunk(vae, chunks[2], caches))
    assert norms
    assert error(*results) < 1e-4


@pytest.mark.wide
def test_wan_decodes_again_after_a_failure_in_a_later_chunk(monkeypatch):
    monkeypatch.setattr(free_memory, "free_bytes", lambda _: 2**34)
    model, stock, _ = pair()
    with_failing_end(model, stock)
    latent = torch.randn(1, 4, 2, 4, 4).to(DEVICE)
    with torch.no_grad(), without_tf32():
        with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):  # noqa: PT012
            patch.setitem(globals(), "FAILURES", [lambda x: x.shape[2] > 1])
            model.decode(latent)
        assert error(model.decode(latent).sample, stock.decode(latent).sample) < 1e-4


@pytest.mark.wide
def test_wan_trains():
    model, stock, _ = pair()
    latent = torch.randn(1, 4, 2, 4, 4).to(DEVICE)
    with without_tf32():
        for vae in (model, stock):
            vae.decode(latent).sample.square().sum().backward()
    gradients = [
        torch.cat([p.grad.flatten() for p in v.decoder.parameters()]) for v in (model, stock)
    ]
    assert error(*gradients) < 1e-3


def test_hunyuan_15_is_one_graph_without_a_node_for_each_row_of_its_mask(graphs):
    model, stock, _ = pair("HunyuanVideo15")
    latent = torch.randn(1, 4, 3, 4, 2).to(DEVICE)
    with torch.no_grad(), without_tf32():
        assert error(model.decode(latent).sample, stock.decode(latent).sample) < 1e-4
    (graph,) = graphs
    assert "setitem" not in graph.code
    unfuse(model)
    assert [vars(m).keys() for m in model.modules()] == [vars(m).keys() for m in stock.modules()]


@pytest.mark.models
def test_cogvideox_keeps_its_caches_channels_last():
    stock = cogvideox().decoder
    model, ours, theirs = copy.deepcopy(stock), None, None
    fuse(model, graph=True)
    for is_fused in (True, True, False):
        if not is_fused:
            unfuse(model)  # stock code goes on from our caches
        chunk = torch.randn(1, 4, 2, 4, 4).to(DEVICE)
        with torch.no_grad(), without_tf32():
            actual, ours = model(chunk, conv_cache=ours)
            expected, theirs = stock(chunk, conv_cache=theirs)
        assert actual.stride() == expected.stride()
        assert error(actual, expected) < 1e-4
        assert (ours["conv_out"].stride(1) == 1) == is_fused
