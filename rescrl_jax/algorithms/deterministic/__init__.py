"""Search for the best deterministic policy."""
