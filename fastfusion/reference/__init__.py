"""Every function of `ops` in plain PyTorch, written to be read beside the papers."""

__all__: list[str] = []
