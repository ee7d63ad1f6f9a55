"""Compiles CUDA C++ with NVRTC, caches it on disk, and launches it. It knows no op."""
