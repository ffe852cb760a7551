"""UCFFormer's Multimodal Contrastive Alignment Network."""

from torch import Tensor, nn

from fastfusion import ops


class MCANet(nn.Module):
    """Fuses [B,N,T,C] into the first modality; see `ops.align_modalities`. It has no parameters."""

    def forward(self, x: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """fused [B,T,C] and similarity [B,N-1]. `mask` is bool [B,N,T], True for the tokens that are present."""
        return ops.align_modalities(x, mask=mask)

    @staticmethod
    def loss(similarity: Tensor, mask: Tensor | None = None) -> Tensor:
        """The contrastive loss, leaving out the pairs that `mask` [B,N,T] never has at the same step."""
        return ops.contrastive_loss(similarity, None if mask is None else (mask[:, :1] & mask[:, 1:]).any(-1))
