"""Distributions of episode totals, and chance constraints on them."""
