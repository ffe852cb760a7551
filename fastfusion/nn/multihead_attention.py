"""PyTorch's multi-head attention module, on our attention."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fastfusion import backend, ops
from fastfusion.nn._tools import for_torchscript, keep_whole_in_fx, weight_and_bias
from fastfusion.ops._dispatch import stand_in
from fastfusion.ops._versus_torch import worth_calling


class MultiheadAttention(nn.MultiheadAttention):
    """`torch.nn.MultiheadAttention`, with its constructor, call, parameters and results.

    A call with `need_weights=False` takes `ops.scaled_dot_product_attention`. PyTorch's own code serves the others, as
    well as nested tensors, `add_bias_kv`, `add_zero_attn` and exports, and it words the errors.
    """

    scripted_forward = for_torchscript(nn.MultiheadAttention.forward)

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        keep_whole_in_fx(self)

    __init__.__wrapped__ = nn.MultiheadAttention.__init__  # type: ignore[attr-defined]  # tools read its signature

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        arguments = (query, key, value, key_padding_mask, need_weights, attn_mask, average_attn_weights, is_causal)
        if torch.jit.is_scripting():
            return self.scripted_forward(*arguments)
        else:  # noqa: RET505  (TorchScript skips only a branch)
            if need_weights or not self._serves(query, key, value, key_padding_mask, attn_mask, is_causal):
                return super().forward(*arguments)
            return self._attend(query, key, value, key_padding_mask, attn_mask, is_causal), None

    def _serves(
        self, query: Tensor, key: Tensor, value: Tensor, padding: Tensor | None, mask: Tensor | None, is_causal: bool
    ) -> bool:
        """Whether the call is one for our attention, and has the shapes that PyTorch would ask of it."""
        # PyTorch has a native path for inference, which beats its own function.
        infers = not self.training and not torch.is_grad_enabled() and self.batch_first and query is key
        is_native = infers and self.num_heads % 2 == 0 and (mask is None or mask.dtype == torch.bool)
        if is_native and not worth_calling(query, self.num_heads, padding is None and mask is None):
            return False
        if self.bias_k is not None or self.add_zero_attn or (is_causal and mask is None):
            return False
        if not backend.accelerates(query) or query.is_nested or query.ndim not in (2, 3) or query.numel() == 0:
            return False
        # A quantised weight may know PyTorch's attention function as a whole.
        if stand_in((key, value, padding, mask, *self._parameters.values())) is not None:
            return False
        if query.shape[-1] != self.embed_dim or key.is_nested or value.is_nested or key.ndim != query.ndim:
            return False
        batch, queries = self._batch_and_length(query)
        key_batch, keys = self._batch_and_length(key)
        return (
            key_batch == batch
            and keys > 0
            and (key is value or key.shape[:-1] == value.shape[:-1])
            and (padding is None or padding.shape == ((batch, keys) if query.ndim == 3 else (keys,)))
            and (
                mask is None
                or mask.shape == ((queries, keys) if mask.ndim == 2 else (batch * self.num_heads, queries, keys))
            )
        )

    def _batch_and_length(self, x: Tensor) -> tuple[int, int]:
        if len(shape := x.shape) == 2:
            return 1, shape[0]
        return (shape[0], shape[1]) if self.batch_first else (shape[1], shape[0])

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, padding: Tensor | None, mask: Tensor | None, is_causal: bool
    ) -> Tensor:
        is_causal = is_causal and padding is None  # a hint that `mask` is the causal one
        mask = self._joined(padding, None if is_causal else mask, query.dtype)
        dropout = self.dropout if self.training else 0.0
        if query is key and key is value and self._qkv_same_embed_dim:
            qkv = self._by_head(F.linear(query, self.in_proj_weight, self.in_proj_bias), 3)
            heads = ops.scaled_dot_product_attention_packed(qkv, mask, dropout, is_causal)
        else:
            q, k, v = (x.transpose(1, 2) for x in self._project_apart(query, key, value))
            heads = ops.scaled_dot_product_attention(q, k, v, mask, dropout, is_causal).transpose(1, 2)
        projection = weight_and_bias(self._modules["out_proj"])  # type: ignore[arg-type]  # PyTorch does not call it either
        if query.ndim == 2 or (self.batch_first and not self.training):
            return F.linear(heads.reshape(query.shape), *projection)
        # PyTorch's layout, on which depends what a later dropout draws from the same seed.
        out = F.linear(heads.transpose(0, 1).contiguous().flatten(2), *projection)
        return out.transpose(0, 1) if self.batch_first else out

    def _by_head(self, x: Tensor, *leading: int) -> Tensor:
        """A projection as [B,L,*leading,H,D]."""
        heads = x.view(*x.shape[:-1], *leading, self.num_heads, self.head_dim)
        return heads.unsqueeze(0) if x.ndim == 2 else heads if self.batch_first else heads.transpose(0, 1)

    def _project_apart(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        shared = self._qkv_same_embed_dim
        sizes = [self.embed_dim, 2 * self.embed_dim] if shared and key is value else [self.embed_dim] * 3
        weights = (
            self.in_proj_weight.split(sizes) if shared else (self.q_proj_weight, self.k_proj_weight, self.v_proj_weight)
        )
        biases = [None] * 3 if (bias := self.in_proj_bias) is None else bias.split(sizes)
        projected = [F.linear(*layer) for layer in zip((query, key, value), weights, biases, strict=False)]
        if len(projected) == 2:
            return [self._by_head(projected[0]), *self._by_head(projected[1], 2).unbind(2)]
        return [self._by_head(x) for x in projected]

    def _joined(self, padding: Tensor | None, mask: Tensor | None, dtype: torch.dtype) -> Tensor | None:
        """One additive mask that broadcasts to [B,H,Lq,Lk]."""
        if padding is not None:
            padding = F._canonical_mask(padding, "key_padding_mask", F._none_or_dtype(mask), "attn_mask", dtype)
            padding = padding.reshape(-1, 1, 1, padding.shape[-1])  # type: ignore[union-attr]
        if (mask := F._canonical_mask(mask, "attn_mask", None, "", dtype, check_other=False)) is None:
            return padding
        mask = mask.unflatten(0, (-1, self.num_heads)) if mask.ndim == 3 else mask
        return mask if padding is None else mask + padding
