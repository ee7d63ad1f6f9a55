"""A model in use traces seldom: blocks and checkpoints share graphs, and nothing traces forever."""

import copy
import gc
import warnings
import weakref
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from fused_groupnorm import fuse
from fused_groupnorm.fusing.traced import entry, running, site, versions

import tiny_diffusers as tiny
from fusing import DEVICE, error, prepared, randn, sandwich, without_tf32
from graphs import Parts, any_kernel, fresh_dynamo, fused_calls  # noqa: F401
from tiny_diffusers import diffusers

pytestmark = pytest.mark.usefixtures("any_kernel")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.drop, self.act = nn.LayerNorm(8), nn.Dropout(0.5), nn.GELU()
        self.to_q, self.to_k, self.to_v, self.out = (nn.Linear(8, 8) for _ in range(4))

    def forward(self, x, scale=1.0):
        h = self.norm(x)
        h = F.scaled_dot_product_attention(self.to_q(h), self.to_k(h), self.to_v(h))
        return self.drop(self.out(self.act(h))) * scale + x


class Net(nn.Module):
    def __init__(self, block=Block):
        super().__init__()
        self.first, self.last = (nn.Conv2d(8, 8, 3, padding=1) for _ in range(2))
        self.norm, self.blocks = nn.GroupNorm(2, 8), nn.ModuleList(block() for _ in range(4))

    def forward(self, x, scale=1.0):
        tokens = self.last(F.silu(self.norm(self.first(x)))).flatten(2).transpose(1, 2)
        for block in self.blocks:
            tokens = block(tokens, scale=scale)
        return self.finish(tokens)

    def finish(self, tokens):
        return tokens * 2


class Twins:
    """A fused model and a stock one, which are changed alike."""

    def __init__(self, stock):
        self.stock = prepared(stock)
        self.model = copy.deepcopy(stock)
        self.report = fuse(self.model, graph=True)

    def change(self, function):
        for each in (self.stock, self.model):
            torch.manual_seed(3)
            function(each)

    def step(self, *inputs, activations=1, **options):
        """Compares one call. Returns the modules that it has traced."""
        before, results = len(self.report.traces), []
        for each in (self.stock, self.model):
            torch.manual_seed(1)
            with torch.no_grad(), without_tf32(), fused_calls() as norms:
                result = each(*inputs or [randn(2, 8, 4, 3)], **options)
            results.append(getattr(result, "sample", result))
        assert error(*results) < 1e-4
        assert results[0].stride() == results[1].stride()
        traced = [trace.module for trace in self.report.traces[before:]]
        fused = sum(norm.activation is not None for norm in norms)
        # A call that traces may start again.
        assert fused >= activations if traced else fused == activations, self.report
        return traced


def add_lora(name, *targets, rank=2):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=rank, target_modules=list(targets), init_lora_weights=False)

    def add(model):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Already found a `peft_config`")
            peft.inject_adapter_in_model(config, model, name)
        for layer in lora_layers(model):
            layer.set_adapter(name)
            for old in set(layer.lora_A) - {name}:
                layer.delete_adapter(old)

    return add


def lora_layers(model):
    return [module for module in model.modules() if hasattr(module, "lora_A")]


def test_blocks_share_one_graph_for_any_size():
    twins = Twins(Net())
    assert twins.step() == ["", "blocks.0"]
    assert twins.step(randn(1, 8, 5, 7)) == []
    assert "Traces: 2" in str(twins.report)
    assert {trace.cause for trace in twins.report.traces} == {"its first call"}
    assert all(trace.seconds > 0 for trace in twins.report.traces)


