"""A policy from a log, with bounds that hold in the world that made the log."""
