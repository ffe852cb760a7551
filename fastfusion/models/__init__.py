"""Whole networks, each written once for both backends."""

__all__: list[str] = []