def test_lora_traces_only_the_blocks_and_its_changes_only_once():
    twins = Twins(Net())
    twins.step()
    twins.change(add_lora("first", "to_q", "out"))
    assert not twins.model.first.weight.requires_grad
    assert twins.step() == ["blocks.0"]
    twins.change(lambda model: [layer.set_scale("first", 0.5) for layer in lora_layers(model)])
    assert twins.step() == ["blocks.0"]
    assert ".scaling['first']" in twins.report.traces[-1].cause
    for number in range(70):
        twins.change(add_lora(f"style{number}", "to_q", "out", rank=1 + number % 3))
        assert twins.step() == []
    twins.change(lambda model: [layer.merge() for layer in lora_layers(model)])
    assert twins.step() == []
    assert not twins.report.notes


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_lora_of_convolutions_traces_once(memory_format):
    twins = Twins(Net().to(memory_format=memory_format))
    for number in range(3):
        twins.change(add_lora(f"style{number}", "first", "last"))
        assert bool(twins.step()) == (number == 0)
    seen = []
    twins.change(lambda m: m.last.lora_B["style2"].register_forward_hook(lambda *_: seen.clear()))
    assert twins.step()


def test_lora_names_in_training_trace_once():
    twins, input = Twins(Net()), randn(2, 8, 4, 3)
    for number in range(4):
        twins.change(add_lora(f"style{number}", "to_q", "first"))
        with without_tf32():
            twins.change(lambda model: model(input).square().sum().backward())
        ours, theirs = (
            torch.cat([p.grad.flatten() for p in each.parameters() if p.requires_grad])
            for each in (twins.model, twins.stock)
        )
        assert error(ours, theirs) < 1e-3
    assert len(twins.report.traces) == 2


def test_unet_with_a_processor_and_a_lora_strength_for_each_call():
    twins = Twins(tiny.conditional_unet()[0])
    inputs = randn(2, 4, 8, 8), torch.tensor(5, device=DEVICE), randn(2, 3, 8)

    def traced(**options):
        return twins.step(*inputs, activations=17, cross_attention_kwargs=options)

    traced()
    processor = diffusers.models.attention_processor.AttnProcessor
    twins.change(lambda model: model.set_attn_processor(processor()))
    assert {name.split(".")[-2] for name in traced()} == {"transformer_blocks"}
    twins.change(add_lora("first", "to_q"))
    for scale in 1.0, 0.5:
        assert {name.split(".")[-2] for name in traced(scale=scale)} == {"transformer_blocks"}
    assert traced(scale=0.7) == []


def test_changing_number_traces_once():
    twins = Twins(Net())
    counts = [len(twins.step(scale=scale)) for scale in (0.5, 0.6, 0.7, 0.8)]
    assert counts == [2, 2, 0, 0]


class Counts(Block):
    calls = 0

    def forward(self, x, scale):
        self.calls += 1
        return super().forward(x)


class ReadsTheCount(Net):
    def finish(self, tokens):
        return tokens * self.blocks[0].calls


class Overwrites(Block):
    def forward(self, x, scale):
        return super().forward(x.mul_(2))


class Widens(Block):
    def forward(self, x, scale):
        return super().forward(x).repeat(1, 2, 1)


class KeepsLayout(Block):
    def forward(self, x, scale):
        return x + super().forward(x)


class AsksForLayout(Block):
    def forward(self, x, scale):
        return super().forward(x, 2 if x.is_contiguous() else 3)


class Buffered(Block):
    def __init__(self):
        super().__init__()
        self.register_buffer("gain", torch.ones(8))

    def forward(self, x, scale=1.0):
        return super().forward(x, self.gain)


class SwapsABuffer(Net):
    def finish(self, tokens):
        return torch.func.functional_call(self.blocks[0], {"gain": tokens.mean((0, 1))}, tokens)


class Breaks(Block):
    def forward(self, x, scale):
        torch._dynamo.graph_break()
        return super().forward(x)


class SetsTheScale(Net):
    def forward(self, x):
        for block in self.blocks:
            block.drop.p = 0.25
        return super().forward(x)


class DrawsFirst(Net):
    def forward(self, x):
        return super().forward(x + torch.randn_like(x))


