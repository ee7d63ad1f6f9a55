"""``fuse(graph=True)``: has a model's calls traced, without changing what the model does.

A call goes from ``binding`` to an ``entry``, which chooses stock code or ``tracing``.
"""
