"""The attention of timm's ViT and Swin. timm is never imported here: a model that uses it has done so."""

import sys
from functools import partial
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn

from fastfusion import ops
from fastfusion.conversion.check import noise
from fastfusion.conversion.replacement import Converted, Replacement, UnfitError, own_class
from fastfusion.nn._tools import extended, is_plain
from fastfusion.ops._versus_torch import worth_calling


def _options(module: Any) -> tuple[float, float | None]:
    """The rate of dropout and the scale. timm's two branches read different flags, and only one reads `scale`."""
    dropout = module.attn_drop
    if module.fused_attn:
        return dropout.p if module.training else 0.0, None
    return dropout.p if dropout.training else 0.0, module.scale


class Attention(Converted):
    num_heads: int
    head_dim: int

    def forward(self, x: Tensor, attn_mask: Tensor | None = None, is_causal: bool = False) -> Tensor:
        if torch.jit.is_scripting():
            return self.scripted_forward(x, attn_mask, is_causal)
        else:  # noqa: RET505  (TorchScript skips only a branch)
            worth = worth_calling(x, self.num_heads, attn_mask is None and is_causal is False, self.head_dim)
            if worth and attn_mask is not None:  # timm's unfused branch has its own rules for masks
                worth = bool(self.fused_attn) and not is_causal
            if worth and is_plain(self.attn_drop, nn.Dropout):  # people hook it to see the map
                return self._attend(x, attn_mask, is_causal)
            if is_causal is not False:  # under torch.fx it has no truth value
                return super().forward(x, attn_mask, is_causal)
            # An older timm takes fewer arguments.
            return super().forward(x) if attn_mask is None else super().forward(x, attn_mask)

    def _attend(self: Any, x: Tensor, mask: Tensor | None, is_causal: bool) -> Tensor:
        dropout, scale = _options(self)
        qkv = self.qkv(x).unflatten(2, (3, self.num_heads, self.head_dim))
        if is_plain(self.q_norm, nn.Identity) and is_plain(self.k_norm, nn.Identity):
            heads = ops.scaled_dot_product_attention_packed(qkv, mask, dropout, is_causal, scale=scale)
        else:
            q, k, v = qkv.permute(2, 0, 3, 1, 4).unbind()
            q, k = self.q_norm(q), self.k_norm(k)
            heads = ops.scaled_dot_product_attention(q, k, v, mask, dropout, is_causal, scale=scale).transpose(1, 2)
        y = heads.flatten(2)
        if (norm := getattr(self, "norm", None)) is not None:
            y = norm(y)
        if (gate := getattr(self, "gate", None)) is not None:
            y = y * gate(x).sigmoid()
        return self.proj_drop(self.proj(y))


class WindowAttention(Converted):
    num_heads: int

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        if torch.jit.is_scripting():
            return self.scripted_forward(x, mask)
        else:  # noqa: RET505
            worth = worth_calling(x, self.num_heads, False) and x.numel() > 0
            if worth and is_plain(self.attn_drop, nn.Dropout) and is_plain(self.softmax, nn.Softmax):
                return self._attend(x, mask)
            return super().forward(x, mask)

    def _attend(self: Any, x: Tensor, mask: Tensor | None) -> Tensor:
        (dropout, scale), bias, (windows, tokens, _) = _options(self), self._get_rel_pos_bias(), x.shape
        batch = [windows]
        if mask is not None:  # each window has its own, which all images share
            batch, bias = [windows // mask.shape[0], mask.shape[0]], bias + mask.unsqueeze(1)
        qkv = self.qkv(x).reshape(*batch, tokens, 3, self.num_heads, -1)
        heads = ops.scaled_dot_product_attention_packed(qkv, bias, dropout, scale=scale)
        return self.proj_drop(self.proj(heads.reshape(windows, tokens, -1)))


def _vit_probes(module: Any, arguments: int) -> list[tuple[Any, ...]]:
    x = noise(2, 3, module.qkv.in_features)
    return [(x,), (x, noise(2, 1, 3, 3).detach()), (x, None, True)][:arguments]


def _swin_probes(module: Any, arguments: int) -> list[tuple[Any, ...]]:
    x = noise(2, tokens := module.window_area, module.qkv.in_features)
    return [(x,), (x, noise(2, tokens, tokens).detach())]


_KINDS = (
    ("vision_transformer", Attention, ("x", "attn_mask", "is_causal"), _vit_probes),
    ("swin_transformer", WindowAttention, ("x", "mask"), _swin_probes),
)


def replacements(module: nn.Module) -> list[Replacement]:
    for source, mixin, known, probes in _KINDS:
        family = getattr(sys.modules.get(f"timm.models.{source}"), mixin.__name__, None)
        if family is not None and isinstance(module, family):
            kind, arguments = own_class(module, family), tuple(signature(family.forward).parameters)[1:]
            if arguments != known[: len(arguments)]:
                raise UnfitError(f"takes ({', '.join(arguments)}) in this timm, and not ({', '.join(known)})")
            runs = "ops.scaled_dot_product_attention"
            return [Replacement(extended(mixin, kind), runs, partial(probes, module, len(arguments)))]
    return []
