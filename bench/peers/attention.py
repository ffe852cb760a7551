"""What the attention benchmarks share."""

from collections.abc import Callable

from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


def _held_to(backend: SDPBackend) -> Attend:
    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(backend):
            return scaled_dot_product_attention(q, k, v)

    return attend


SDPA = {
    "SDPA flash": _held_to(SDPBackend.FLASH_ATTENTION),
    "SDPA cuDNN": _held_to(SDPBackend.CUDNN_ATTENTION),
    "SDPA efficient": _held_to(SDPBackend.EFFICIENT_ATTENTION),
}

PASSES = (4, 7)
"""Over tensors of the output's size: q, k, v and out forward; q, k, v, dout and three gradients backward."""