@pytest.mark.filterwarnings("ignore:fused_groupnorm runs stock code")
@pytest.mark.parametrize(
    ("net", "block"),
    [
        *[(Net, block) for block in (Overwrites, KeepsLayout, AsksForLayout)],
        (SwapsABuffer, Buffered),
        *[(ReadsTheCount, Counts), (DrawsFirst, Widens), (SetsTheScale, Block)],
    ],
)
def test_block_that_does_more_than_compute_is_traced_with_its_caller(net, block):
    twins = Twins(net(block))
    twins.change(lambda model: model.train())
    for _ in range(3):
        twins.step()
    assert twins.step() == []


def test_block_with_a_graph_break_warns_once():
    twins = Twins(Net(Breaks))
    with pytest.warns(RuntimeWarning, match="stock code in the model, .*graph_break") as caught:
        assert [bool(twins.step(activations=0)) for _ in range(3)] == [True, False, False]
    assert len([each for each in caught if "fused_groupnorm" in str(each.message)]) == 1


def test_later_hook_and_patch_inside_a_block_apply(monkeypatch):
    twins = Twins(Net())
    twins.step()
    twins.change(lambda model: model.blocks[2].to_v.register_forward_hook(lambda *c: c[2] * 2))
    assert twins.step() == ["blocks.2"]
    monkeypatch.setattr(nn.GELU, "forward", lambda _, x: x.tanh())
    assert "" not in twins.step()
    kept = {}
    twins.change(lambda m: m.blocks[1].register_forward_hook(lambda *c: kept.update({m: c[2]})))
    twins.step()
    assert error(kept[twins.model], kept[twins.stock]) < 1e-4


class Attends(Block):
    def forward(self, x, context, factor):
        return super().forward(x) * factor + context.sum(-1, keepdim=True)


class Spaced(Net):
    """Other ops run between its blocks, as in SD 1.5."""

    def forward(self, x, factors=(2, 2, 2, 2)):
        tokens = F.silu(self.norm(self.first(x))).flatten(2).mT.contiguous()
        context = tokens.cos()
        for block, factor in zip(self.blocks, factors, strict=False):
            tokens = block(tokens, context, factor).tanh()
        return tokens


def test_blocks_that_get_the_same_arguments_are_checked_together(monkeypatch):
    twins, events = Twins(Spaced(Attends)), []
    twins.step()
    ready_block = site.Site.ready_block

    def checking(self, call, path, *given):
        step = ready_block(self, call, path, *given)
        events.append("check")
        return lambda tokens: events.append("run") or step(tokens)

    monkeypatch.setattr(site.Site, "ready_block", checking)
    twins.step()
    assert events == ["check"] * 4 + ["run"] * 4


def test_block_that_is_checked_early_sees_each_change():
    twins = Twins(Spaced(Attends))
    for factors in (2, 2, 2, 2), (2, 2, 3, 2), (1, 1, True, 1), (2, 2, 2, 2):
        twins.step(factors=factors)
    twins.change(lambda model: model.blocks[2].to_v.register_forward_hook(lambda *c: c[2] * 2))
    twins.step()
    twins.change(lambda m: setattr(m.blocks[3].out, "bias", nn.Parameter(randn(8))))
    twins.step()
    twins.change(lambda model: model.blocks.pop(3))
    twins.step()


class Positioned(Buffered):
    def forward(self, x):
        return Block.forward(self, x) + self.gain


class Queries(Net):
    """Its first block to run gets a tensor that all blocks hold."""

    def __init__(self):
        super().__init__(Positioned)
        self.blocks[0].gain = torch.randn(2, 12, 8)

    def forward(self, x, start):
        tokens = self.blocks[0].gain
        for block in self.blocks[start:]:
            tokens = block(tokens).tanh()
        return tokens + F.silu(self.norm(x)).mean()


def test_block_is_not_checked_early_on_tokens_that_it_holds():
    twins = Twins(Queries())
    twins.change(lambda m: [setattr(block, "gain", m.blocks[0].gain) for block in m.blocks])
    for start in 1, 0, 0, 1, 1:
        twins.step(start=start)


