"""Any skeleton classifier as a backbone."""

import torch
from torch import Tensor, nn


class PerWindow(nn.Module):
    """From windows [B,T,C,window,V,P] to [B,T,out_features], by a network with `out_features` logits."""

    takes_mask = True

    def __init__(self, network: nn.Module, out_features: int) -> None:
        super().__init__()
        self.network, self.out_features = network, out_features

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        windows = x.flatten(0, 1)
        if mask is not None and self.training:
            # The network knows no mask, so copies of present windows keep the absent ones out of its batch statistics.
            present, rows = mask.flatten(), torch.arange(len(windows), device=x.device)
            present_first = present.to(torch.uint8).argsort(descending=True, stable=True)
            windows = windows[rows.where(present, present_first[rows % present.sum().clamp(min=1)])]
        return self.network(windows).unflatten(0, x.shape[:2])
