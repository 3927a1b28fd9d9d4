"""fidfleet's storage layer: records, moments, file formats and stores."""

VERSION = "0.6.0"

FIRST_RELEASE = "0.1.0"
"""A release that needs special handling: it got some scores wrong, and ignores unknown fields."""

FORMAT = 1
"""The version of every stored object and message. It is part of each key."""
