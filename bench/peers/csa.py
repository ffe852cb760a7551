"""CSA without its dense 3×3 convolution: what the kernels compute, in plain PyTorch.

Three exact identities remove it. The mean of x1 is `gn_bias`, so a1 does not depend on the input. Σ a1·x2 is then one
stencil from c channels to one. And the mean of x2 needs only the nine window means of each channel.
"""

from collections.abc import Sequence
from itertools import groupby

import torch
from torch import Tensor
from torch.nn import functional as F


def collapsed_csa(x: Tensor, parts: Sequence[int], *weights: Tensor, eps: float = 1e-5) -> Tensor:
    """Equal to `reference.mag`, or with no `parts` to `reference.csa`. A channels-last x is never transposed."""
    precise = torch.promote_types(weights[0].dtype, torch.float32)
    with torch.autocast("cpu", enabled=False):
        return _collapsed(x, parts, [weight.to(precise) for weight in weights], eps)


def _side_by_side(g: Tensor, weights: Sequence[Tensor], eps: float) -> Tensor:
    """P independent CSAs on g[B,H,W,P,C], with weights that have P as their leading axis."""
    conv1x1_weight, conv1x1_bias, conv3x3_weight, conv3x3_bias, gn_weight, gn_bias = weights
    (batch, height, width, parts, channels), c = g.shape, gn_bias.shape[1]
    groups, g = channels // c, g.flatten(3)

    def for_each_group(weight: Tensor) -> Tensor:
        return weight[:, None].expand(-1, groups, *weight.shape[1:]).flatten(0, 2)

    def convolve(z: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Within each group if the weight has c input channels, and within each channel if it has one."""
        bias, separate = None if bias is None else for_each_group(bias), z.shape[3] // weight.shape[2]
        z = F.conv2d(z.permute(0, 3, 1, 2), for_each_group(weight), bias, padding="same", groups=separate)
        return z.permute(0, 2, 3, 1)

    def window(size: int) -> Tensor:
        """[3, size]: 1 / size where the tap at offset -1, 0 or 1 of some output reads this position."""
        reader = torch.arange(size, device=g.device) - torch.arange(-1, 2, device=g.device)[:, None]
        return ((reader >= 0) & (reader < size)).to(g.dtype) / size

    row_windows = window(width) @ g  # [B,H,3,P·C]; the middle one is the whole row's mean
    means = torch.cat([row_windows[:, None, :, 1], g.sum(1, keepdim=True) / height], 2)
    row_gate, column_gate = convolve(means, conv1x1_weight, conv1x1_bias).sigmoid().split([height, width], 2)
    u = g * row_gate.transpose(1, 2) * column_gate
    centred = u + u.sum((1, 2), keepdim=True) / -(height * width)  # the gradient of a subtraction costs a pass
    rstd = ((centred * centred).sum((1, 2)) / (height * width) + eps).rsqrt()

    window_means = (window(height) @ row_windows.flatten(2)).view(batch, 3, 3, parts, groups, c)
    a1 = gn_bias.softmax(1)
    a2 = (torch.einsum("byxpgi,poiyx->bpgo", window_means, conv3x3_weight) + conv3x3_bias[:, None]).softmax(3)
    taps = convolve(g, (a1[..., None, None, None] * conv3x3_weight).sum(1)[:, :, None])
    terms = torch.addcmul(taps, centred, ((a2 * gn_weight[:, None]).flatten(1) * rstd)[:, None, None])
    offset = (a2 * gn_bias[:, None]).sum(3) + (a1 * conv3x3_bias).sum(1, keepdim=True)

    # Sums and spreads over a group are matrix products: a CPU is slow along an axis of a few channels.
    membership = torch.eye(groups, dtype=g.dtype, device=g.device).repeat_interleave(c, dim=0)
    logit = terms.unflatten(3, (parts, channels)) @ membership + offset[:, None, None]
    return g.unflatten(3, (parts, channels)) * (logit.sigmoid() @ membership.T)


def _collapsed(x: Tensor, parts: Sequence[int], weights: Sequence[Tensor], eps: float) -> Tensor:
    dtype, tokens = weights[0].dtype, x.permute(0, 2, 3, 1)
    if not parts:
        y = _side_by_side(tokens.to(dtype).contiguous()[:, :, :, None], [w[None] for w in weights], eps).flatten(3)
    else:
        # Neighbouring parts of one size run together, since small tensors cost more to dispatch than to compute.
        runs = [(joints, len(list(run))) for joints, run in groupby(parts)]
        pieces = tokens.unflatten(2, (-1, sum(parts))).split([joints * count for joints, count in runs], 3)
        own_weights = zip(*(weight.split([count for _, count in runs]) for weight in weights), strict=True)
        results = []
        for (joints, count), piece, own in zip(runs, pieces, own_weights, strict=True):
            g = piece.unflatten(3, (count, joints)).transpose(3, 4).contiguous().to(dtype)
            gated = _side_by_side(g.flatten(2, 3), own, eps).view(g.shape)
            results.append(gated.to(x.dtype).transpose(3, 4).flatten(3, 4))
        y = (torch.cat(results, 3) if len(runs) > 1 else results[0]).flatten(2, 3)
    y = y.permute(0, 3, 1, 2).to(x.dtype)
    return y if x.stride(1) == 1 else y.contiguous()
