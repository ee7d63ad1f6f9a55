"""Compiles CUDA C++ with NVRTC, caches it on disk, and launches it, for any op."""
