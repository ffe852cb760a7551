"""CSA without its dense 3×3 convolution: the form that the kernels compute, and the faster one on a CPU.

Three exact identities remove it. The mean of x1 is `gn_bias`, so a1 does not depend on the input. Σ a1·x2 is then one
stencil from c channels to one. And the mean of x2 needs only the nine window means of each channel.
"""

import torch
from torch import Tensor
from torch.nn import functional as F


def collapsed_csa(
    x: Tensor,
    conv1x1_weight: Tensor,
    conv1x1_bias: Tensor,
    conv3x3_weight: Tensor,
    conv3x3_bias: Tensor,
    gn_weight: Tensor,
    gn_bias: Tensor,
    *,
    eps: float = 1e-5,
) -> Tensor:
    """Equal to `reference.csa`. Works on [B,H,W,C], so a channels-last x is never transposed."""
    dtype, c = conv1x1_weight.dtype, gn_bias.shape[0]
    groups, (height, width) = x.shape[1] // c, x.shape[2:]
    g = x.permute(0, 2, 3, 1).to(dtype).contiguous()

    def grouped(z: Tensor) -> Tensor:
        return z.unflatten(-1, (groups, c))

    def gate(means: Tensor) -> Tensor:
        return F.linear(grouped(means), conv1x1_weight.flatten(1), conv1x1_bias).sigmoid().flatten(-2)

    def window(size: int) -> Tensor:
        """[3, size]: 1 where the tap at offset -1, 0 or 1 of some output reads this position."""
        reader = torch.arange(size, device=x.device) - torch.arange(-1, 2, device=x.device)[:, None]
        return ((reader >= 0) & (reader < size)).to(dtype)

    row_windows = window(width) @ g  # [B,H,3,C]; the middle one is the whole row's sum
    u = g * gate(row_windows[:, :, 1:2] / width) * gate(g.sum(1, keepdim=True) / height)
    centred = u - u.sum((1, 2), keepdim=True) / (height * width)
    rstd = ((centred * centred).sum((1, 2)) / (height * width) + eps).rsqrt()

    window_means = torch.einsum("yh,bhxc->byxc", window(height), row_windows) / (height * width)
    a1 = gn_bias.softmax(0)
    a2 = (torch.einsum("byxgi,oiyx->bgo", grouped(window_means), conv3x3_weight) + conv3x3_bias).softmax(-1)
    stencil = torch.einsum("o,oiyx->iyx", a1, conv3x3_weight).repeat(groups, 1, 1)[:, None]
    taps = F.conv2d(g.permute(0, 3, 1, 2), stencil, padding=1, groups=groups * c).permute(0, 2, 3, 1)
    terms = torch.addcmul(taps, centred, ((a2 * gn_weight).flatten(1) * rstd)[:, None, None])

    # Sums and spreads over a group are matrix products: a CPU is slow along an axis of a few channels.
    membership = torch.eye(groups, dtype=dtype, device=x.device).repeat_interleave(c, dim=0)
    logit = terms @ membership + ((a2 * gn_bias).sum(-1) + (a1 * conv3x3_bias).sum())[:, None, None]
    y = (g * (logit.sigmoid() @ membership.T)).permute(0, 3, 1, 2).to(x.dtype)
    return y if x.stride(1) == 1 else y.contiguous()
