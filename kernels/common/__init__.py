"""Pieces that the kernels of several operators share."""
