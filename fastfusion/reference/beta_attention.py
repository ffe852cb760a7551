"""Attention with rotary position encoding and Softmax-β."""

import torch
from torch import Tensor

from fastfusion.reference import dropout
from fastfusion.reference.rope import rope_turns, turn
from fastfusion.reference.softmax_beta import biased, softmax_beta, softmax_sinks


def first_query(queries: int, keys: int, causal: bool | str, q_offset: int | None, k_offset: int) -> int:
    """The position of the first query. By default it is the first key's, or else the last query has the last key's."""
    if q_offset is not None:
        return q_offset
    return k_offset + keys - queries if causal == "lower_right" else k_offset


def beta_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    beta: float | Tensor = 1.0,
    sinks: Tensor | None = None,
    rope: bool | str = True,
    rope_base: float = 10000.0,
    rope_cos: Tensor | None = None,
    rope_sin: Tensor | None = None,
    scale: float | None = None,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    causal: bool | str = False,
    window: int | None = None,
    q_offset: int | None = None,
    k_offset: int = 0,
    dropout_p: float = 0.0,
) -> Tensor:
    """dropout(Softmax-β(scale · rope(q)·rope(k)ᵀ + bias)) · v, for q [B,H,Lq,D] and k, v [B,Hk,Lk,D]."""
    queries, keys = q.shape[2], k.shape[2]
    q_offset = first_query(queries, keys, causal, q_offset, k_offset)
    if mask is not None and mask.ndim == 2:
        k, v = (torch.where(mask[:, None, :, None], x, 0.0) for x in (k, v))  # a weight of zero would not stop a NaN
        mask = mask[:, None, None, :]
    if k.shape[1] != q.shape[1]:
        k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    if rope:
        tables = [x if x is None else x.unsqueeze(-3) for x in (rope_cos, rope_sin)]
        q = turn(q, *rope_turns(q, queries, q_offset, rope_base, *tables), rope == "half")
        k = turn(k, *rope_turns(k, keys, k_offset, rope_base, *tables), rope == "half")
    scores = q * (q.shape[-1] ** -0.5 if scale is None else scale) @ k.mT
    if bias is not None:
        scores = biased(scores, bias)
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf)
    if causal or window is not None:
        age = torch.arange(queries, device=q.device)[:, None] - torch.arange(keys, device=q.device)
        age = age + (q_offset - k_offset)  # of each key, as each query sees it
        if causal:
            scores = scores.masked_fill(age < 0, -torch.inf)
        if window is not None:
            scores = scores.masked_fill(age.abs() >= window, -torch.inf)
    weights = softmax_beta(scores, beta) if sinks is None else softmax_sinks(scores, sinks)
    if dropout_p:
        kept = dropout.kept_by(dropout.draw_seeds(q.device), weights.shape, dropout_p)
        weights = weights * kept * dropout.gain(dropout_p)
    return weights.to(v.dtype) @ v


def beta_attention_packed(
    qkv: Tensor,
    *,
    beta: float | Tensor = 1.0,
    sinks: Tensor | None = None,
    rope: bool | str = True,
    rope_base: float = 10000.0,
    rope_cos: Tensor | None = None,
    rope_sin: Tensor | None = None,
    scale: float | None = None,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    causal: bool | str = False,
    window: int | None = None,
    offset: int = 0,
    dropout_p: float = 0.0,
) -> Tensor:
    """`beta_attention` from qkv [B,L,3,H,D] to [B,L,H,D]."""
    q, k, v = qkv.permute(2, 0, 3, 1, 4).unbind()
    out = beta_attention(
        q,
        k,
        v,
        beta=beta,
        sinks=sinks,
        rope=rope,
        rope_base=rope_base,
        rope_cos=rope_cos,
        rope_sin=rope_sin,
        scale=scale,
        mask=mask,
        bias=bias,
        causal=causal,
        window=window,
        k_offset=offset,
        dropout_p=dropout_p,
    )
    return out.transpose(1, 2)
