"""Scoring from inside a training loop."""
