"""Solving (I − γPπ)v = c for each structure of transitions, and other small numerical problems."""
