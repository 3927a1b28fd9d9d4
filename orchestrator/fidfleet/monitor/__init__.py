"""What an operator sees and does: status, metrics, checks and clean-up."""