class AsksForGradient(Block):
    def forward(self, x):
        return super().forward(x, 3 if x.requires_grad else 1)


class TwoStreams(Net):
    def forward(self, x, first, second):
        return F.silu(self.norm(x)).mean() + self.blocks[0](first) + self.blocks[1](second)


def test_block_is_not_checked_early_for_tokens_that_need_a_gradient():
    twins = Twins(TwoStreams(AsksForGradient))
    for needs in False, True, True:
        twins.step(randn(2, 8, 4, 3), randn(2, 12, 8), randn(2, 12, 8).requires_grad_(needs))


class Refining(Spaced):
    def __init__(self):
        super().__init__(Attends)
        self.refiner = nn.ModuleList([Attends()])

    def forward(self, x, refines):
        tokens = F.silu(self.norm(x)).flatten(2).mT.contiguous()
        context = tokens.cos()
        for block in [*self.blocks, *(self.refiner if refines else ())]:
            tokens = block(tokens, context, 2).tanh()
        return tokens


def test_blocks_of_the_last_call_may_be_gone():
    twins = Twins(Refining())
    for refines in False, True:
        twins.step(refines=refines)
    twins.change(lambda model: setattr(model, "refiner", None))
    twins.step(refines=False)


def test_checkpoints_share_graphs_and_are_freed():
    first = Twins(Net())
    first.step()
    expected, models = dict(first.report.fused), weakref.WeakSet([first.model])
    del first
    for number in range(70):
        twins = Twins(Net().requires_grad_(number % 2 == 0))
        assert twins.step() == []
        assert twins.report.fused == expected
        models.add(twins.model)
    assert len(models) == 1


def test_converted_checkpoint_gets_its_own_graphs():
    first, second = Twins(Net()), Twins(Net())
    first.step()
    assert second.step() == []
    second.change(lambda model: model.to(memory_format=torch.channels_last))
    assert second.step() == [""]
    assert first.step() == []


def test_models_that_differ_each_stay_fused_in_bounded_memory(monkeypatch):
    monkeypatch.setattr(versions, "_MOST_GRAPHS", 3)
    monkeypatch.setattr(versions, "_MOST_UNUSED", 2)
    for number in range(8):
        named = Parts(lambda m, x: F.silu(m.norm(x)) * len(m.name))
        named.name = "a" * number + "b"
        Twins(named).step()
        Twins(
            nn.Sequential(
                nn.Conv2d(8, 2 + 2 * number, 1), nn.GroupNorm(1, 2 + 2 * number), nn.SiLU()
            )
        ).step()
    gc.collect()
    shelves = list(versions._shelves.values())
    assert len(shelves) <= 2
    assert all(len(shelf.matching().graphs) <= 3 for shelf in shelves)


def test_patch_that_holds_a_model_does_not_keep_it_alive():
    def patch_for(owner):
        return lambda _, x: x + owner.norm.bias

    model = prepared(Net())
    fuse(model, graph=True)
    with mock.patch.object(Net, "finish", patch_for(model)):
        model(randn(2, 8, 4, 3))
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


def test_second_pipeline_keeps_the_firsts_graphs_and_report():
    unet, run = sandwich()
    first = diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler())
    second = diffusers.LDMPipeline(sandwich()[0], unet, diffusers.DDIMScheduler())
    reports = [fuse(first, graph=True)]
    run(unet)
    reports.append(fuse(second, graph=True))
    run(unet)
    assert [len(report.traces) for report in reports] == [1, 0]
    with torch.no_grad():
        run(unet)
    assert [len(report.traces) for report in reports] == [2, 1]
    assert reports[0].fused == reports[1].fused != {}
    assert fuse(first, graph=True) is reports[0]


