"""Reads results and features from the store, checks them, and compares them."""
