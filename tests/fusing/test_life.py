"""Random lives of a traced model, each beside a stock twin. `LIVES=500` runs more of them."""

import contextlib
import copy
import os
import pickle
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fused_groupnorm import fuse

from fusing import DEVICE, prepared, without_tf32
from graphs import any_kernel, fresh_dynamo, fused_calls, sharing  # noqa: F401

LIVES = int(os.environ.get("LIVES", 6))
EVENTS = 30


class Block(nn.Module):
    def __init__(self, has_shortcut):
        super().__init__()
        self.conv1, self.conv2 = (nn.Conv2d(8, 8, 3, padding=1) for _ in range(2))
        self.norm1, self.norm2 = nn.GroupNorm(2, 8), nn.GroupNorm(2, 8)
        self.shortcut = nn.Conv2d(8, 8, 1) if has_shortcut else nn.Identity()
        self.projection = nn.Linear(4, 8)

    def forward(self, x, embedding):
        h = self.conv1(F.silu(self.norm1(x))) + self.projection(F.silu(embedding))[..., None, None]
        return (self.shortcut(x) + self.conv2(F.silu(self.norm2(h)))) / 1


class Net(nn.Module):
    """A small UNet's parts. Its `habit` is one more thing that real models do."""

    def __init__(self, habit):
        super().__init__()
        self.blocks = nn.ModuleList(Block(number != 1) for number in range(3))
        self.norm, self.head = nn.GroupNorm(2, 8), nn.Conv2d(8, 1, 3, padding=1)
        self.register_buffer("average", torch.randn(1, 8, 1, 1))
        self.habit, self.last_shape = habit, None

    def forward(self, x, embedding, index):
        if self.habit == "side effect":
            self.last_shape = tuple(embedding.shape)
        for block in self.blocks:
            x = block(x, embedding)
        if self.habit == "graph break":
            torch._dynamo.graph_break()
        h = F.silu(self.norm(x) + self.average)
        if self.habit == "dropout":
            h = F.dropout(h, 0.2, self.training)
        if self.habit == "average":
            with torch.no_grad():
                self.average.lerp_(x.mean((0, 2, 3), keepdim=True), 0.1)
        if self.habit == "handler":
            try:
                return self.head(h) * torch.ones(2)[index].sum()
            except IndexError:
                return self.head(-h)
        return self.head(h) * torch.ones(2)[index].sum()  # on the CPU, where it may fail


HABITS = "none", "side effect", "graph break", "dropout", "average", "handler"


