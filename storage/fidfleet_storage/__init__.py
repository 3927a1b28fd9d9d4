"""What fidfleet keeps, and where: records, moments, file formats and stores."""

VERSION = "0.3.0"

FIRST_RELEASE = "0.1.0"
"""It got some scores wrong, and ignores the fields of a record that it does not know."""

FORMAT = 1
"""The version of every stored object and message. It is part of each key."""
