"""The forward and backward operators: allocate, then hand over to the kernels that suit the length."""

from typing import Any

import torch
from torch import Tensor

from fastfusion.kernels.attention import cudnn, resident, single_tile, streamed
from fastfusion.kernels.attention.call import Call
from fastfusion.kernels.attention.layout import Arguments, forward_buffers, gradient_buffers, scores_shape, unpack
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
def forward(*inputs: Any) -> tuple[Tensor, Tensor]:
    given, (q, k, v) = Arguments(*inputs), unpack(*inputs[:3])
    out, lse = forward_buffers(given)
    if out.numel():
        run_forward(Call(q, k, v, given), lse, q, k, v, out)
    return out, lse


@replayed
def backward(dout: Tensor, out: Tensor, lse: Tensor, bias_learns: bool, *inputs: Any) -> list[Tensor]:
    """The gradients of those of q, k, v and betas that are there, and then the bias's if it learns."""
    given, (q, k, v) = Arguments(*inputs), unpack(*inputs[:3])
    gradients, lse, dscores = gradient_buffers(given), lse.contiguous(), None
    dbeta = None if given.betas is None else torch.empty_like(lse)
    skips = given.causal or given.window is not None  # the kernels may pass over scores outside the band
    if bias_learns:
        dscores = (q.new_zeros if skips else q.new_empty)(scores_shape(q, k, given.layout), dtype=torch.float32)
    if out.numel():
        call = Call(q, k, v, given)
        call.job = call.job._replace(dscores=dscores)
        run_backward(call, lse, dbeta, q, k, v, out, dout, *unpack(*gradients))
    else:
        for gradient in gradients:
            gradient.zero_()
    if given.betas is not None and dbeta is not None:
        gradients.append(dbeta.sum((0, 2)).to(given.betas.dtype))
    if given.bias is not None and dscores is not None:  # a replay would not fill in the zeros, and a copy prevents one
        gradients.append(dscores.sum_to_size(given.bias.shape).to(given.bias.dtype, copy=skips))
    return gradients
