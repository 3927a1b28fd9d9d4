"""Computes one shard and stores its outputs. It needs no Celery or Redis."""
