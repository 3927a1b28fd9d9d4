"""Where each object lives in a store, and how it is encoded and checksummed."""
