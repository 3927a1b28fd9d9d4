"""Large files: uploads in the store, and each machine's cache of them."""
