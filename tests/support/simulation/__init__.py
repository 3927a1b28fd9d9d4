"""Runs the real dispatcher and task logic on a virtual clock, with seeded faults."""
