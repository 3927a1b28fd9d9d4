"""The Celery worker, and the state that a fleet shares through Redis."""
