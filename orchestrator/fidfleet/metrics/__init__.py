"""Metrics are functions of two feature sets. Nothing here knows of a store or of a fleet."""
