"""Compiles kernels, packs their parameters and launches them."""
