"""Loads and runs image generators, both built-in and user-defined."""
