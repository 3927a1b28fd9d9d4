"""One page that shows what is behind a score."""
