"""Store administration: named references, weights, health checks and garbage collection."""
