"""A benchmark for each operator, and the sweep over all of them."""
