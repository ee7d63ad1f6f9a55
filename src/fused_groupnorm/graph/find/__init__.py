"""The second phase: turns each spelling of a norm into one node."""
