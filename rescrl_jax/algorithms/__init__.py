"""The algorithms, each written for one run, with the loop and certificate that they share."""
