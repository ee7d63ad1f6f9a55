"""The layouts that a fused model hands to other code, and `channels_last=True`."""

import copy
import functools
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fused_groupnorm import fuse, unfuse
from fused_groupnorm.channels_last import choice

from checks import in_layout
from fusing import (
    DEVICE,
    as_on_cuda,
    assert_same_training,
    error,
    fused_copy,
    norm_calls,
    output_and_gradients,
    prepared,
    randn,
    sandwich,
    with_kernels,  # noqa: F401
    without_tf32,
)
from slices import without_kernels


class Pool(nn.Module):
    def forward(self, input):
        self.strides = input.stride()
        return F.avg_pool2d(input, 3, 1, 1)


def pooled(stop):
    stock, run = sandwich(layout="channels_last")
    return nn.Sequential(*stock[:stop], Pool(), nn.AvgPool2d(2, 1, 1)), run


@pytest.mark.parametrize("weights", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("stop", [2, 3, 4], ids=["norm", "activation", "convolution"])
def test_other_code_gets_stocks_layout(stop, weights):
    stock, run = pooled(stop)
    model = fused_copy(stock.to(memory_format=weights))
    assert len(assert_same_training(model, as_on_cuda(stock), run)) == 1
    assert model[stop].strides == stock[stop].strides


@pytest.mark.parametrize("stop", [2, 3, 4], ids=["norm", "activation", "convolution"])
def test_pooling_is_right_in_channels_last(stop):
    """The oracle is the CPU. A pickle must bring the repair along."""
    stock, run = pooled(stop)
    model = pickle.loads(pickle.dumps(fused_copy(stock, channels_last=True)))
    actual = output_and_gradients(model, run)
    assert model[stop].strides[1] == 1
    expected = output_and_gradients(stock.cpu(), lambda m: run(lambda x: m(x.cpu().contiguous())))
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3, check_device=False)


@pytest.mark.parametrize("padding", [0, 1, (0, 1)], ids=str)
@pytest.mark.parametrize("shape", [(2, 4, 6, 5), (2, 1, 6, 5), (4, 6, 5)], ids=str)
def test_repaired_pooling(layout, shape, padding):
    def gradient(input):
        output = F.avg_pool2d(input.requires_grad_(), 3, 2, padding, count_include_pad=False)
        return torch.autograd.grad(output, input, output.detach())[0]

    input = in_layout(torch.randn(shape), layout)
    expected = gradient(input)
    library = choice._repair_pooling.__wrapped__("CPU") if DEVICE == "cpu" else None
    choice._repair_pooling("CUDA")
    try:
        actual = gradient(input.detach().to(DEVICE))
    finally:
        if library is not None:
            library._destroy()
    torch.testing.assert_close(actual, expected, check_device=False)
    assert actual.dim() == 3 or actual.is_contiguous() == expected.is_contiguous()


def test_channels_last_avoids_pytorchs_cpu_kernel():
    stock = nn.Sequential(nn.Conv2d(4, 4, 1), nn.GroupNorm(2, 4))
    stock[0].requires_grad_(False).bias.fill_(100)
    model, input = fused_copy(stock, channels_last=True), torch.randn(2, 4, 8, 8) / 10
    with without_kernels(), norm_calls() as calls:
        output = model(input)
        output.sum().backward()
    torch.testing.assert_close(output, stock(input), rtol=1e-3, atol=1e-3)
    assert len(calls) == 1


@pytest.mark.parametrize("undone", [False, True])
def test_trains_after_fusing_under_inference_mode(undone):
    stock, run = sandwich()
    model = copy.deepcopy(stock)
    run(model).sum().backward()
    with torch.inference_mode():
        fuse(model, channels_last=True)
        if undone:
            unfuse(model)
    assert model[0].weight.is_contiguous() == undone
    run(model).sum().backward()  # adds to the old gradients in place
    assert_same_training(model, stock, run)
    torch.optim.SGD(model.parameters(), 0.1).step()


def test_weights_made_under_inference_mode():
    with torch.inference_mode():
        stock, run = sandwich()
        model = copy.deepcopy(stock)
    fuse(model, channels_last=True)
    assert not model[0].weight.is_contiguous()
    with torch.inference_mode():
        torch.testing.assert_close(run(model), run(stock), rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("is_fused_first", [False, True])
def test_shared_memory_stays_shared(is_fused_first):
    model = sandwich()[0].cpu()
    if is_fused_first:
        fuse(model, channels_last=True)
    addresses = [parameter.data_ptr() for parameter in model.share_memory().parameters()]
    assert "in shared memory" in str(fuse(model, channels_last=True)) or is_fused_first
    unfuse(model)
    assert [parameter.data_ptr() for parameter in model.parameters()] == addresses


@pytest.mark.gpu
def test_pinned_weights_stay_pinned():
    model = sandwich()[0].cpu()._apply(torch.Tensor.pin_memory)
    fuse(model, channels_last=True)
    assert model[0].weight.is_pinned()
    assert not model[0].weight.is_contiguous()


def test_result_can_be_viewed_as_stocks():
    stock, input = prepared(nn.GroupNorm(2, 8)), in_layout(randn(2, 8, 4, 3), "channels_last")
    model = fused_copy(stock)
    with torch.no_grad(), norm_calls() as calls:
        assert model(input).stride() == as_on_cuda(stock)(input).stride()
    assert len(calls) == 1


def train(model, run, optimizer):
    optimizer.zero_grad()
    with without_tf32():
        (run(model) - 1).square().mean().backward()
    optimizer.step()


@pytest.mark.parametrize("kind", ["Adam", "AdamW", "SGD"])
def test_fused_optimizer_follows_its_weights_into_each_layout(kind):
    stock, run = sandwich()
    model = copy.deepcopy(stock)

    def optimizer_of(model):
        options = {"momentum": 0.9} if kind == "SGD" else {"eps": 1e-4}
        return getattr(torch.optim, kind)(model.parameters(), 1e-2, fused=True, **options)

    def reload():
        optimizers[0] = optimizer_of(model)
        optimizers[0].load_state_dict(copy.deepcopy(optimizers[1].state_dict()))

    def check_saved_layout():
        states = optimizers[0].state_dict()["state"].values()
        assert all(value.is_contiguous() for state in states for value in state.values())

    optimizers = [optimizer_of(model), optimizer_of(stock)]
    convert = functools.partial(fuse, model, channels_last=True)
    for change in (int, convert, reload, check_saved_layout, functools.partial(unfuse, model)):
        change()
        for each, optimizer in zip((model, stock), optimizers, strict=True):
            train(each, run, optimizer)
        assert error(model[0].weight, stock[0].weight) < 1e-4


def test_fused_optimizer_of_a_copy_with_gradients_that_were_assigned():
    stock, _ = sandwich()
    model = copy.deepcopy(fused_copy(stock, channels_last=True))
    gradient = torch.randn_like(stock[0].weight)
    for each in (stock, model):
        each[0].weight.grad = gradient.clone()
        optimizer = torch.optim.SGD(each.parameters(), 0.1, momentum=0.9, fused=True)
        optimizer.step()
    assert error(model[0].weight, stock[0].weight) < 1e-6
    assert optimizer.state_dict()["state"][0]["momentum_buffer"].is_contiguous()


def test_model_under_ddp_is_refused():
    wrapper = object.__new__(nn.parallel.DistributedDataParallel)  # which needs no process group
    nn.Module.__init__(wrapper)
    wrapper.module = sandwich()[0]
    with pytest.raises(ValueError, match="before wrapping"):
        fuse(wrapper, channels_last=True)
    assert wrapper.module[0].weight.is_contiguous()
