"""What skeleton networks add to their input, and how MAFormer's grid is averaged."""

import torch
from torch import Tensor

DIRECTION_FEATURES = 5
# In metres: a vector of this length becomes half a unit long, so that a joint's jitter is no direction.
SHORT_BONE, SHORT_STEP = 0.02, 0.03


def with_bones_and_motion(x: Tensor, parents: Tensor) -> Tensor:
    """[...,C,T,V,P] -> [...,3C,T,V,P]: each joint, its offset from its parent and its change to the next frame."""
    return torch.cat([x, x - x.index_select(-2, parents), _change(x)], -4)


def with_directions(x: Tensor, parents: Tensor, centre: Tensor, axes: int) -> Tensor:
    """[B,C,T,V,P] -> [B,5·axes + the other channels,T,V,P]: features that depend little on a body's build and pace.

    They are each joint's offset from the first person's centre in the same frame, the direction of its bone, its change
    to the next frame, the direction of that change and that of its bone's. An absent body stays zero.
    """
    joints = x[:, :axes]
    present = joints.abs().sum((1, 3), keepdim=True) > 0
    pose = (joints - joints[..., :1].index_select(3, centre).mean(3, keepdim=True)) * present
    bones, motion = joints - joints.index_select(3, parents), _change(joints)
    steps = _direction(motion, SHORT_STEP), _direction(_change(bones), SHORT_STEP)
    return torch.cat([pose, _direction(bones, SHORT_BONE), motion, *steps, x[:, axes:]], 1)


def _change(x: Tensor) -> Tensor:
    return torch.cat([x[..., 1:, :, :], x[..., -1:, :, :]], -3) - x


def _direction(vectors: Tensor, short: float) -> Tensor:
    # Several times as quick as `norm` along this axis. The floor keeps the gradient finite for a vector of zero.
    length = vectors.square().sum(1, keepdim=True).clamp(min=1e-7).sqrt()
    return vectors / (length + short)


def bin_shares(length: int, bins: int, device: torch.device) -> Tensor:
    """[bins, length]: the weights of a mean over each of `bins` equal spans. A position on a border counts in both."""
    starts = torch.arange(length, device=device) * bins - torch.arange(bins, device=device)[:, None] * length
    return ((starts + bins).clamp(0, length) - starts.clamp(0, length)) / length
