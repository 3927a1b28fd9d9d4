"""Makes samples: the built-in generators and users' own."""
