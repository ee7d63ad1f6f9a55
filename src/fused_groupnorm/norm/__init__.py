"""The norm: what a call is, its plans, its kernels, its autograd, and its shards."""
