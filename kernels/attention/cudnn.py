"""Long unmasked sequences on Hopper, where cuDNN's attention is faster than Triton's.

RoPE goes in front of it and β behind. With β in the output and in the log-sum-exp, cuDNN's ordinary backward pass
gives the gradients of Softmax-β.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastfusion.kernels.attention import steps, streamed
from fastfusion.kernels.attention.call import Call, Operand
from fastfusion.kernels.attention.streamed import ROWS_AT_ONCE, block_of, turn_into, turned
from fastfusion.kernels.attention.tiles import LOG2_E, Job, load, query_rows, row_index
from fastfusion.kernels.runtime.launch import ceil_div, gpu, launch

LEAST_LENGTH = 1024
OWN_GAP = 61 * 64  # elements between two samples of q; see `_for_backward`


def serves(call: Call, q: Tensor) -> bool:
    job = call.job
    return (
        job.queries >= LEAST_LENGTH
        and job.queries == job.keys
        and all(x is None for x in (job.mask, job.bias, job.noise, job.earliest, job.latest))
        and call.value_size == job.HEAD.value
        and len(call.layout) == 3
        and job.HEAD.value in (64, 128)
        and q.is_cuda
        and q.dtype != torch.float32
        and q.numel() < 2**31 // 3  # the packed tensor's offsets fit in 32 bits
        and gpu(q).capability == 90
        and torch.backends.cudnn.is_available()
        and torch.backends.cuda.cudnn_sdp_enabled()
    )


@triton.jit
def admit_beta(
    lse: tl.tensor, job: Job, plain_lse: tl.tensor, plain: tl.tuple, out: tl.tuple, BLOCK: tl.constexpr
) -> None:
    """To Softmax-β, ordinary attention's result is one key: its score is the lse and its value the output."""
    batch, member, first = block_of(job, job.queries, BLOCK, False)
    queries = query_rows(job, batch, member, first + tl.arange(0, BLOCK))
    score = tl.load(plain_lse + row_index(job, queries, job.queries), queries.inside, 0.0)
    score = steps.from_log2(job, score * LOG2_E)
    top, total, _ = steps.begin_softmax(job, queries)
    new_top = tl.maximum(top, score)
    p = steps.weight(job, score, new_top)
    state = (new_top, total * steps.weight(job, top, new_top) + p, p[:, None] * load(plain, job, queries))
    steps.end_softmax(job, state, queries, out, lse)


def _for_cudnn(call: Call, x: Operand) -> Tensor:
    """[B,H,L,D], aligned and not expanded."""
    tensor = (
        x[0]
        if x[0].data_ptr() % 16 == 0 and 0 not in x[0].stride()
        else x[0].clone(memory_format=torch.contiguous_format)
    )
    return tensor if call.layout == "bht" else tensor.transpose(1, 2)


def _from_cudnn(call: Call, x: Tensor) -> Operand:
    return call.operand(x if call.layout == "bht" else x.transpose(1, 2))


def _for_backward(call: Call, dout: Operand, q: Operand, out: Operand) -> tuple[Tensor, Tensor, Tensor]:
    """These three for cuDNN, with q turned.

    torch 2.11 finds a plan by the strides of q, k and v, and reads out and dout with those of the call that made the
    plan, which may be anybody's. So q gets strides that only we use, and they say what those of the other two are.
    """
    out_tensor = _for_cudnn(call, out)
    _, heads, length, size = shape = out_tensor.shape
    within = (size, heads * size, 1) if out_tensor.stride(1) < out_tensor.stride(2) else (length * size, size, 1)
    strides = (heads * length * size, *within)
    own_q = out_tensor.new_empty_strided(shape, (strides[0] + OWN_GAP, *within))
    turn_into(call, q, _from_cudnn(call, own_q), 1, queries=True)
    dout_tensor, out_tensor = (
        x if x.stride() == strides else x.new_empty_strided(shape, strides).copy_(x)
        for x in (_for_cudnn(call, dout), out_tensor)
    )
    return dout_tensor, own_q, out_tensor


def _scale(job: Job) -> float:
    """What is left of the scale once q is turned."""
    return math.log(2) if job.PRESCALED.value else job.scale


def _grid(call: Call) -> tuple[int]:
    return (call.sequences * ceil_div(call.job.queries, ROWS_AT_ONCE),)


def forward(call: Call, lse: Tensor, q: Operand, k: Operand, v: Operand, out: Operand) -> None:
    job = call.job
    inputs = (_for_cudnn(call, x) for x in (turned(call, q, queries=True), turned(call, k, queries=False), v))
    plain, plain_lse, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(
        *inputs, None, True, 0.0, job.CAUSAL.value, False, scale=_scale(job)
    )
    launch(admit_beta, _grid(call), lse, job, plain_lse.contiguous(), _from_cudnn(call, plain), out, BLOCK=ROWS_AT_ONCE)


def backward(call: Call, lse: Tensor, dbeta: Tensor | None, *operands: Operand) -> None:
    if dbeta is not None or torch.are_deterministic_algorithms_enabled():  # cuDNN gives neither
        streamed.backward(call, lse, dbeta, *operands)
        return
    job = call.job
    q, k, v, out, dout, *gradients = operands
    no_dropout = lse.new_empty((), dtype=torch.int64)
    own_dout, own_q, own_out = _for_backward(call, dout, q, out)
    results = torch.ops.aten._scaled_dot_product_cudnn_attention_backward(
        own_dout,
        own_q,
        _for_cudnn(call, turned(call, k, queries=False)),
        _for_cudnn(call, v),
        own_out,
        (lse * _scale(job)).unsqueeze(-1),
        no_dropout,
        no_dropout,
        None,
        None,
        None,
        job.queries,
        job.keys,
        0.0,
        job.CAUSAL.value,
        scale=_scale(job),
    )
    for result, gradient, sign in zip(results, gradients, (-1, -1, 0), strict=True):
        turn_into(call, _from_cudnn(call, result), gradient, sign, queries=gradient is gradients[0])
