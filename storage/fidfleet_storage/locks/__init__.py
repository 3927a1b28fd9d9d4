"""Locks and garbage-collection holds that are kept in the store, and so need no Redis."""
