"""Normalises a tensor whose parts are on several ranks, or are seen one at a time."""
