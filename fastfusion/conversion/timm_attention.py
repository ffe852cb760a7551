"""The attention of timm's ViT and Swin. timm is never imported here: a model that uses it has done so."""

import sys
from functools import partial
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fastfusion import backend, ops
from fastfusion.conversion.check import noise
from fastfusion.conversion.replacement import Converted, Replacement, UnfitError, own_class
from fastfusion.nn._tools import extended, is_plain, weight_and_bias
from fastfusion.ops._versus_torch import worth_calling


def _project(layer: Any, x: Tensor) -> Tensor:
    """`layer(x)`. The microseconds that this saves pay for choosing a kernel, where a model is too small to gain."""
    return F.linear(x, *weight_and_bias(layer)) if is_plain(layer, nn.Linear) else layer(x)


def _drop(layer: Any, x: Tensor) -> Tensor:
    return x if is_plain(layer, nn.Dropout) and not (layer.training and layer.p) else layer(x)


class _TimmAttention(Converted):
    def _options(self: Any, x: Tensor) -> tuple[float, float | None] | None:
        """The rate of dropout and the scale, unless the original must run: people hook `attn_drop` to see the map."""
        dropout = self._modules["attn_drop"]
        if not (x.ndim == 3 and is_plain(dropout, nn.Dropout)):
            return None
        if self.fused_attn:  # timm's two branches read different flags, and only one reads `scale`
            return dropout.p if self.training else 0.0, None
        return dropout.p if dropout.training else 0.0, self.scale


class Attention(_TimmAttention):
    def forward(self, x: Tensor, attn_mask: Tensor | None = None, is_causal: bool = False) -> Tensor:
        if torch.jit.is_scripting():
            return self.scripted_forward(x, attn_mask, is_causal)
        else:  # noqa: RET505  (TorchScript skips only a branch)
            return self._attend(x, attn_mask, is_causal)

    def _attend(self: Any, x: Tensor, mask: Tensor | None, is_causal: bool) -> Tensor:
        if not backend.accelerates(x) or (options := self._options(x)) is None or (mask is not None and is_causal):
            arguments = (x, mask, is_causal)  # an older timm takes fewer
            return super().forward(*arguments[: 3 if is_causal is not False else 1 if mask is None else 2])
        (dropout, scale), layers = options, self._modules
        qkv = torch.unflatten(_project(layers["qkv"], x), 2, (3, self.num_heads, self.head_dim))
        q_norm, k_norm = layers["q_norm"], layers["k_norm"]
        has_norms = not (is_plain(q_norm, nn.Identity) and is_plain(k_norm, nn.Identity))
        if (ours := worth_calling(qkv, self.num_heads, self.head_dim, mask is not None)) and not has_norms:
            heads = ops.scaled_dot_product_attention_packed(qkv, mask, dropout, is_causal, scale=scale)
        else:
            q, k, v = qkv.permute(2, 0, 3, 1, 4).unbind()
            q, k = (q_norm(q), k_norm(k)) if has_norms else (q, k)
            attend = ops.scaled_dot_product_attention if ours else F.scaled_dot_product_attention
            heads = attend(q, k, v, mask, dropout, is_causal, scale=scale).transpose(1, 2)
        y = heads.flatten(2)
        if (norm := layers.get("norm")) is not None and not is_plain(norm, nn.Identity):
            y = norm(y)
        if (gate := layers.get("gate")) is not None:
            y = y * gate(x).sigmoid()
        return _drop(layers["proj_drop"], _project(layers["proj"], y))


class WindowAttention(_TimmAttention):
    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        if torch.jit.is_scripting():
            return self.scripted_forward(x, mask)
        else:  # noqa: RET505
            return self._attend(x, mask)

    def _attend(self: Any, x: Tensor, mask: Tensor | None) -> Tensor:
        layers = self._modules
        # Where our kernels do not win, timm's formula is faster than PyTorch's function.
        if not backend.accelerates(x) or not worth_calling(x, self.num_heads, self.dim // self.num_heads, True):
            return super().forward(x, mask)
        if (options := self._options(x)) is None or not is_plain(layers["softmax"], nn.Softmax) or x.numel() == 0:
            return super().forward(x, mask)
        (dropout, scale), bias = options, self._get_rel_pos_bias()
        windows, tokens, _ = x.shape
        batch = [windows]
        if mask is not None:  # each window has its own, which all images share
            batch, bias = [windows // mask.shape[0], mask.shape[0]], bias + mask.unsqueeze(1)
        qkv = _project(layers["qkv"], x).reshape(*batch, tokens, 3, self.num_heads, -1)
        heads = ops.scaled_dot_product_attention_packed(qkv, bias, dropout, scale=scale)
        return _drop(layers["proj_drop"], _project(layers["proj"], heads.reshape(windows, tokens, -1)))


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
