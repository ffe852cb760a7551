"""Runs the PTX that Triton compiles for a GPU, on CPU tensors, through Triton's own launcher.

A launch goes from `driver` to `launching`, which steps all `threads` of a few programs together as NumPy arrays. The
instructions are in `arithmetic`, `transfers` and `warps`, and every access is checked by `memory` and `races`.

It does not see what ptxas does to the PTX, the last bits of approximate instructions and tensor cores, races between
the lanes of one warp, or time. An instruction or modifier that it does not know is an error.
"""
