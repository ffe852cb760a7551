"""UCFFormer's contrastive loss, continued to the similarities at which its logarithm is undefined."""

import torch
from torch import Tensor

KNEE = 0.1


def contrastive_loss(similarity: Tensor, valid: Tensor | None = None) -> Tensor:
    """−log s for s ≥ 0.1 and its tangent line below, summed over the valid pairs of [B,N-1] and averaged over B."""
    s = similarity.to(torch.promote_types(similarity.dtype, torch.float32))
    if valid is not None:
        s = torch.where(valid, s, 1.0)  # costs nothing
    above = s.clamp(min=KNEE)
    return ((above - s) / KNEE - above.log()).sum() / torch.ones_like(s.sum(1)).sum().clamp(min=1)
