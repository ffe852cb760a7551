"""The faster forms that operators take on a CPU."""
