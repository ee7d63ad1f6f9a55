"""Runs a graph in strips of rows, in less memory than its tensors take. Start with cutter.py.

Between two norms' statistics, a VAE only does *local* ops: a row of the result needs a few rows of
the input. So a *sweep* can compute a tensor from top to bottom, one strip at a time. Its strips are
kept as *chunks*, on the GPU while there is room and otherwise in host memory, and are freed as the
last sweep that reads them passes. Other ops run *whole*.
"""
