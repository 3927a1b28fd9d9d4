"""Frozen values that describe jobs and their results. They need only the standard library."""
