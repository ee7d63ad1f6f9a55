"""The benchmark: cases, timing and report."""
