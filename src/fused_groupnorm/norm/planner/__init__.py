"""Chooses how a problem is divided among blocks and threads. It needs neither PyTorch nor CUDA."""
