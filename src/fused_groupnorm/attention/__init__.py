"""Attention with one wide head, as a VAE has it. Only the graph pass calls it."""
