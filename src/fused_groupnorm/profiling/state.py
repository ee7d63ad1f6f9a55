"""Saves and restores what a step changes: gradients, buffers and random state."""

import contextlib
import random
import sys
from collections.abc import Collection, Iterator

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook


class OptimizerStepError(ValueError):
    pass


class State:
    """A snapshot of a model's gradients and buffers, and of the random generators."""

    def __init__(self, named: dict[str, nn.Module]) -> None:
        for name, module in named.items():
            own = *module.parameters(recurse=False), *module.buffers(recurse=False)
            if any(map(nn.parameter.is_lazy, own)):
                raise ValueError(
                    f"{name or 'the model'} is a lazy module. Run the model once first"
                )
        self._parts = named.values()
        self._gradients = [(parameter, parameter.grad) for parameter in self.parameters()]
        self._buffer_values = [
            (module, name, buffer, buffer.detach().to("cpu", copy=True))
            for module in self._parts
            for name, buffer in module.named_buffers(recurse=False)
            if not buffer.is_meta
        ]
        self._python, self._torch = random.getstate(), torch.get_rng_state()
        self._cuda = torch.cuda.get_rng_state_all() if torch.cuda.is_available() else []
        self._numpy = sys.modules["numpy"].random.get_state() if "numpy" in sys.modules else None

    def parameters(self) -> list[nn.Parameter]:
        """Returns the parameters, looked up each time, since offloading replaces them."""
        found = (p for module in self._parts for p in module.parameters(recurse=False))
        return list(dict.fromkeys(found))

    def clear_gradients(self) -> None:
        for parameter in self.parameters():
            parameter.grad = None

    def rewind(self) -> None:
        """Restores the buffers and random state, so that each side's step starts alike."""
        for module, name, buffer, values in self._buffer_values:
            present = getattr(module, name, None)
            was_moved = isinstance(present, Tensor) and present.device != buffer.device
            if was_moved and present is not None and present.shape == buffer.shape:
                buffer = present
            elif present is not buffer:
                setattr(module, name, buffer)
            if not (buffer.is_meta or buffer.cpu().equal(values)):
                with torch.inference_mode(buffer.is_inference()):
                    buffer.data.copy_(values)
        random.setstate(self._python)
        torch.set_rng_state(self._torch)
        torch.cuda.set_rng_state_all(self._cuda)
        if self._numpy is not None:
            sys.modules["numpy"].random.set_state(self._numpy)

    def restore(self) -> None:
        self.rewind()
        self.clear_gradients()
        for parameter, gradient in self._gradients:
            if gradient is not None:
                parameter.grad = gradient.to(parameter.device)


@contextlib.contextmanager
def refusing_steps(parameters: Collection[nn.Parameter]) -> Iterator[None]:
    """Makes an optimizer step on these parameters raise, since there is no copy to undo it from."""
    guarded = set(parameters)

    def refuse(optimizer: torch.optim.Optimizer, *_: object) -> None:
        if any(not guarded.isdisjoint(group["params"]) for group in optimizer.param_groups):
            raise OptimizerStepError(
                "run() steps an optimizer, which would change the weights. End it at backward()"
            )

    with register_optimizer_step_pre_hook(refuse):
        yield
