"""Offline policy selection, with high-confidence bounds on the true constraint values."""
