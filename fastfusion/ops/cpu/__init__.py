"""The operators on a CPU: each file launches the native kernels of the same name in `csrc/ops/`."""
