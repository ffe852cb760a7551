"""Where our kernels beat `torch.nn.functional.scaled_dot_product_attention`.

docs/operators/scaled_dot_product_attention.md has the measurements. What was not measured is left to PyTorch. The
arguments are not checked yet.
"""

from math import prod

import torch
from torch import Tensor

from fastfusion import backend
from fastfusion.ops import _dispatch
from fastfusion.ops._checks import autocast

LARGEST_GRID = 65_535  # PyTorch's GPU kernels give the batch and the heads an axis of the grid each
_LEAST_WORK = 2**16  # scores that repay the tens of microseconds which a call costs us more than PyTorch
_SEQUENCE = 256  # each sequence saves about as much as this many scores do
_LONGEST = {  # tokens on this CPU, by dtype
    "AVX512": {torch.float32: 1024, torch.bfloat16: 0 if torch.cpu._is_amx_tile_supported() else 1024},
    "AVX2": {torch.float32: 8, torch.bfloat16: 1024},
}.get(torch.backends.cpu.get_cpu_capability(), {})


def _on_cpu(q: Tensor, sequences: int, queries: int, keys: int, size: int) -> bool:
    length, work = max(queries, keys), sequences * (queries * keys + _SEQUENCE)
    least = _LEAST_WORK * (1 if q.dtype != torch.float32 else 2 if length <= 32 else 4)
    if work < least or length > _LONGEST.get(q.dtype, 0) or size > (128 if length <= 8 else 64):
        return False
    threads = 1 if torch.compiler.is_compiling() else torch.get_num_threads()
    fills_the_lanes = queries >= keys or queries >= 128
    return fills_the_lanes and sequences >= threads and work >= least * threads


def _on_gpu(q: Tensor, sequences: int, queries: int, keys: int, size: int) -> bool:
    if q.dtype == torch.float32 or queries != keys or size > 64 or sequences * queries * size < 2**23:
        return False
    return queries <= 32 or (queries <= 160 and torch.cuda.get_device_capability(q.device) == (9, 0))


def _wins(q: Tensor, batch: int, heads: int, queries: int, keys: int, size: int, plain: bool) -> bool:
    """`plain` says that the call has no mask, dropout, causal order or shared keys."""
    if q.is_cpu:
        faster = _on_cpu(q, batch * heads, queries, keys, size)
    else:
        faster = max(batch, heads) > LARGEST_GRID or (plain and _on_gpu(q, batch * heads, queries, keys, size))
    return faster and torch._C._get_flash_sdp_enabled()  # `sdpa_kernel` turns it off to ask for another


def wins(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout_p: float, is_causal: bool, **_: object) -> bool:
    if not isinstance(k, Tensor) or not isinstance(v, Tensor) or q.is_nested or k.is_nested or v.is_nested:
        return False
    shape, of_keys, of_values = q.shape, k.shape, v.shape
    if len(shape) < 3 or len(of_keys) < 2 or len(of_values) < 2:
        return False
    plain = mask is None and not dropout_p and not is_causal and shape == of_keys == of_values
    return _wins(q, prod(shape[:-3]), shape[-3], shape[-2], of_keys[-2], max(shape[-1], of_values[-1]), plain)


def wins_packed(qkv: Tensor, mask: Tensor | None, dropout_p: float, is_causal: bool, **_: object) -> bool:
    *batch, length, _parts, heads, size = qkv.shape
    return _wins(qkv, prod(batch), heads, length, length, size, mask is None and not dropout_p and not is_causal)


def worth_calling(x: Tensor, heads: int, plain: bool, size: int | None = None) -> bool:
    """Whether self-attention on a projection of x [B,L,C] may take the kernels, because they win or are asked for.

    Where it may not, a module's own code is quicker than the way through ours to PyTorch's function. A model too small
    to gain must not lose, so it gets its answer before any further call.
    """
    if type(x) is not Tensor or x.ndim != 3 or x.is_nested or torch.compiler.is_exporting():
        return False
    if _dispatch._observer is not None or backend._backend != "auto":
        return backend.accelerates(x)
    batch, length, width = x.shape
    if batch * heads * (length * length + _SEQUENCE) < _LEAST_WORK or not backend.accelerates(x):
        return False
    return _wins(autocast(x[:0]), batch, heads, length, length, size or width // heads, plain)
