"""Markov chains in NumPy and SciPy: their graphs, their classes and their linear systems."""
