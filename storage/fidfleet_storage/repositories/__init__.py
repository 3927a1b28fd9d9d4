"""Reading and writing each kind of stored object."""
