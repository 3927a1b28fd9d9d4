"""Decides which worker runs which task, and when a job has failed."""
