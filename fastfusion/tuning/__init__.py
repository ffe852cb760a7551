"""Opt-in search for faster launch settings on the GPU at hand."""

from fastfusion.kernels.runtime.tuned import use_table
from fastfusion.tuning.search import Outcome, tune

__all__ = ["Outcome", "tune", "use_table"]
