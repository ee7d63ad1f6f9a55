"""The failures that callers of this package recover from."""

import os


class KernelError(RuntimeError):
    """A kernel cannot be compiled or loaded. The message gives the cause and the remedy."""


class LaunchRefusedError(RuntimeError):
    """The driver will not run a kernel's blocks together on this stream. Nothing was launched."""


def is_strict() -> bool:
    """Whether the user wants a KernelError raised, not recovered from."""
    return os.environ.get("FUSED_GROUPNORM_STRICT", "") not in ("", "0")