class Life:
    """Each public method is an event. It draws from `rng`, and returns tensors to compare."""

    def __init__(self, model, seed, is_fused):
        self.model, self.rng, self.is_fused = model, random.Random(seed), is_fused
        self.optimizer = self._new_optimizer()
        self.pending = []  # each loss that waits for backward, with its input

    def infer(self):
        with self.rng.choice([torch.no_grad, torch.inference_mode])():
            return [self._run(*self._inputs())]

    def forward(self):
        x, *rest = self._inputs()
        output = self._run(x.requires_grad_(), *rest)
        self.pending.append(((output * self._randn(*output.shape)).mean(), x))
        return [output]

    def backward(self):
        self.forward()
        loss, x = self.pending.pop(self.rng.randrange(len(self.pending)))
        loss.backward()
        return [x.grad]

    def gradients(self):
        self.forward()
        loss, x = self.pending.pop()
        wanted = [x, *(p for p in self.model.parameters() if p.requires_grad)]
        return torch.autograd.grad(loss, wanted)

    def zero_grad(self):
        self.model.zero_grad(self.rng.random() < 0.5)

    def clip(self):
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 0.1)

    def step(self):
        self.optimizer.step()
        self.pending.clear()  # stock could not go on with them either

    def change_what_backward_does_not_need(self):
        biases = [p for name, p in self.model.named_parameters() if name.endswith("bias")]
        tensor = self.rng.choice([self.model.average, self.rng.choice(biases)])
        if self.rng.random() < 0.5:
            tensor.data = self._randn(*tensor.shape)
        else:
            with torch.no_grad():
                tensor.add_(self._randn(*tensor.shape))

    def duplicate(self):
        how = self.rng.choice([copy.copy, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
        self.model = how(self.model)
        if self.is_fused and how is not copy.deepcopy:
            fuse(self.model, graph=True)
        self.optimizer, self.pending = self._new_optimizer(), []

    def fail(self):
        x, embedding, index = self._inputs()
        inputs = self.rng.choice([(x, embedding, index + 5), (x[:, :3], embedding, index)])
        with torch.no_grad():
            return [self._run(*inputs)]

    def _run(self, *inputs):
        return self.rng.choice([self.model, self.model.forward])(*inputs)

    def _inputs(self):
        return self._randn(2, 8, 6, 4), self._randn(2, 4), torch.tensor([1])

    def _randn(self, *shape):
        generator = torch.Generator().manual_seed(self.rng.getrandbits(32))
        return torch.randn(shape, generator=generator).to(DEVICE)

    def _new_optimizer(self):
        return torch.optim.SGD(self.model.parameters(), 0.01, momentum=0.9)


WEIGHTS = {
    **{"backward": 6, "forward": 3, "change_what_backward_does_not_need": 3, "infer": 2},
    **{"gradients": 2, "zero_grad": 1, "clip": 2, "step": 2, "duplicate": 1, "fail": 2, "patch": 1},
}
PATCHES = [(Net, "forward"), (Block, "forward"), (nn.Conv2d, "forward"), (torch, "group_norm")]


def observe(life, event, seed):
    torch.manual_seed(seed)
    try:
        results, raised = getattr(life, event)() or [], None
    except (IndexError, RuntimeError) as error:
        results, raised = [], type(error)
    model = life.model
    gradients = [parameter.grad for parameter in model.parameters()]
    present = [gradient for gradient in gradients if gradient is not None]
    facts = {
        "raised": raised,
        "grad mode": torch.is_grad_enabled(),
        "random state": (torch.rand(1).item(), torch.rand(1, device=DEVICE).item()),
        "side effect": model.last_shape,
        "has gradient": [gradient is not None for gradient in gradients],
        "shared memory": sharing([*results, *present]),
        "layouts": [(t.shape, t.stride(), t.requires_grad) for t in (*results, *present)],
    }
    return facts, [results, present, [*model.parameters(), model.average]]


def assert_close(ours, theirs):
    floor = max((tensor.norm() for tensor in theirs), default=0) / 20
    for mine, other in zip(ours, theirs, strict=True):
        assert (mine - other).norm() <= 1e-3 * (other.norm() + floor)


def halved(function):
    return lambda *args, **kwargs: function(*args, **kwargs) / 2


@pytest.mark.usefixtures("any_kernel")
@pytest.mark.parametrize("seed", range(LIVES))
def test_life(seed):
    rng, stock = random.Random(seed), prepared(Net(HABITS[seed % len(HABITS)])).train()
    model = copy.deepcopy(stock)
    fuse(model, graph=True)
    lives, is_patched = (Life(model, seed, True), Life(stock, seed, False)), False
    with contextlib.ExitStack() as patches, fused_calls() as norms, without_tf32():
        for number, event in enumerate(rng.choices([*WEIGHTS], [*WEIGHTS.values()], k=EVENTS)):
            print(number, event)
            if event == "patch":
                patches.close()
                if is_patched := not is_patched:
                    owner, name = rng.choice(PATCHES)
                    patch = patches.enter_context(pytest.MonkeyPatch.context())
                    patch.setattr(owner, name, halved(getattr(owner, name)))
                continue
            (our_facts, ours), (facts, theirs) = (observe(life, event, number) for life in lives)
            assert our_facts == facts
            assert facts["raised"] is None or event == "fail"
            with torch.no_grad():
                for group in zip(ours, theirs, strict=True):
                    assert_close(*group)
    assert any(norm.activation == "silu" for norm in norms)
