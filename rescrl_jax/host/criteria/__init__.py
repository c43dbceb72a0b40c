"""Each criterion as a `Model` for the user, and a linear program for the search."""
