"""A kernel is counted by the op that launched it."""

import pytest
import torch
from torch import nn

from fused_groupnorm import compat
from fused_groupnorm.compat import ProfiledEvent
from fused_groupnorm.profiling import gpu
from fused_groupnorm.profiling.kinds import Kernel, kind_of, split

FORWARD, BACKWARD = "aten::cudnn_convolution", "aten::convolution_backward"
AMPERE = "ampere_bf16_scudnn_128x64_relu_interior_nn_v1"
CUTLASS = "void cutlass::Kernel<ImplicitGemmConvolution<cutlass::transform::threadblock::Tile>>(P)"


@pytest.mark.parametrize(
    ("name", "op", "kind"),
    [
        ("fused_groupnorm", None, "ours"),
        ("fused_groupnorm", "fused_groupnorm::convolution", "ours"),
        ("fused_groupnorm_convolution", None, "maths"),
        (AMPERE, FORWARD, "maths"),
        (CUTLASS, BACKWARD, "maths"),
        ("unheard_of", "aten::addmm", "maths"),
        ("unheard_of", "aten::_addmm_activation", "maths"),
        ("unheard_of", "aten::_flash_attention_backward", "maths"),
        ("gemm_like", "aten::add_", "rest"),
        ("reduce_kernel", "aten::sum", "rest"),
        ("upsample", "aten::upsample_linear1d", "rest"),
        ("void cudnn::engines_precompiled::nchwToNhwcKernel<__nv_bfloat16>", FORWARD, "rest"),
        ("void (anonymous namespace)::tensorTransformGeneric<float>()", BACKWARD, "rest"),
        ("void setTensor5d_kernel<float>", BACKWARD, "rest"),
        ("Memset (Device)", BACKWARD, "rest"),
        (AMPERE, None, "maths"),
        (CUTLASS, None, "maths"),
        ("nvjet_tst_128x256_64x4_2x1_v_bz_coopA_bias_TNN", None, "maths"),
        ("void convertTensor_kernel<float>", None, "rest"),
        ("triton_poi_fused_convolution_native_group_norm_silu_3", None, "rest"),
        ("triton_tem_fused_addmm_0", None, "maths"),
    ],
)
def test_kinds_of_kernel(name, op, kind):
    assert kind_of(Kernel(name, op)) == kind


def test_kernel_is_linked_to_its_op_and_not_to_a_driver_call_of_the_same_number():
    events = [
        ProfiledEvent(BACKWARD, 1),
        ProfiledEvent("aten::sum", 2),
        ProfiledEvent("cudaLaunchKernel", 1),
        ProfiledEvent("Torch-Compiled Region: 0/0", 3),
        *(ProfiledEvent("k", 9, op_id, (0, 7)) for op_id in (1, 2, 3, 0)),
    ]
    assert [span.kernel.op for span in gpu.spans_of(events)] == [BACKWARD, "aten::sum", None, None]


def test_kernel_that_starts_early_is_not_counted_while_it_waits():
    spans = [("helper", 0, 1, 12), ("pass", 0, 0, 10), ("copy", 1, 2, 7), ("helper", 0, 20, 21)]
    seconds = gpu.without_overlaps(map(gpu.Span._make, spans))
    assert list(seconds) == ["pass", "copy", "helper"]
    assert list(seconds.values()) == pytest.approx([10e-9, 5e-9, 3e-9])


@pytest.mark.filterwarnings("ignore:.*clears events")
def test_profilers_events_are_read():
    with (
        torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler,
        torch.profiler.record_function("an annotation"),
    ):
        nn.Conv2d(2, 2, 1)(torch.ones(1, 2, 2, 2)).sum().backward()
    events = compat.profiled_events(profiler)
    ids = {event.name: event.id for event in events}
    assert 0 < ids["aten::convolution"] < ids[BACKWARD]
    assert "an annotation" not in ids
    assert gpu.spans_of(events) == []


@pytest.mark.gpu
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_real_convolution(dtype, layout):
    conv = nn.Conv2d(256, 256, 3, padding=1).to("cuda", dtype, memory_format=layout)
    x = torch.randn(8, 256, 64, 64).to("cuda", dtype, memory_format=layout).requires_grad_()
    gradient = torch.randn_like(x)

    def step():
        with torch.profiler.record_function("an annotation"):
            torch.autograd.grad(conv(x), (x, *conv.parameters()), gradient)
        torch.cuda.synchronize()

    step()
    kernels = gpu.seconds_by_kernel(step)
    assert {k.op for k in kernels if kind_of(k) == "maths"} == {FORWARD, BACKWARD}, kernels
    assert {"aten::add_", "aten::sum"} <= {k.op for k in kernels if kind_of(k) == "rest"}, kernels
    assert "an annotation" not in {k.name for k in kernels}
    assert split(kernels).maths > split(kernels).rest / 2, kernels
