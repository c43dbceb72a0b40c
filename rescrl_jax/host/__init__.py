"""The exact method in NumPy and SciPy, which compiles nothing. `engine.py` has the outline."""
