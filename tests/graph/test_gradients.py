"""Backward through a rewritten graph is stock's, in all that a caller can see."""

import pytest
import torch
import torch.nn.functional as F

from fused_groupnorm import fuse
from fused_groupnorm.graph.ops import conv_ops

import tiny_diffusers as tiny
from fusing import fused_copy, without_tf32
from graphs import Parts, any_kernel, fresh_dynamo, fused_calls, sample, sharing  # noqa: F401

pytestmark = pytest.mark.usefixtures("any_kernel")


def assert_same(program, function, limit=1e-4, rank=2):
    """`program(model)` returns tensors. Takes a module, or a function for `Parts`."""
    stock = function if isinstance(function, torch.nn.Module) else Parts(function, rank)
    model = fused_copy(stock, graph=True)
    with without_tf32():
        torch.manual_seed(1)
        expected = program(stock)
        torch.manual_seed(1)
        with fused_calls() as norms:
            actual = program(model)
    assert norms
    assert sharing(actual) == sharing(expected)
    floor = max(tensor.double().norm() for tensor in expected) / 20
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours.shape, ours.stride(), ours.dtype) == (
            theirs.shape,
            theirs.stride(),
            theirs.dtype,
        )
        assert (ours - theirs).double().norm() <= limit * (theirs.double().norm() + floor)
    return norms


def loss_of(output):
    return (output.float() * torch.randn(output.shape).to(output.device)).sum()


def grads(model):
    return [parameter.grad for parameter in model.parameters() if parameter.grad is not None]


SUMS = {
    "two biases": lambda m, x: F.silu(m.norm(m.first(x) + m.second(x))),
    "three biases": lambda m, x: F.silu(m.norm(m.first(x) + m.second(x) + m.shortcut(x))),
    "biases that no norm takes": lambda m, x: m.first(m.norm(x)) + m.second(x),
    "two embeddings": lambda m, x: m.norm(x + m.scale.view(2, 8, 1, 1) + m.shift.view(2, 8, 1, 1)),
    "a dropped copy": lambda m, x: (
        m.norm(x) * ((m.scale.view(2, 8, 1, 1) + 0) / 1 + m.shift.view(2, 8, 1, 1))
    ),
}


@pytest.mark.parametrize("name", SUMS)
def test_gradients_accumulate_apart(name):
    def program(model):
        for _ in range(2):
            loss_of(model(sample())).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        return grads(model)

    assert_same(program, SUMS[name])


def test_hook_that_changes_one_gradient_in_place():
    def program(model):
        for parameter in model.parameters():
            parameter.register_post_accumulate_grad_hook(lambda p: (p.grad.mul_(0.5), None)[1])
        loss_of(model(sample())).backward()
        return grads(model)

    assert_same(program, SUMS["three biases"])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_weights_that_move_to_other_memory_before_backward(dtype):
    def program(model):
        output = model(sample(dtype=dtype))
        for weight in model.parameters():
            old, weight.data = weight.data, weight.data.clone()
            old.fill_(7)  # as block swapping reuses a buffer
        loss_of(output).backward()
        return grads(model)

    limit = 1e-4 if dtype == torch.float32 else 0.1
    assert_same(program, Parts(LAYOUTS["pointwise"]).to(dtype), limit)


def test_micro_batches_of_a_unet():
    stock, run = tiny.unet()

    def program(model):
        for _ in range(4):
            loss_of(run(model)).backward()
        return grads(model)

    assert_same(program, stock, 1e-3)


def blocks(m, x):
    """Long enough to become channels-last."""
    return m.third(F.silu(m.other_norm(m.second(F.silu(m.norm(m.first(x)))))))


def overwrite_data(tensor):
    tensor.data = torch.randn(tensor.shape).to(tensor)


def add_in_place(tensor):
    with torch.no_grad():
        tensor.add_(1)


def with_upcast(m, x, other):
    return F.silu(m.norm(other.float()))


