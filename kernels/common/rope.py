"""RoPE inside kernels: the table of cosines and sines, and the rotation of a tile."""

from concurrent.futures import ThreadPoolExecutor

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastfusion.kernels.runtime.launch import power_of_two
from fastfusion.reference.rope import rope_angles

# Never evicted: a captured CUDA graph keeps reading its table. Lengths round up, so there are few.
_tables: dict[tuple[int, int, float, torch.dtype, torch.device], Tensor] = {}


def _build(length: int, head_size: int, base: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    angles = rope_angles(length, head_size, base, device)
    return torch.stack([angles.cos(), angles.sin()], dim=-1).flatten(1).to(dtype)


def rope_table(
    length: int, head_size: int, base: float, device: torch.device, dtype: torch.dtype = torch.float32
) -> Tensor:
    """[at least length, head_size], with the cosine of pair i at column 2i and its sine at 2i+1."""
    key = (power_of_two(max(length, 256)), head_size, base, dtype, device)
    table = _tables.get(key)
    if table is None:
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return _build(*key)  # filled only when this graph replays, so nobody else may have it
        # torch.compile's CUDA graphs send this thread's allocations to a pool in which nothing may stay alive.
        # The copy from the host also waits, so that any stream may read the table.
        with ThreadPoolExecutor(1) as thread:
            table = _tables[key] = thread.submit(lambda: _build(*key[:4], torch.device("cpu")).to(device)).result()
    return table


def is_kept(table: Tensor) -> bool:
    """Whether this is a table that lives as long as the process."""
    return any(table is kept for kept in _tables.values())


@triton.jit
def rotate(x: tl.tensor, turns: tl.tensor, SIGN: tl.constexpr) -> tl.tensor:
    """Turn the channel pairs of x[rows, D] by the same tile of the table; SIGN = -1 turns back. Returns float32."""
    cos, sin = tl.split(tl.reshape(turns, (x.shape[0], x.shape[1] // 2, 2)))
    even, odd = tl.split(tl.reshape(x.to(tl.float32), (x.shape[0], x.shape[1] // 2, 2)))
    return tl.reshape(tl.join(even * cos - SIGN * odd * sin, SIGN * even * sin + odd * cos), x.shape)
