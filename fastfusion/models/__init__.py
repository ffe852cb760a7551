"""Whole networks, each written once for both backends."""

from fastfusion.models.maformer import MAFormer

__all__ = ["MAFormer"]
