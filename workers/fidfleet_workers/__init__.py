"""Turns one shard into its outputs, in this process or as a Celery task."""
