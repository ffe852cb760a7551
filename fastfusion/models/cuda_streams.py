"""Records independent parts of a network as parallel branches of a CUDA graph."""

from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor


@cache
def _side_stream(device: torch.device, number: int) -> torch.cuda.Stream:
    # High priority lets a chain of small kernels slip in between the blocks of large ones.
    return torch.cuda.Stream(device, priority=-1)


def side_by_side(branches: Sequence[Callable[[], Tensor]], inputs: Sequence[Tensor]) -> list[Tensor]:
    """Each branch's result. The branches share no state, and read no temporary tensors but `inputs`.

    While a graph is captured, all but the first get a stream of their own, where autograd also runs their backward
    passes. Eager calls are bound by the host, and stay on one stream.
    """
    if not inputs[0].is_cuda or torch.compiler.is_compiling() or not torch.cuda.is_current_stream_capturing():
        return [branch() for branch in branches]
    main = torch.cuda.current_stream(inputs[0].device)
    streams = [_side_stream(main.device, number) for number in range(1, len(branches))]
    results = []
    for branch, stream in zip(branches[1:], streams, strict=True):
        stream.wait_stream(main)
        for x in inputs:
            x.record_stream(stream)
        with torch.cuda.stream(stream):
            results.append(branch())
    first = branches[0]()
    for result, stream in zip(results, streams, strict=True):
        main.wait_stream(stream)
        result.record_stream(main)
    return [first, *results]
