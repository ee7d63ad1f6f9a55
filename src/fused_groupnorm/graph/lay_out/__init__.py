"""The fourth phase: chooses where activations are channels-last."""
