"""The failures that callers of this package recover from."""


class KernelError(RuntimeError):
    """A kernel cannot be compiled or loaded. The message gives the cause and the remedy."""


class LaunchRefusedError(RuntimeError):
    """The driver will not run a kernel's blocks together on this stream. Nothing was launched."""
