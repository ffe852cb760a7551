"""UCFFormer as one would write it from torch's own modules, with the weights of one of ours."""

import copy
from collections.abc import Callable, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastfusion import reference
from fastfusion.models import UCFFormer
from fastfusion.nn import AddLayerNorm, BatchNormAct, LinearAct
from fastfusion.nn.ftmt import FTMT, EncoderLayer

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]


def broadcast_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Products written as multiplies and sums, which Inductor fuses well on tiny axes."""
    scores = (q[..., :, None, :] * k[..., None, :, :]).sum(-1) * q.shape[-1] ** -0.5
    return (scores.softmax(-1)[..., None] * v[..., None, :, :]).sum(-2)


def _plain(source: LinearAct | AddLayerNorm, stack: int | None = None) -> nn.Module:
    state = {name: tensor if stack is None else tensor[stack] for name, tensor in source.state_dict().items()}
    shape = state["weight"].shape
    module = nn.Linear(shape[1], shape[0]) if isinstance(source, LinearAct) else nn.LayerNorm(shape)
    module.load_state_dict(state)
    return module


class PlainLayer(nn.Module):
    def __init__(self, source: EncoderLayer, stack: int, attention: Attention) -> None:
        super().__init__()
        self.axis, self.heads, self.attention = source.axes[stack], source.heads, attention
        self.norm, self.qkv, self.out = (
            _plain(m, stack) for m in (source.attention_norm, source.qkv, source.attention_out)
        )
        norm, first, second = (
            _plain(m, stack) for m in (source.feed_forward_norm, source.feed_forward_in, source.feed_forward_out)
        )
        self.feed_forward = nn.Sequential(norm, first, nn.GELU(), second)

    def forward(self, z: Tensor) -> Tensor:
        qkv = self.qkv(self.norm(z))
        qkv = qkv if self.axis == "time" else qkv.transpose(1, 2)
        q, k, v = qkv.flatten(0, 1).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = self.attention(q, k, v).transpose(1, 2).flatten(2).unflatten(0, qkv.shape[:2])
        z = z + self.out(attended if self.axis == "time" else attended.transpose(1, 2))
        return z + self.feed_forward(z)


class PlainEncoder(nn.Module):
    def __init__(self, source: FTMT, attention: Attention = F.scaled_dot_product_attention) -> None:
        super().__init__()
        assert source.position is not None
        self.full = source.fusion == "full"
        self.position = copy.deepcopy(source.position)
        self.merge = None if source.merge is None else _plain(source.merge)
        layers = [layer for layer in source.layers if isinstance(layer, EncoderLayer)]
        self.stacks = nn.ModuleList(
            nn.Sequential(*(PlainLayer(layer, stack, attention) for layer in layers))
            for stack in range(len(layers[0].axes))
        )

    def forward(self, z: Tensor) -> Tensor:
        placed = z + self.position
        if self.full:
            return z + self.stacks[0](placed.flatten(1, 2)[:, None]).view_as(z)
        if self.merge is None:
            return z + self.stacks[0](placed)
        return z + self.merge(torch.cat([self.stacks[0](placed), self.stacks[1](z)], -1))


class PlainHead(nn.Module):
    """The encoder, MCANet and the classifier."""

    def __init__(self, source: UCFFormer, attention: Attention) -> None:
        super().__init__()
        self.encoder = PlainEncoder(source.encoder, attention)
        first, second = (_plain(m) for m in (source.hidden, *source.classifiers) if isinstance(m, LinearAct))
        self.classifier = nn.Sequential(nn.Flatten(), first, nn.GELU(), second)

    def forward(self, tokens: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """The loss and the logits."""
        z = self.encoder(tokens)
        cos = F.cosine_similarity(z[:, :1], z[:, 1:], dim=-1)
        logits = self.classifier(z[:, 0] + (cos.sigmoid()[..., None] * z[:, 1:]).sum(1))
        return F.cross_entropy(logits, labels) + 0.2 * reference.contrastive_loss(cos.mean(-1)), logits


class _TorchBatchNorm(nn.BatchNorm2d):
    def __init__(self, source: BatchNormAct) -> None:
        super().__init__(len(source.weight))
        self.load_state_dict(source.state_dict())
        self.relu = source.negative_slope == 0

    def forward(self, input: Tensor, residual: Tensor | None = None, **_: None) -> Tensor:
        y = super().forward(input)
        y = y if residual is None else y + residual
        return y.relu() if self.relu else y


class PlainUCFFormer(nn.Module):
    """Run it under `use_backend("reference")`, for the temporal shift."""

    def __init__(self, source: UCFFormer, attention: Attention) -> None:
        super().__init__()
        self.backbones = copy.deepcopy(source.backbones)
        for parent in list(self.backbones.modules()):
            for name, child in parent.named_children():
                if isinstance(child, BatchNormAct):
                    setattr(parent, name, _TorchBatchNorm(child))
        self.projections = nn.ModuleDict(
            {n: _plain(p) for n, p in source.projections.items() if isinstance(p, LinearAct)}
        )
        self.head = PlainHead(source, attention)

    def compile_parts(self) -> None:
        """Part by part, because the compiler cannot trace an LSTM and would give up on the loop around it."""
        for part in (*self.backbones.values(), self.head):
            part.compile(dynamic=False)

    def forward(self, inputs: Mapping[str, Tensor], labels: Tensor) -> tuple[Tensor, Tensor]:
        tokens = [self.projections[name](backbone(inputs[name])) for name, backbone in self.backbones.items()]
        return self.head(torch.stack(tokens, 1), labels)
