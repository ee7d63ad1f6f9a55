"""The functions that a rewritten graph calls, beside PyTorch's."""
