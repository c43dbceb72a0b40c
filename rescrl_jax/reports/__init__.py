"""Reports of solutions, in the user's labels and units."""
