"""Images and models that are in the memory of a training process, and not in files."""
