"""Shows the fleet's state in the terminal, on a web page and as Prometheus metrics."""
