"""MAFormer as a skeleton backbone."""

from typing import Any

from einops import rearrange
from torch import Tensor, nn

from fastfusion import layouts
from fastfusion.models.maformer import MAFormer
from fastfusion.ops._checks import check_tensor


class MAFormerBackbone(nn.Module):
    """From windows of a skeleton [B,T,C,window,V,P] to [B,T,out_features].

    The windows are joined into one clip, so unlike ST-GCN's, a step's features depend on the other steps. They are the
    mean of each body part over that step's share of the clip. `options` are those of `models.MAFormer`.
    """

    takes_mask = True

    def __init__(
        self, layout: str | layouts.Layout = "ntu25", steps: int = 8, *, keep_parts: bool = True, **options: Any
    ) -> None:
        super().__init__()
        self.network = MAFormer(None, layout, keep_parts=keep_parts, time_bins=steps, **options)
        self.steps, self.out_features = steps, self.network.out_features // steps

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """`mask` [B,T] keeps the clips in which no step is present out of the batch statistics."""
        check_tensor("x", x, ("B", self.steps, "C", "window", "V", "P"))
        clips, present = rearrange(x, "b t c w v p -> b c (t w) v p"), None if mask is None else mask.any(1)
        return self.network.features(clips, present=present).unflatten(1, (self.steps, self.out_features))
