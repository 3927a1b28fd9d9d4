"""Reads image sets out of folders, archives and arrays. Nothing here imports torch."""
