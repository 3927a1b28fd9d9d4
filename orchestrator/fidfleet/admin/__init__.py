"""Looking after a store: named references, health checks and garbage collection."""
