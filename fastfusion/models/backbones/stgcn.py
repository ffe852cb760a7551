"""ST-GCN as a skeleton backbone."""

from collections.abc import Sequence

from torch import Tensor

from fastfusion import layouts
from fastfusion.models import stgcn
from fastfusion.models.graph_network import PAPER_WIDTHS
from fastfusion.ops._checks import check_tensor


class STGCN(stgcn.STGCN):
    """From windows of a skeleton [B,T,C,window,V,P] to [B,T,out_features], as the mean over frames and persons.

    Args:
        widths: one for each block.
        keep_joints: concatenate the joints' features, so that the result says which limb moved. The classic network
            averages them.
        bones_and_motion: give the first block, beside each joint, its offset from its parent and its change to the
            window's next frame.
    """

    takes_mask = True

    def __init__(
        self,
        layout: str | layouts.Layout = "ntu25",
        in_channels: int = 3,
        widths: Sequence[int] = PAPER_WIDTHS,
        *,
        keep_joints: bool = True,
        bones_and_motion: bool = False,
    ) -> None:
        super().__init__(None, layout, in_channels=in_channels, widths=widths, bones_and_motion=bones_and_motion)
        self.keep_joints = keep_joints
        self.out_features *= self.joints if keep_joints else 1

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:  # type: ignore[override]
        """`mask` [B,T] keeps the windows where it is False out of the batch statistics."""
        check_tensor("x", x, ("B", "T", self.in_channels, "window", self.joints, "P"))
        steps, persons = x.shape[1], x.shape[5]
        weight = None if mask is None else mask[..., None].expand(-1, -1, persons).flatten().float()
        x = self.encode(x.movedim(5, 2).flatten(0, 2), weight).unflatten(0, (-1, steps, persons))
        return x.mean((2, 3)).flatten(2) if self.keep_joints else x.mean((2, 3, 4))
