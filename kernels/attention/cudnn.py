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


def serves(call: Call, q: Tensor) -> bool:
    job = call.job
    return (
        job.queries >= LEAST_LENGTH
        and job.queries == job.keys
        and job.mask is None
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


def _inputs(call: Call, q: Operand, k: Operand, v: Operand) -> list[Tensor]:
    return [_for_cudnn(call, x) for x in (turned(call, q, queries=True), turned(call, k, queries=False), v)]


def _scale(job: Job) -> float:
    """What is left of the scale once q is turned."""
    return math.log(2) if job.PRESCALED.value else job.scale


def _grid(call: Call) -> tuple[int]:
    return (call.sequences * ceil_div(call.job.queries, ROWS_AT_ONCE),)


def forward(call: Call, lse: Tensor, q: Operand, k: Operand, v: Operand, out: Operand) -> None:
    job = call.job
    plain, plain_lse, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(
        *_inputs(call, q, k, v), None, True, 0.0, job.CAUSAL.value, False, scale=_scale(job)
    )
    launch(admit_beta, _grid(call), lse, job, plain_lse.contiguous(), _from_cudnn(call, plain), out, BLOCK=ROWS_AT_ONCE)


def backward(call: Call, lse: Tensor, dbeta: Tensor | None, *operands: Operand) -> None:
    if dbeta is not None or torch.are_deterministic_algorithms_enabled():  # cuDNN gives neither
        streamed.backward(call, lse, dbeta, *operands)
        return
    job = call.job
    q, k, v, out, dout, *gradients = operands
    no_dropout = lse.new_empty((), dtype=torch.int64)
    results = torch.ops.aten._scaled_dot_product_cudnn_attention_backward(
        _for_cudnn(call, dout),
        *_inputs(call, q, k, v),
        _for_cudnn(call, out),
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
