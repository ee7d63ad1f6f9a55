"""Defines the arguments of a call: its operands, activations, layouts and their checks."""
