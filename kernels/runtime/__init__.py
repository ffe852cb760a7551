"""How kernels are launched, and with which settings."""
