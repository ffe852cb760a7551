"""Attention on a stack qkv [G,B,N,T,3,H,D] whose members each have their own layout, written into one result."""

from torch import Tensor

from fastfusion.kernels.attention.call import Call
from fastfusion.kernels.attention.launchers import run_backward, run_forward
from fastfusion.kernels.attention.layout import Arguments, unpack
from fastfusion.kernels.runtime.replay import replayed
from fastfusion.shapes import stacked_attention_buffers


def _call(qkv: Tensor, mask: Tensor | None, layout: str, scale: float) -> tuple[Call, tuple[Tensor, ...]]:
    q, k, v = unpack(qkv)
    return Call(q, k, v, Arguments(qkv, mask=mask, layout=layout, scale=scale)), (q, k, v)


@replayed
def _forward(qkv: Tensor, out: Tensor, lse: Tensor, mask: Tensor | None, layout: str, scale: float) -> tuple[()]:
    call, inputs = _call(qkv, mask, layout, scale)
    run_forward(call, lse, *inputs, out)
    return ()


@replayed
def _backward(
    qkv: Tensor, out: Tensor, lse: Tensor, dout: Tensor, dqkv: Tensor, mask: Tensor | None, layout: str, scale: float
) -> tuple[()]:
    call, inputs = _call(qkv, mask, layout, scale)
    run_backward(call, lse, None, *inputs, out, dout, *unpack(dqkv))
    return ()


def forward(qkv: Tensor, mask: Tensor | None, layouts: list[str], scale: float) -> tuple[Tensor, Tensor]:
    out, lse = stacked_attention_buffers(qkv)
    for member, layout in enumerate(layouts if out.numel() else ()):
        _forward(qkv[member], out[member], lse[member], mask, layout, scale)
    return out, lse


def backward(
    dout: Tensor, out: Tensor, lse: Tensor, qkv: Tensor, mask: Tensor | None, layouts: list[str], scale: float
) -> Tensor:
    dqkv, lse = qkv.new_empty(qkv.shape), lse.contiguous()
    for member, layout in enumerate(layouts if out.numel() else ()):
        _backward(*(x[member] for x in (qkv, out, lse, dout, dqkv)), mask, layout, scale)
    return dqkv
