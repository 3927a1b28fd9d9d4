"""Scores a training run's new checkpoints on a schedule, and says when they get worse."""
