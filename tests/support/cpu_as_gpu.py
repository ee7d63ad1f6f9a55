"""Has the package take CPU tensors for GPU ones, with PyTorch's ops in place of the kernels."""

from fused_groupnorm import compat
from fused_groupnorm.graph import targets, warm_up
from fused_groupnorm.jit import devices
from fused_groupnorm.norm.execution import dispatch


def install(set_attribute):
    """Takes `setattr`, or a monkeypatch's."""
    initialize = dispatch.Call.__init__

    def without_kernels(call, operands, *options):
        initialize(call, operands, *options)
        if operands.input.is_cpu:
            call.kernels = None

    set_attribute(devices, "KERNEL_DEVICE_TYPES", (*devices.KERNEL_DEVICE_TYPES, "cpu"))
    set_attribute(dispatch.Call, "__init__", without_kernels)
    set_attribute(warm_up, "compile_kernels", lambda *_: None)
    set_attribute(targets, "has_convolution_kernel", lambda _: False)
    set_attribute(compat, "CAN_MULTIPLY_IN_FLOAT32", False)
    dispatch.forget_calls()
