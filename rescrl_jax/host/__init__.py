"""The exact solver in NumPy and SciPy. It takes plain arrays, and knows nothing of `CMDP`."""
