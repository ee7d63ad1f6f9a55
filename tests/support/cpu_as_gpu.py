"""Has the package take CPU tensors for GPU ones, with PyTorch's ops in place of the kernels."""

from fused_groupnorm import compat
from fused_groupnorm.doubling import launch as doubling
from fused_groupnorm.graph import targets, warm_up
from fused_groupnorm.jit import devices
from fused_groupnorm.norm.execution import dispatch
from fused_groupnorm.norm.spec.activations import activate
from fused_groupnorm.strided import launch
from fused_groupnorm.strided.variant import Formula


def strided_result(formula, activation, sources):
    wide = [source.float() for source in sources]
    if formula is Formula.MODULATED_NORM:
        x, mean, gain, offset, factor, shift = wide
        wide = [((x - mean) * gain + offset) * factor + shift]
    return activate(sum(wide[1:], wide[0]), activation, 0.01)


def install(set_attribute):
    """Takes `setattr`, or a monkeypatch's."""
    initialize = dispatch.Call.__init__

    def without_kernels(call, operands, *options):
        initialize(call, operands, *options)
        if operands.input.is_cpu:
            call.kernels = None

    def in_pytorch(plan, tensors, _):
        tensors[0].copy_(strided_result(*plan.launch.variant[:2], tensors[1:]))

    set_attribute(launch, "_start", in_pytorch)
    set_attribute(doubling, "takes", lambda *_: False)
    set_attribute(devices, "KERNEL_DEVICE_TYPES", (*devices.KERNEL_DEVICE_TYPES, "cpu"))
    set_attribute(dispatch.Call, "__init__", without_kernels)
    set_attribute(warm_up, "compile_kernels", lambda *_: None)
    set_attribute(targets, "has_convolution_kernel", lambda _: False)
    set_attribute(compat, "CAN_MULTIPLY_IN_FLOAT32", False)
    dispatch.forget_calls()
