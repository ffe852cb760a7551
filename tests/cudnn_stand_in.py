"""Ordinary attention in plain PyTorch in place of cuDNN's, so that the kernels around it need no Hopper GPU."""

from contextlib import contextmanager
from unittest import mock

import torch

from fastfusion.kernels.attention import cudnn


@contextmanager
def standing_in_for_cudnn():
    """Yields the backward pass.

    Like torch 2.11's, it reads out and dout with the strides that they had when it first met those of q, k and v.
    """
    plans = {}

    def attention(q, k, v, *_, scale):
        scores = scale * q.float() @ k.float().mT
        return (scores.softmax(-1) @ v.float()).to(q.dtype), scores.logsumexp(-1, keepdim=True)

    def gradients(dout, q, k, v, out, lse, *_, scale):
        planned = plans.setdefault((q.shape, q.stride(), k.stride(), v.stride()), (dout.stride(), out.stride()))
        dout, out = (x.as_strided(x.shape, strides) for x, strides in zip((dout, out), planned, strict=True))
        dtype = q.dtype
        dout, q, k, v, out = (x.float() for x in (dout, q, k, v, out))
        p = (scale * q @ k.mT - lse).exp()
        ds = scale * p * (dout @ v.mT - (dout * out).sum(-1, keepdim=True))
        return (ds @ k).to(dtype), (ds.mT @ q).to(dtype), (p.mT @ dout).to(dtype)

    with (
        mock.patch.object(cudnn, "serves", lambda *_: True),
        mock.patch.object(torch.ops.aten, "_scaled_dot_product_cudnn_attention", attention),
        mock.patch.object(torch.ops.aten, "_scaled_dot_product_cudnn_attention_backward", gradients),
    ):
        yield gradients
