"""Pairs of operators whose backward passes share a kernel. The modules use them."""
