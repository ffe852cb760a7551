"""Drop-in modules. They own the parameters and call `ops`."""

__all__: list[str] = []
