"""PyTorch's own cases for group_norm."""

import pytest
import torch

from fused_groupnorm import GroupNormSiLU, group_norm_silu

from checks import assert_accurate, unfused


@pytest.fixture(scope="module")
def op_info():
    from torch.testing._internal.common_methods_invocations import op_db

    return next(op for op in op_db if op.name == "nn.functional.group_norm")


def test_reference_inputs(device, dtype, op_info):
    def upcast(value, dtype):
        return value.to(dtype) if isinstance(value, torch.Tensor) else value

    def theirs(sample, dtype):
        keywords = {name: upcast(value, dtype) for name, value in sample.kwargs.items()}
        return unfused(sample.input.to(dtype), *sample.args, **keywords)

    samples = list(op_info.reference_inputs(device, dtype))
    assert len(samples) > 20
    for sample in samples:
        output = group_norm_silu(sample.input, *sample.args, **sample.kwargs)
        assert (output.shape, output.dtype) == (sample.input.shape, dtype)
        if output.numel():
            exact = theirs(sample, torch.float64)
            assert torch.equal(output.isnan(), exact.isnan())  # a negative eps makes some
            values = (t.nan_to_num() for t in (output, exact, theirs(sample, torch.float32)))
            assert_accurate("output", *values)


def test_error_inputs(device, op_info):
    errors = list(op_info.error_inputs(device))
    assert errors
    for error in errors:
        sample = error.sample_input
        with pytest.raises(error.error_type, match=error.error_regex):
            group_norm_silu(sample.input, *sample.args, **sample.kwargs)


def test_module_inputs(device):
    from torch.testing._internal.common_modules import module_db

    info = next(info for info in module_db if info.module_cls is torch.nn.GroupNorm)
    samples = info.module_inputs_func(info, device, torch.float32, False, training=True)
    assert samples
    for sample in samples:
        arguments, keywords = sample.constructor_input.args, sample.constructor_input.kwargs
        ours = GroupNormSiLU(*arguments, **keywords).to(device)
        theirs = torch.nn.GroupNorm(*arguments, **keywords).to(device, torch.float64)
        (input,) = sample.forward_input.args
        expected = torch.nn.functional.silu(theirs(input.double()))
        torch.testing.assert_close(ours(input), expected.float())
