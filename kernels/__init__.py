"""Triton kernels and their launchers. Only `fastfusion.ops` calls them, after checking the arguments."""
