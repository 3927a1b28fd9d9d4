"""What fidfleet keeps, and where: records, moments, file formats and stores."""

VERSION = "0.2.0"

FORMAT = 1
"""The version of every stored object and message. It is part of each key."""
