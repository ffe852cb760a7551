"""MAFormer's attention unit."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from fastfusion import ops
from fastfusion.nn._tools import is_plain
from fastfusion.nn._twice import twice, unobserved
from fastfusion.nn.batch_norm_act import BatchNormAct, ConvNormAct
from fastfusion.nn.csa import CSA, kernel_weights
from fastfusion.ops._checks import check_tensor
from fastfusion.ops.fusions.normalised_csa import normalised_csa
from fastfusion.ops.fusions.projected_attention import encoded, projected_attention
from fastfusion.ops.pooled_attention import ACTIVATIONS
from fastfusion.reference.rope import rope_angles, rotate
from fastfusion.reference.softmax_beta import softmax_beta
from fastfusion.settings import check_choice

NEGATIVE_SLOPE = 0.1


class MAA(nn.Module):
    """Attention over the tokens of [B,C,S,L], a 1×5 convolution and a CSA, each with the same residual.

    `attention`: "pooled" shares one map among the segments and applies it to x itself; "segment" projects values too,
    and attends within each segment. `activation`: "softmax" (Softmax-β), or "tanh" or "relu" for the pooled map.
    `learn_beta` trains a positive β for each head, starting at `beta`. `position`: "rope", "sinusoidal" (added to the
    projection's input) or "none". `feed_forward`: "csa", or "conv" for a 1×1 convolution in its place.
    """

    encoding: Tensor | None

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        tokens: int,
        *,
        heads: int = 3,
        groups: int = 16,
        attention: str = "pooled",
        activation: str = "softmax",
        beta: float = 1.0,
        learn_beta: bool = False,
        position: str = "rope",
        feed_forward: str = "csa",
    ) -> None:
        super().__init__()
        check_choice("attention", attention, ("pooled", "segment"))
        pooled, head_size = attention == "pooled", out_channels // 4
        check_choice(f"activation of {attention} attention", activation, ACTIVATIONS if pooled else ("softmax",))
        check_choice("position", position, ("rope", "sinusoidal", "none"))
        check_choice("feed_forward", feed_forward, ("csa", "conv"))
        multiple = 8 if position == "rope" else 4
        if out_channels < 1 or out_channels % multiple:
            raise ValueError(
                f"a width must be a multiple of {multiple} (a head is a quarter of it), not {out_channels}"
            )
        if not 0 <= beta < math.inf or (learn_beta and (beta == 0 or activation != "softmax")):
            raise ValueError(f"beta must be at least 0, and can be learned only if positive and under softmax: {beta}")

        self.in_channels, self.tokens, self.heads, self.head_size = in_channels, tokens, heads, head_size
        self.activation, self.beta, self.rope = activation, beta, position == "rope"
        self.projection = nn.Linear(in_channels, (2 if pooled else 3) * heads * head_size)
        self.alpha = nn.Parameter(torch.ones(heads))
        self.prior = nn.Parameter(torch.full((heads, tokens, tokens), 1 / tokens)) if pooled else None
        self.log_beta = nn.Parameter(torch.full((heads,), math.log(beta))) if learn_beta else None
        encoding = None
        if position == "sinusoidal":
            angles = rope_angles(tokens, in_channels, 10000.0, torch.device("cpu"))
            encoding = torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1)[:, :in_channels].float()
        self.register_buffer("encoding", encoding, persistent=False)

        self.shortcut = ConvNormAct(in_channels, out_channels) if in_channels != out_channels else None
        self.merge = ConvNormAct(heads * (in_channels if pooled else head_size), out_channels, (1, 5), NEGATIVE_SLOPE)
        self.csa = CSA(out_channels, groups) if feed_forward == "csa" else None
        self.feed_forward: BatchNormAct | ConvNormAct = (
            BatchNormAct(out_channels, negative_slope=NEGATIVE_SLOPE)
            if feed_forward == "csa"
            else ConvNormAct(out_channels, out_channels, negative_slope=NEGATIVE_SLOPE)
        )

    def _check(self, x: Tensor) -> None:
        check_tensor("x", x, ("B", self.in_channels, "S", self.tokens))

    def _project(self, x: Tensor) -> Tensor:
        """[B,C,S,L] -> [B,S,L,2 or 3,H,D]"""
        x = encoded(x.permute(0, 2, 3, 1), self.encoding)
        return self.projection(x).unflatten(-1, (-1, self.heads, self.head_size))

    def _beta(self) -> float | Tensor:
        return self.beta if self.log_beta is None else self.log_beta.exp()

    def _map_options(self) -> dict[str, Any]:
        learned = {"alpha": self.alpha, "prior": self.prior, "beta": self._beta()}
        return {**learned, "rope": self.rope, "activation": self.activation}

    def attention_map(self, x: Tensor) -> Tensor:
        """[B,H,L,L], for drawing. Per-segment attention gives the mean of its segments' maps."""
        self._check(x)
        q, k = self._project(x).unbind(3)[:2]
        if self.prior is not None:
            return ops.attention_map(q, k, **self._map_options())
        q, k = (rotate(t.transpose(2, 3)) if self.rope else t.transpose(2, 3) for t in (q, k))
        return self.alpha[:, None, None] * softmax_beta(q @ k.mT / self.head_size**0.5, self._beta()).mean(1)

    def forward(self, x: Tensor, *, sample_weight: Tensor | None = None) -> Tensor:
        """`sample_weight` [B] is that of `ops.batch_norm_act`."""
        return self.twice(x, sample_weight=sample_weight)[0]

    def twice(self, x: Tensor, *, sample_weight: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """See `BatchNormAct.twice`."""
        self._check(x)
        heads, first, second = self._attend(x)
        if self.shortcut is not None:
            first, second = twice(self.shortcut, first, sample_weight=sample_weight)
        z = self.merge(heads.flatten(3).permute(0, 3, 1, 2), first, sample_weight=sample_weight)
        csa: Any = self.csa
        norm: Any = self.feed_forward
        plain = type(csa) is CSA and unobserved(csa) and is_plain(norm, BatchNormAct) and norm.is_whole()
        if plain and (weights := kernel_weights(csa.conv1x1, csa.conv3x3, csa.gn)):
            return normalised_csa(z, weights, csa.gn.eps, second, norm.arguments(z, sample_weight=sample_weight))
        return twice(norm, z if csa is None else csa(z), second, sample_weight=sample_weight)

    def _attend(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The heads [B,S,L,H,·], and x for each of the two residuals."""
        if self.prior is not None:
            if not is_plain(linear := self.projection, nn.Linear) or (bias := linear.bias) is None:
                return ops.pooled_attention_packed(self._project(x), x.permute(0, 2, 3, 1), **self._map_options()), x, x
            projection = (linear.weight, bias.view(2, self.heads, -1))
            x = x.permute(0, 2, 3, 1)
            heads, first, second = projected_attention(x, *projection, self.encoding, **self._map_options())
            return heads, first.permute(0, 3, 1, 2), second.permute(0, 3, 1, 2)
        qkv = self._project(x)
        heads = ops.beta_attention_packed(qkv.flatten(0, 1), beta=self._beta(), rope=self.rope)
        return (heads * self.alpha[:, None].to(heads.dtype)).unflatten(0, qkv.shape[:2]), x, x
