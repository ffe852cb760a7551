"""The forward and backward operators: allocate, then hand over to the kernels that suit the length."""

import torch
from torch import Tensor

from fastfusion.kernels.attention import cudnn, resident, single_tile, streamed
from fastfusion.kernels.attention.call import Call
from fastfusion.kernels.attention.layout import forward_buffers, gradient_buffers, unpack
from fastfusion.kernels.runtime.replay import replayed

_FAMILIES = {"single_tile": single_tile, "resident": resident, "streamed": streamed}


def run_forward(call: Call, lse: Tensor, *tensors: Tensor) -> None:
    """`tensors` are q, k, v and the output."""
    family = cudnn if cudnn.serves(call, tensors[0]) else _FAMILIES[call.plan.kind]
    family.forward(call, lse, *map(call.operand, tensors))


def run_backward(call: Call, lse: Tensor, dbeta: Tensor | None, *tensors: Tensor) -> None:
    """`tensors` are q, k, v, the output, its gradient, and those of q, k and v."""
    family = cudnn if cudnn.serves(call, tensors[0]) else _FAMILIES[call.plan.backward_kind or call.plan.kind]
    family.backward(call, lse, dbeta, *map(call.operand, tensors))


@replayed
def forward(
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    mask: Tensor | None,
    betas: Tensor | None,
    layout: str,
    beta: float,
    rope_base: float | None,
    scale: float,
    causal: bool,
) -> tuple[Tensor, Tensor]:
    q, k, v = unpack(q, k, v)
    out, lse = forward_buffers(q, layout)
    if out.numel():
        run_forward(Call(q, k, mask, betas, layout, beta, rope_base, scale, causal), lse, q, k, v, out)
    return out, lse


@replayed
def backward(
    dout: Tensor,
    out: Tensor,
    lse: Tensor,
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    mask: Tensor | None,
    betas: Tensor | None,
    layout: str,
    beta: float,
    rope_base: float | None,
    scale: float,
    causal: bool,
) -> list[Tensor]:
    """The gradients of those of q, k, v and betas that are there."""
    gradients = gradient_buffers(q, k, v, layout)
    q, k, v = unpack(q, k, v)
    lse = lse.contiguous()
    dbeta = None if betas is None else torch.empty_like(lse)
    if out.numel():
        call = Call(q, k, mask, betas, layout, beta, rope_base, scale, causal)
        run_backward(call, lse, dbeta, q, k, v, out, dout, *unpack(*gradients))
    else:
        for gradient in gradients:
            gradient.zero_()
    if betas is not None and dbeta is not None:
        gradients.append(dbeta.sum((0, 2)).to(betas.dtype))
    return gradients