NOT_SAVED_IN_STOCK = {  # a function of an input and another tensor, and that tensor
    "shift": (lambda m, x, t: F.silu(m.norm(x) + t), lambda m: m.shift.detach().clone()),
    "full-size shift": (lambda m, x, t: F.silu(m.norm(x) + t), lambda m: sample()),
    "scale": (lambda m, x, t: F.silu(m.norm(x) * (1 + t)), lambda m: m.scale),
    "embedding": (lambda m, x, t: F.silu(m.norm(m.first(x) + t)), lambda m: m.shift),
    "summand": (lambda m, x, t: F.silu(m.norm(t + m.shift)), lambda m: sample()),
    "half input": (with_upcast, lambda m: sample().half()),
    "norm's bias": (lambda m, x, t: blocks(m, x), lambda m: m.norm.bias),
    "convolution's bias": (lambda m, x, t: blocks(m, x), lambda m: m.first.bias),
    "bias in a sum": (lambda m, x, t: m.norm(m.first(x) + x).relu(), lambda m: m.first.bias),
    "InstanceNorm's weight": (
        lambda m, x, t: F.silu(F.instance_norm(x, weight=t)),
        lambda m: m.weight,
    ),
    "input of an RMS norm": (
        lambda m, x, t: F.silu(F.normalize(t.float(), dim=1) * m.weight.view(8, 1, 1)),
        lambda m: sample().bfloat16(),
    ),
}


@pytest.mark.parametrize("name", NOT_SAVED_IN_STOCK)
def test_changes_before_backward(name):
    function, other_of = NOT_SAVED_IN_STOCK[name]

    def program(model):
        for change in (overwrite_data, add_in_place):
            other = other_of(model)
            output = model(sample().requires_grad_(), other)
            change(other)
            loss_of(output).backward()
        return grads(model)

    assert_same(program, function)


def test_state_that_is_updated_in_place():
    def program(model):
        state = sample()
        for _ in range(3):
            state += model(state)
        loss_of(state).backward()
        return grads(model)

    assert_same(program, lambda m, x: F.silu(m.norm(x + m.shift)))


def made_for_inference(m, x, outside):
    with torch.inference_mode():
        inside = x.mean((2, 3), keepdim=True)
    return F.silu(m.norm(x) + outside) + m.other_norm(x + inside) + m.norm(x) * inside.clone()


def test_tensors_made_under_inference_mode():
    def program(model):
        with torch.inference_mode():
            outside = sample()
        loss_of(model(sample(), outside)).backward()
        return grads(model)

    assert_same(program, made_for_inference)


def leaves_inference_mode(m, x):
    with torch.inference_mode():
        gain = x.mean()
        with torch.inference_mode(False):
            return F.silu(m.norm(m.first(x))) * gain.clone()


def test_norm_outside_inference_mode():
    def program(model):
        loss_of(model(sample())).backward()
        return grads(model)

    assert_same(program, leaves_inference_mode)


def copies_to_leave_inference_mode(m, x):
    h = F.silu(m.norm(m.first(x)))
    with torch.inference_mode(False):
        return m.second(h.clone())


def test_copy_that_leaves_the_callers_inference_mode_stays():
    model = Parts(copies_to_leave_inference_mode)
    report = fuse(model, graph=True)
    with torch.inference_mode():
        assert model(sample()).requires_grad
    assert len(report.fused) == 1
    assert not any("Stock code" in note for note in report.notes)


def saved_bytes(model, input):
    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    model(input)
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        output = model(input)
    assert output.requires_grad
    return sum(size for size in storages.values() if size >= input.nbytes)


@pytest.mark.parametrize("activation", [F.leaky_relu, F.elu])
@pytest.mark.parametrize(
    "before",
    [lambda m, h: m.norm(h).add_(m.other_norm(m.second(h))), lambda m, h: m.second(m.norm(h))],
    ids=["two norms", "convolution"],
)
def test_activation_in_place_keeps_no_more_than_stock(activation, before):
    def function(m, x):
        return m.shortcut(activation(before(m, m.first(x)), inplace=True))

    def program(model):
        loss_of(model(sample())).backward()
        return grads(model)

    assert_same(program, function)
    stock, input = Parts(function), sample().repeat(1, 1, 8, 8)
    with fused_calls() as norms:
        assert saved_bytes(fused_copy(stock, graph=True), input) <= saved_bytes(stock, input)
    assert norms


def with_sum_for_two_heads(m, x):
    total = x + m.scale.expand_as(x)
    return F.silu(m.norm(total)), total * 2


HEADS = {
    "repeated op": lambda m, x: (m.norm(m.first(F.silu(x))), m.other_norm(m.second(F.silu(x)))),
    "sum": lambda m, x: with_sum_for_two_heads(m, x)[::-1],
}


