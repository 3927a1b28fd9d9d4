"""What a worker needs in order to be part of a fleet."""
