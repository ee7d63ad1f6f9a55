"""The one failure that callers of this package recover from."""


class KernelError(RuntimeError):
    """A kernel cannot be compiled or loaded. The message gives the cause and the remedy."""
