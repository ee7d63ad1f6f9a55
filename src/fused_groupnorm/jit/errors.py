"""The failures that callers of this package recover from."""

import os
import warnings

_warned: set[str] = set()


class KernelError(RuntimeError):
    """A kernel cannot be compiled or loaded. The message gives the cause and the remedy."""


class LaunchRefusedError(RuntimeError):
    """The driver will not run a kernel's blocks together on this stream. Nothing was launched."""


def is_strict() -> bool:
    """Whether the user wants a KernelError raised, not recovered from."""
    return os.environ.get("FUSED_GROUPNORM_STRICT", "") not in ("", "0")


def recover(error: KernelError) -> None:
    """Raises the error if the user wants that. Otherwise warns, once for each cause."""
    if is_strict():
        raise error
    if str(error) not in _warned:
        _warned.add(str(error))
        message = f"fused_groupnorm is using PyTorch's slower ops, because {error}."
        warnings.warn(message, RuntimeWarning, stacklevel=6)
