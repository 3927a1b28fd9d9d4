"""`fidfleet gpu-check`. It needs no more packages than computing a shard does, apart from SciPy."""
