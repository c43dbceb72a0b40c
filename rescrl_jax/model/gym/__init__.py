"""Running Gymnasium environments, which are plain Python, from compiled code."""
