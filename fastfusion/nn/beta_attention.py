"""Multi-head self-attention with RoPE and Softmax-β."""

import math
from typing import Self

import torch
from torch import Tensor, nn

from fastfusion import ops
from fastfusion.nn._self_attention import SelfAttention
from fastfusion.ops._checks import check_tensor
from fastfusion.ops.beta_attention import check_switches


class BetaAttention(SelfAttention):
    """Self-attention on [B,L,dim], or on [L,B,dim] without `batch_first`; see `ops.beta_attention` for the options.

    With `learn_beta`, each head has its own β, which starts at `beta` and is kept positive by storing its logarithm,
    which is a sink logit. `dropout` drops attention weights while training.
    """

    def __init__(
        self,
        dim: int,
        heads: int,
        *,
        beta: float = 1.0,
        learn_beta: bool = False,
        rope: bool | str = True,
        rope_base: float = 10000.0,
        causal: bool | str = False,
        window: int | None = None,
        dropout: float = 0.0,
        bias: bool = True,
        batch_first: bool = True,
    ) -> None:
        super().__init__(dim, heads, bias)
        if not 0 <= beta < math.inf or (learn_beta and beta == 0):
            raise ValueError(f"beta must be finite and {'positive' if learn_beta else 'at least 0'}, not {beta}")
        check_switches(rope, causal, window, dropout)
        if rope and dim // heads % 2:
            raise ValueError(f"rope needs an even head size, but dim / heads is {dim // heads}")
        self.beta, self.rope, self.rope_base, self.causal = beta, rope, rope_base, causal
        self.window, self.dropout, self.batch_first = window, dropout, batch_first
        self.log_beta = nn.Parameter(torch.full((heads,), math.log(beta))) if learn_beta else None

    @classmethod
    def from_multihead_attention(cls, module: nn.MultiheadAttention, *, causal: bool = False) -> Self:
        """A module with a copy of the weights and the same function: β = 0 and no RoPE."""
        return cls._from_multihead_attention(
            module, beta=0.0, rope=False, causal=causal, batch_first=module.batch_first
        )

    def forward(
        self,
        x: Tensor,
        mask: Tensor | None = None,
        *,
        attn_bias: Tensor | None = None,
        rope_cos: Tensor | None = None,
        rope_sin: Tensor | None = None,
        offset: int = 0,
    ) -> Tensor:
        """`mask` is bool [B,L], True for the tokens to attend to: the opposite of PyTorch's `key_padding_mask`.

        With more axes it broadcasts to [B,heads,L,L], as `attn_bias` does, which is added to the scores.
        """
        check_tensor("x", x, ("B", "L", self.dim) if self.batch_first else ("L", "B", self.dim))
        mixed = ops.beta_attention_packed(
            self.project(x if self.batch_first else x.transpose(0, 1)),
            beta=self.beta if self.log_beta is None else 0.0,
            sinks=self.log_beta,
            rope=self.rope,
            rope_base=self.rope_base,
            rope_cos=rope_cos,
            rope_sin=rope_sin,
            mask=mask,
            bias=attn_bias,
            causal=self.causal,
            window=self.window,
            offset=offset,
            dropout_p=self.dropout if self.training else 0.0,
        )
        out: Tensor = self.out_proj(mixed.flatten(-2))
        return out if self.batch_first else out.transpose(0, 1)

    def extra_repr(self) -> str:
        beta = self.beta if self.log_beta is None else "learned"
        options = (f"{name}={getattr(self, name)}" for name in ("rope", "causal", "window", "dropout", "batch_first"))
        return f"heads={self.heads}, beta={beta}, {', '.join(options)}"
