"""One action for each state."""
