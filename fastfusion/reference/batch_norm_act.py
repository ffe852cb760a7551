"""Batch normalisation (Ioffe and Szegedy, 2015) with a residual and a leaky ReLU."""

import torch
from torch import Tensor
from torch.nn import functional as F


def _per_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.reshape(-1, *[1] * (x.ndim - 2))


def _weighted_normalise(
    x: Tensor, weights: Tensor, running_mean: Tensor | None, running_var: Tensor | None, momentum: float, eps: float
) -> Tensor:
    axes = (0, *range(2, x.ndim))
    count = weights.expand_as(x[:, :1]).sum()
    shares = weights / torch.where(count > 0, count, 1.0)
    mean = (shares * x).sum(axes)
    centred = x - _per_channel(mean, x)
    var = (shares * centred.square()).sum(axes)
    if running_mean is not None and running_var is not None:
        with torch.no_grad():
            step = momentum * (count > 0).to(x.dtype)
            running_mean += step * (mean - running_mean)
            running_var += step * (var * count / torch.where(count > 1, count - 1, count.clamp(min=1)) - running_var)
    return centred * _per_channel((var + eps).rsqrt(), x)


def bias_act(x: Tensor, bias: Tensor | None, *, residual: Tensor | None = None, negative_slope: float = 1.0) -> Tensor:
    """See `ops.bias_act`."""
    if bias is not None:
        x = x + _per_channel(bias, x).to(x.dtype)
    if residual is not None:
        x = x + residual.to(x.dtype)
    return x if negative_slope == 1 else F.leaky_relu(x, negative_slope)


def batch_norm_act(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    *,
    training: bool,
    momentum: float = 0.1,
    eps: float = 1e-5,
    residual: Tensor | None = None,
    negative_slope: float = 1.0,
    input_bias: Tensor | None = None,
    sample_weight: Tensor | None = None,
) -> Tensor:
    """See `ops.batch_norm_act`."""
    weights = None if sample_weight is None else sample_weight.detach().reshape(-1, *[1] * (x.ndim - 1))
    if weights is not None:
        x = torch.where(weights > 0, x, 0.0)
    x = bias_act(x, input_bias)
    if training and weights is not None:
        precise = torch.promote_types(x.dtype, torch.float32)
        y = _weighted_normalise(x.to(precise), weights.to(precise), running_mean, running_var, momentum, eps)
        y = (y * _per_channel(weight, x) + _per_channel(bias, x)).to(x.dtype)
    else:
        y = F.batch_norm(x, running_mean, running_var, weight, bias, training, momentum, eps)
    if weights is None:
        return bias_act(y, None, residual=residual, negative_slope=negative_slope)
    y = torch.where(weights > 0, bias_act(y, None, residual=residual), 0.0)
    return bias_act(y, None, negative_slope=negative_slope)
