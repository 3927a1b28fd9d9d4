"""Classes that take the place of those of other libraries."""
