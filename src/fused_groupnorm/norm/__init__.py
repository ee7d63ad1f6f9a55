"""The norm itself: argument checks, planner, kernels, launches, autograd and sharding."""
