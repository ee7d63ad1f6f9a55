"""The fifth phase: chooses the ops that run."""
