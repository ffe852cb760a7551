"""The operators. Each checks its arguments, then runs the Triton kernels or plain PyTorch (see `use_backend`)."""

__all__: list[str] = []