@pytest.mark.parametrize("name", HEADS)
def test_backward_through_each_head_in_turn(name):
    def program(model):
        input = sample().requires_grad_()
        for head in model(input):
            loss_of(head).backward()
        return [input.grad, *grads(model)]

    assert_same(program, HEADS[name])


LAYOUTS = {
    "convolutions": blocks,
    "pointwise": lambda m, x: m.shortcut(F.silu(m.norm(blocks(m, x)))),
    "residual": lambda m, x: blocks(m, F.silu(m.norm(blocks(m, x) + x))),
    "scaled input": lambda m, x: blocks(m, F.pad(x * 2, (1, 0, 1, 0), mode="replicate")),
    "joined": lambda m, x: blocks(m, torch.cat([x, blocks(m, x)], 2)),
    "permuted input": lambda m, x: blocks(m, x.transpose(-1, -2).contiguous()),
}


@pytest.mark.parametrize("rank", [2, 3])
@pytest.mark.parametrize("name", LAYOUTS)
def test_gradients_have_stock_strides(name, rank):
    def program(model):
        input = sample(*(3, 6, 4)[-rank:]).requires_grad_()
        (by_input,) = torch.autograd.grad(loss_of(model(input)), input, create_graph=True)
        wanted = [input, *model.parameters()]
        first = torch.autograd.grad(loss_of(model(input)), wanted, allow_unused=True)
        # On a GPU, stock's second derivatives of weights are transposed.
        second = torch.autograd.grad(by_input.square().sum() / 100, wanted, allow_unused=True)
        dense = [gradient.contiguous() for gradient in second if gradient is not None]
        return [by_input, *(gradient for gradient in first if gradient is not None), *dense]

    function = LAYOUTS[name]
    if rank == 3 and name == "scaled input":
        function = lambda m, x: blocks(m, F.pad(x * 2, (1, 0) * 3, mode="replicate"))  # noqa: E731
    assert_same(program, function, 1e-3, rank)


def test_gradients_of_a_pointwise_convolution_in_half_precision():
    def program(model):
        loss_of(model(sample(dtype=torch.bfloat16))).backward()
        return grads(model)

    assert_same(program, Parts(LAYOUTS["pointwise"]).bfloat16(), 0.1)


def test_gradient_of_a_1x1_kernel_gets_contiguous_strides():
    """cuDNN's has channels-last ones, which the CPU's never has."""
    assert conv_ops._contiguous(torch.empty_strided((4, 8, 1, 1), (8, 1, 8, 8))).stride()[2:] == (
        1,
        1,
    )


def test_contiguous_summand_of_a_channels_last_tensor():
    def program(model):
        other = sample().requires_grad_()
        output = model(sample().contiguous(memory_format=torch.channels_last), other)
        return torch.autograd.grad(output, other, sample())

    assert_same(program, lambda m, x, other: blocks(m, x) + other)


@pytest.mark.parametrize("activation", [F.relu, F.relu6, F.leaky_relu])
def test_penalty_gives_zeros_to_the_bias_before_a_straight_activation(activation):
    def program(model):
        input = sample().requires_grad_()
        (by_input,) = torch.autograd.grad(loss_of(model(input)), input, create_graph=True)
        return torch.autograd.grad(by_input.square().sum(), [model.weight, model.bias])

    assert_same(program, lambda m, x: activation(m.norm(x)), 1e-3)


def seen_cast(m, x):
    wide = x.half().float()
    return wide, F.silu(m.norm(wide)) + wide


def seen_factor(m, x):
    factor = 1 + m.scale
    return factor, F.silu(m.norm(x) * factor)


def seen_mean_square(m, x):
    square = x.square().mean(1, keepdim=True)
    return square, m.norm(F.silu(x * (square + 1e-3).rsqrt()))


@pytest.mark.parametrize("function", [seen_cast, seen_factor, seen_mean_square])
def test_gradient_of_a_returned_value(function):
    def program(model):
        seen, output = model(sample().requires_grad_())
        return torch.autograd.grad(loss_of(output), seen)

    assert_same(program, function, 1e-3)


def test_gradient_of_a_value_that_a_hook_keeps():
    def program(model):
        kept = []
        model.norm.register_forward_pre_hook(lambda _, inputs: kept.extend(inputs))
        output = model(sample().half().requires_grad_())
        return torch.autograd.grad(loss_of(output), kept)

    assert_same(program, lambda m, x: F.silu(m.norm(x.float())))
