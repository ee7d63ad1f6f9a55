"""The strided kernel, on tensors that are permuted, sliced and broadcast."""

import random

import pytest
import torch
from builds import spilled_bytes

from fused_groupnorm.strided import launch
from fused_groupnorm.strided.variant import Formula, StridedVariant
from fused_groupnorm.strided.walk import Access, Layout, walk_over

from cpu_as_gpu import strided_result
from hardware import BY_ARCHITECTURE, HAS_GPU

DTYPES = torch.bfloat16, torch.float16, torch.float32


def random_view(rng, shape, dtype, device, may_broadcast):
    """A view of this shape, and the larger tensor that it lies in."""
    order = rng.sample(range(len(shape)), len(shape))
    sizes = [1 if may_broadcast and rng.random() < 0.2 else shape[dim] for dim in order]
    margins = [rng.choice([0, 0, 0, 0, 1, 8]) for _ in shape]
    whole = torch.randn([n + more for n, more in zip(sizes, margins, strict=True)]).to(
        device, dtype
    )
    view = whole[tuple(slice(margin, None) for margin in margins)]
    return view.movedim(tuple(range(len(shape))), order), whole


def check_random_call(seed, device, variants):
    rng = random.Random(seed)
    dtypes = [DTYPES[seed % 3] if rng.random() < 0.8 else torch.float32 for _ in range(4)]
    while not variants:
        shape = [rng.choice([1, 2, 3, 8, 16, 24, 64]) for _ in range(rng.randint(1, 4))]
        if torch.Size(shape).numel() > 20_000:
            continue
        target, whole = random_view(rng, shape, dtypes[0], device, False)
        sources = [random_view(rng, shape, d, device, True)[0] for d in dtypes[1 : 2 + seed % 3]]
        before = whole.clone()
        if not launch.has_written(target, sources):
            assert whole.equal(before)
    expected = before.as_strided(target.shape, target.stride(), target.storage_offset())
    expected.copy_(strided_result(Formula.SUM, None, sources))
    assert whole.equal(before)


@pytest.mark.parametrize("seed", range(60 if HAS_GPU else 6))
def test_random_views(device, as_if_large, seed):
    check_random_call(seed, device, as_if_large)


@pytest.mark.stress
@pytest.mark.parametrize("seed", range(100, 400))
def test_many_random_views(device, as_if_large, seed):
    check_random_call(seed, device, as_if_large)


def test_a_copy_keeps_every_bit(device, as_if_large):
    bits = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=device).view(2, 128, 256).mT
    target = torch.empty(bits.shape, dtype=torch.bfloat16, device=device)
    assert launch.copy(target, bits.view(torch.bfloat16)).view(torch.int16).equal(bits)
    assert [variant.formula for variant in as_if_large] == [Formula.COPY]


def test_what_it_leaves_to_pytorch(device, as_if_large):
    source = torch.randn(8, 16, device=device).T
    for other in source.double(), source.long(), source._neg_view(), source.contiguous():
        assert launch.copy(torch.empty(16, 8, dtype=other.dtype, device=device), other).equal(other)
    target = launch.copy(torch.empty(16, 8, device=device), source.requires_grad_())
    assert target.grad_fn is not None
    assert as_if_large == []


def test_a_block_reads_whole_lines_of_a_transposed_source():
    layouts = Layout((1, 128), 2, 0), Layout((4096, 1), 2, 0)
    walk = walk_over((128, 4096), layouts)
    assert (walk.width, walk.accesses) == (8, (Access.GATHER,))
    assert walk.dimensions[:2] == [(4, (8, 8 * 4096)), (64, (128, 1))]


@pytest.mark.gpu
def test_offsets_past_32_bits(device):
    if torch.cuda.mem_get_info()[0] < 20 * 2**30:
        pytest.skip("needs 20 GiB")
    rows = torch.randn(64, 1024, device=device).half()
    source = rows.expand(2**16 + 8, -1, -1).mT
    target = torch.empty(source.shape, dtype=source.dtype, device=device)
    assert launch.has_written(target, [source])
    assert all(target[place].equal(rows.T) for place in (0, 2**15 + 1, -1))


@pytest.mark.skipif(torch.version.cuda is None, reason="a CPU build brings no NVRTC")
@pytest.mark.matrix
@pytest.mark.parametrize("architecture", BY_ARCHITECTURE)
def test_it_spills_nothing(architecture):
    sources = [(dtype, access) for dtype in DTYPES[1:] for access in Access]
    variant = StridedVariant(Formula.MODULATED_NORM, "silu", 8, torch.float16, tuple(sources))
    assert spilled_bytes(variant, architecture) == 0
