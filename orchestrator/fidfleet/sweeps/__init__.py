"""Finds the best of many checkpoints and options, from as few samples as it can."""
