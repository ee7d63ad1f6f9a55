"""Chooses the path of a call on one whole tensor, and connects it to autograd."""
