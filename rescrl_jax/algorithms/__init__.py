"""The algorithms, each written for one run. `registry` lists them."""
