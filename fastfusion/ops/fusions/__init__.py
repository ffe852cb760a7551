"""Pairs of operators whose backward passes share a kernel. The modules use them."""

from fastfusion.ops.fusions import normalise_twice, normalised_csa, projected_attention, stacked_axis_attention

__all__ = ["normalise_twice", "normalised_csa", "projected_attention", "stacked_axis_attention"]