class WithHelper(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(8, width, 1), nn.GroupNorm(1, width)

    def forward(self, x):
        return self.helper(x)

    def helper(self, x):
        h = F.silu(self.norm(self.conv(x)))
        torch._dynamo.graph_break()
        return h


def test_users_own_compile_keeps_its_limit():
    fused = [Twins(WithHelper(width)) for width in range(2, 5)]
    graphs = []
    with torch._dynamo.config.patch(recompile_limit=2):
        for twins in fused:
            twins.step()
        helper = torch.compile(fused[0].stock.helper, backend=lambda g, _: graphs.append(g) or g)
        helper(randn(2, 8, 4, 3))
    assert len(graphs) == 1


def test_counter_in_forward_traces_twice():
    def function(m, x):
        m.steps += 1
        return F.silu(m.norm(x)) * m.steps

    stock = Parts(function)
    stock.steps = 0
    twins = Twins(stock)
    assert sum(len(twins.step()) for _ in range(12)) <= 3
    assert twins.model.steps == 12


def test_block_that_is_told_its_size_serves_any():
    class Windowed(Block):
        def forward(self, x, height, width):
            return super().forward(x.reshape(-1, height, width, 8).flip(1).flatten(1, 2))

    class Caller(Net):
        def forward(self, x):
            tokens = F.silu(self.norm(x)).flatten(2).transpose(1, 2).contiguous()
            return self.blocks[0](tokens, x.shape[2], x.shape[3])

    twins = Twins(Caller(Windowed))
    assert [len(twins.step(randn(2, 8, size, 3))) for size in (4, 5, 6)] == [1, 0, 0]


@pytest.mark.filterwarnings("ignore:fused_groupnorm runs stock code")
@pytest.mark.parametrize("changes", ["size", "attribute"])
def test_tracing_resumes_once_changes_settle(changes):
    def function(m, x):
        for _ in range(x.shape[-1] if changes == "size" else len(m.task)):
            x = x + 1
        return F.silu(m.norm(x))

    model = Parts(function)
    report, fused = fuse(model, graph=True), []
    for step in range(30):
        model.task = "abc"[: 1 + step % 3]
        with torch.no_grad(), fused_calls() as norms:
            model(randn(2, 8, 4, 2 + min(step, 8)))
        fused.append(norms[0].activation is not None)
    assert not all(fused)
    assert all(fused[-6:])
    assert sum(trace.module == "" for trace in report.traces) <= 7


class Finishing(nn.Sequential):
    def forward(self, x):
        return self.finish(super().forward(x))


def test_difference_from_another_model_is_not_taken_for_a_change():
    for finish in lambda x: x + 1, lambda x: x * 2, lambda x: x - 1:
        model = Finishing(nn.Conv2d(8, 8, 1), nn.GroupNorm(2, 8), nn.SiLU())
        model.finish = finish
        twins, input = Twins(model), randn(2, 8, 4, 3)
        for each in input, input.contiguous(memory_format=torch.channels_last), input[:, :, :1]:
            assert twins.step(each) == [""]
        assert not twins.report.notes


def test_hook_that_appends_costs_only_its_own_part():
    layers = [nn.Sequential(nn.GroupNorm(2, 8), nn.SiLU(), nn.Conv2d(8, 8, 1)) for _ in range(2)]
    twins, handles = Twins(nn.Sequential(*layers)), []

    def add_hook(model):
        model.seen = seen = []
        handles.append(model[1][2].register_forward_hook(lambda *call: seen.append(call[2])))

    twins.change(add_hook)
    for _ in range(2):
        twins.step(activations=2)
    with pytest.warns(RuntimeWarning, match="keeps changing") as caught:
        counts = [len(twins.step(activations=1)) for _ in range(11)]
    assert len(caught) == 1
    assert not any(counts[1:])
    assert len(twins.model.seen) == 13
    assert max(map(error, twins.model.seen, twins.stock.seen)) < 1e-4
    for handle in handles:
        handle.remove()
    with torch.no_grad():
        for _ in range(20):
            twins.model(randn(2, 8, 4, 3))
    assert twins.step(activations=2) == []


def test_child_that_is_called_directly_is_fused():
    class Wrapper(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def forward(self, x):
            return self.net(x)

        def training_step(self, x):
            return self.net(x).sum()

    model = prepared(Wrapper())
    fuse(model, graph=True)
    with fused_calls() as norms:
        model.training_step(randn(2, 8, 4, 3)).backward()
    assert [norm.activation for norm in norms] == ["silu"]


def spelled_out(x):
    return F.silu(x * torch.rsqrt(x.square().mean(1, keepdim=True) + 1e-6))


class Spelled(nn.Conv2d):
    def forward(self, x):
        return spelled_out(super().forward(x))


def test_model_with_nothing_to_fuse_is_not_traced():
    twins = Twins(nn.Sequential(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8), nn.SiLU()))
    assert twins.step(activations=0) == []
    assert twins.report.notes == ["Nothing is traced: the model has no norm to fuse."]


class OnlyNamesANorm(nn.Conv2d):
    def forward(self, x):
        return F.conv2d(x, F.normalize(self.weight, dim=0))


def test_model_whose_graph_has_no_norm_runs_as_stock_from_then_on():
    twins = Twins(OnlyNamesANorm(8, 8, 1))
    assert twins.step(activations=0) == [""]
    with mock.patch.object(running, "run", wraps=running.run) as run:
        twins.step(activations=0)
        assert not run.called
        assert twins.report.notes == ["Stock code runs in the model: its graphs have no norm."]
        fuse(twins.model, graph=True, memory_limit=2**30)
        twins.step(activations=0)
        assert run.called
        assert not twins.report.notes


def test_model_that_shows_no_norm_inside_a_checkpoint_skips_the_checks_afterwards():
    twins, input = Twins(OnlyNamesANorm(8, 8, 1)), randn(2, 8, 4, 3)
    for model in twins.stock, twins.model:
        with without_tf32():
            twice = nn.Sequential(model, model)
            checkpoint(twice, input, use_reentrant=False).square().sum().backward()
    assert twins.report.traces
    assert error(twins.model.weight.grad, twins.stock.weight.grad) < 1e-5
    with mock.patch.object(entry, "_why_stock") as check:
        twins.model(input)
    assert not check.called


class NormsOnRequest(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = (MayNormalise() for _ in range(2))

    def encode(self, x, normalises):
        return self.encoder(x, normalises)

    def decode(self, x):
        return self.decoder(x, True)


class MayNormalise(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = (nn.Conv2d(8, 8, 3, padding=1) for _ in range(2))

    def forward(self, x, normalises):
        x = self.first(x)
        return self.last(F.silu(F.group_norm(x, 2)) if normalises else x)


def test_norm_that_shows_elsewhere_does_not_change_a_checkpoints_second_run():
    twins, input = Twins(NormsOnRequest()), randn(2, 8, 4, 3)
    for model in twins.stock, twins.model:
        with torch.no_grad():
            model.encode(input, False)
        with without_tf32():
            latent = checkpoint(model.encode, input, True, use_reentrant=False)
            model.decode(latent).square().sum().backward()
    assert twins.report.fused
    assert error(*(m.encoder.first.weight.grad for m in (twins.model, twins.stock))) < 1e-3


def test_norm_that_is_only_spelled_out_stays_fused():
    twins = Twins(nn.Sequential(Spelled(8, 8, 1)))
    assert [twins.step() for _ in range(3)] == [[""], [], []]


class Mixin:
    def normalised(self, x):
        return F.group_norm(x, 2)


class Unhelped(Mixin, nn.ReLU):
    pass


class Helped(Mixin, nn.Module):
    def forward(self, x):
        return self.normalised(x)


class Choosing(nn.Module):
    kind = "group"

    def by_group(self, x):
        return F.group_norm(x, 2)

    def forward(self, x):
        return getattr(self, f"by_{self.kind}")(x)


@pytest.mark.parametrize("cls", [Unhelped, Helped, Choosing])
def test_a_norm_counts_only_where_a_call_can_reach_it(cls):
    model = cls()
    report = fuse(model, graph=True)
    model(randn(2, 4, 6))
    assert bool(report.traces) == (cls is not Unhelped)
