"""Runs a planned job on an executor, and reduces its shards to a result."""
