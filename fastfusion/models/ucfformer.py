"""UCFFormer (Yang, Koh and Choi, "Unified Contrastive Fusion Transformer for Multimodal Human Action Recognition")."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from fastfusion.models.cuda_streams import side_by_side
from fastfusion.nn import FTMT, LinearAct, MCANet
from fastfusion.nn.ftmt import Fusion
from fastfusion.ops._checks import check_tensor


class UCFFormer(nn.Module):
    """Classifies clips from any number of modalities, of which any may be absent.

    Args:
        backbones: for each modality, the main one first, a module that returns [B,steps,out_features] and has
            `out_features` as an attribute. It sees only the clips that have its modality. One with `takes_mask = True`
            is called as `backbone(x, mask)` on a GPU instead, and must itself keep the steps where `mask` [B,steps] is
            False out of its batch statistics; shapes then stay fixed, as a CUDA graph needs.
        fusion, dim, heads, layers, steps: as in `nn.FTMT`.
        mcanet: without it, the classifier takes all modalities' tokens, and there are no similarities.
        modality_heads: each modality also classifies the clip from its own tokens, and the logits are the mean of
            those votes and the fused one. Training each vote on its own keeps a weak modality learning once a strong
            one fits the training clips. The paper has no such heads. A backbone whose features are those of
            several branches, side by side, lists their widths as `voting_branches`. Each then votes from its own share
            of `dim`, and together they count as one vote.
    """

    def __init__(
        self,
        num_classes: int,
        backbones: Mapping[str, nn.Module],
        *,
        fusion: Fusion = "simultaneous",
        dim: int = 512,
        heads: int = 8,
        layers: int = 4,
        steps: int = 8,
        mcanet: bool = True,
        modality_heads: bool = False,
    ) -> None:
        super().__init__()
        if not backbones:
            raise ValueError("backbones must name at least one modality")
        for name, backbone in backbones.items():
            if not isinstance(getattr(backbone, "out_features", None), int):
                raise ValueError(f"backbones[{name!r}] must state its feature count as the attribute out_features")
        self.modalities, self.dim, self.steps = tuple(backbones), dim, steps
        self.backbones = nn.ModuleDict(backbones)
        self.projections = nn.ModuleDict()
        self._votes: list[int] = []  # how many each modality casts
        for name, backbone in backbones.items():
            features = cast(int, backbone.out_features)
            branches = getattr(backbone, "voting_branches", [features]) if modality_heads else []
            self.projections[name] = _Branchwise(branches, dim) if len(branches) > 1 else LinearAct(features, dim)
            self._votes.append(len(branches))
        self.encoder = FTMT(dim, heads, layers, steps, fusion=fusion, modalities=len(backbones))
        self.mcanet = MCANet() if mcanet else None
        tokens = steps if mcanet else steps * len(backbones)
        self.hidden = LinearAct(tokens * dim, dim, gelu=True)
        widths = [dim] + [steps * dim // votes for votes in self._votes for _ in range(votes)]
        self.classifiers = nn.ModuleList(LinearAct(width, num_classes) for width in widths)
        self.frozen: set[str] = set()
        parts = [part for backbone in backbones.values() for part in backbone.modules()]
        self._independent = len(set(parts)) == len(parts)  # a shared batch norm cannot be updated from two streams

    def forward(
        self,
        inputs: Mapping[str, Tensor],
        mask: Tensor | None = None,
        rows: Mapping[str, Tensor] | None = None,
        *,
        features: Mapping[str, Tensor] | None = None,
        votes: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """Logits [B,classes], and each further modality's similarity to the main one, [B,N-1].

        Args:
            inputs: each modality's batch. One that is left out is absent from every clip.
            mask: bool [B,N] or [B,N,steps], True where present. Absent inputs may hold anything, NaN included.
                To leave out single steps of a clip, its input must be [B,steps,...].
            rows: for an input that holds only some of the batch, which clips those are (distinct indices). It saves
                running a large backbone on absent clips. Needs `mask`.
            features: a backbone's output, computed earlier, in place of its input.
            votes: return each classifier's logits, [B,votes,classes]. The fused one comes first, and then those of
                `modality_heads`. An absent modality's are meaningless: see `voters`.
        """
        return self.classify(*self.embed(inputs, mask, rows, features=features), votes=votes)

    def embed(
        self,
        inputs: Mapping[str, Tensor],
        mask: Tensor | None = None,
        rows: Mapping[str, Tensor] | None = None,
        *,
        features: Mapping[str, Tensor] | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """The first half of `forward`: tokens [B,N,steps,dim], and their mask [B,N,steps] unless all are present."""
        rows, features = rows or {}, features or {}
        given = {**inputs, **features}
        if not given or any(name not in self.modalities for name in given):
            raise ValueError(f"inputs must hold one or more of {', '.join(self.modalities)}, not {list(given)}")
        for name, x in given.items():
            if not isinstance(x, Tensor):
                raise TypeError(f"the input {name!r} must be a tensor, not {type(x).__name__}; leave an absent one out")
        sizes = {name: x.shape[0] for name, x in given.items() if name not in rows}
        if any(size != next(iter(sizes.values())) for size in sizes.values()):
            raise ValueError(f"the inputs must hold equally many clips, not {sizes}")
        mask = self._token_mask(given, mask, rows)
        branches = {}
        for index, name in enumerate(self.modalities):
            if name in given:
                present = None if mask is None else mask[:, index]
                branches[name] = partial(self._tokens, name, given[name], present, rows.get(name), name in features)
        if self._independent:
            read = [*given.values(), *rows.values(), *([] if mask is None else [mask])]
            tokens = dict(zip(branches, side_by_side(list(branches.values()), read), strict=True))
        else:
            tokens = {name: branch() for name, branch in branches.items()}
        sample = next(iter(tokens.values()))
        stacked = torch.stack(
            [tokens[name] if name in tokens else torch.zeros_like(sample) for name in self.modalities], 1
        )
        idle = [
            parts[name] for name in self.modalities if name not in given for parts in (self.backbones, self.projections)
        ]
        return _with_zero_gradients(stacked, *idle), mask

    def classify(self, tokens: Tensor, mask: Tensor | None = None, *, votes: bool = False) -> tuple[Tensor, Tensor]:
        """The second half of `forward`."""
        fused, similarity = self.fuse(self.encoder(tokens, mask), mask)
        fused_head, *modality_heads = self.classifiers
        logits = fused_head(fused)
        if not modality_heads:
            return logits[:, None] if votes else logits, similarity
        shares = [x for own, count in zip(tokens.unbind(1), self._votes, strict=True) for x in own.chunk(count, 2)]
        own = [head(x.flatten(1)) for head, x in zip(modality_heads, shares, strict=True)]
        every = torch.stack([logits, *own], 1)
        return every if votes else self.mean_vote(every, None if mask is None else mask.any(2)), similarity

    def voters(self, present: Tensor) -> Tensor:
        """bool [B,votes]: which votes count, given the modalities that are `present` [B,N]."""
        own = [column for column, votes in zip(present.unbind(1), self._votes, strict=True) for _ in range(votes)]
        return torch.stack([torch.ones_like(present[:, 0]), *own], 1)

    def mean_vote(self, votes: Tensor, present: Tensor | None = None) -> Tensor:
        """The logits from the `votes`."""
        by_voter = torch.stack([own.mean(1) for own in votes.split([1, *filter(None, self._votes)], 1)], 1)
        if present is None:
            return by_voter.mean(1)
        counted = torch.cat([torch.ones_like(present[:, :1]), present], 1)[:, : by_voter.shape[1], None]
        return by_voter.where(counted, 0).sum(1) / counted.sum(1)

    def fuse(self, encoded: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """From the encoder's output, the clips' features [B,dim] and the similarities."""
        if self.mcanet is None:
            return self.hidden(encoded.flatten(1)), encoded.new_zeros(encoded.shape[0], 0)
        fused, similarity = self.mcanet(encoded, mask)
        return self.hidden(fused.flatten(1)), similarity

    def freeze(self, modality: str) -> None:
        """Fix a backbone's weights and batch statistics, whatever mode the model is put in."""
        self.backbones[modality].requires_grad_(False).eval()
        self.frozen.add(modality)

    def train(self, mode: bool = True) -> "UCFFormer":
        super().train(mode)
        for modality in self.frozen:
            self.backbones[modality].eval()
        return self

    def _token_mask(
        self, given: Mapping[str, Tensor], mask: Tensor | None, rows: Mapping[str, Tensor]
    ) -> Tensor | None:
        sample = next(iter(given.values()))
        if mask is None and rows:
            raise ValueError("rows needs a mask")
        if mask is None and len(given) == len(self.modalities):
            return None
        if mask is None:
            mask = sample.new_ones((sample.shape[0], len(self.modalities)), dtype=torch.bool)
        shape = ("B", len(self.modalities), self.steps)
        check_tensor("mask", mask, shape[:2] if mask.ndim == 2 else shape, like=sample, dtype=torch.bool)
        mask = mask[..., None].expand(-1, -1, self.steps) if mask.ndim == 2 else mask
        if len(given) == len(self.modalities) and not rows:
            return mask
        columns = []
        for name, present in zip(self.modalities, mask.unbind(1), strict=True):
            held = present if name in given else torch.zeros_like(present)
            columns.append(_spread(held[rows[name]], rows[name], mask.shape[0]) if name in rows else held)
        return torch.stack(columns, 1)

    def _tokens(self, name: str, x: Tensor, present: Tensor | None, rows: Tensor | None, computed: bool) -> Tensor:
        backbone, projection = self.backbones[name], self.projections[name]
        if present is None:
            return projection(self._checked(name, x if computed else backbone(x)))
        batch = present.shape[0]
        present = present if rows is None else present[rows]
        if x.shape[0] != present.shape[0]:
            raise ValueError(f"the input {name!r} must hold {present.shape[0]} clips, not {x.shape[0]}")
        # A graph cannot choose clips by their mask, and on a CPU single clips are replayed from one.
        graphed = x.is_cuda or torch.compiler.is_compiling() or (not self.training and batch == 1 and rows is None)
        if computed:
            features = _with_zero_gradients(x, backbone)
        elif graphed and (_takes_mask(backbone) or not backbone.training):
            features = _run(backbone, x, present)
        else:
            features = self._run_on_present_clips(backbone, x, present)
        tokens = projection(self._checked(name, features).where(present[..., None], 0))
        return tokens if rows is None else _spread(tokens, rows, batch)

    def _run_on_present_clips(self, backbone: nn.Module, x: Tensor, present: Tensor) -> Tensor:
        rows = present.any(1).nonzero()[:, 0]
        if len(rows) == 0:
            zeros = self.hidden.weight.new_zeros(*present.shape, cast(int, backbone.out_features))
            return _with_zero_gradients(zeros, backbone)
        features = backbone(x[rows]) if present[rows].all() else _run(backbone, x[rows], present[rows])
        return _spread(features, rows, len(present))

    def _checked(self, name: str, features: Tensor) -> Tensor:
        check_tensor(
            f"the features of {name!r}", features, ("B", self.steps, cast(int, self.backbones[name].out_features))
        )
        return features


class _Branchwise(nn.Module):
    """Maps each branch's features linearly to its own share of `dim`."""

    def __init__(self, branches: Sequence[int], dim: int) -> None:
        super().__init__()
        if dim % len(branches):
            raise ValueError(f"{len(branches)} voting branches cannot share a dim of {dim} equally")
        self.branches = list(branches)
        self.parts = nn.ModuleList(LinearAct(features, dim // len(branches)) for features in branches)

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([part(own) for part, own in zip(self.parts, x.split(self.branches, -1), strict=True)], -1)


def _takes_mask(backbone: nn.Module) -> bool:
    return getattr(backbone, "takes_mask", False)


def _run(backbone: nn.Module, x: Tensor, present: Tensor) -> Tensor:
    """Zeros stand in for absent input: step by step if x has the steps as its second axis, else clip by clip."""
    held = present if x.ndim > 2 and x.shape[1] == present.shape[1] else present.any(1)
    x = x.where(held[(..., *[None] * (x.ndim - held.ndim))], 0)
    return backbone(x, present) if _takes_mask(backbone) else backbone(x)


def _spread(x: Tensor, rows: Tensor, batch: int) -> Tensor:
    return x.new_zeros((batch, *x.shape[1:])).index_put((rows,), x)


class _ZeroGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *parameters: Tensor) -> Tensor:
        ctx.save_for_backward(*parameters)
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        return gradient, *(torch.zeros_like(parameter) for parameter in ctx.saved_tensors)


def _with_zero_gradients(x: Tensor, *idle: nn.Module) -> Tensor:
    """x, tied to modules that did not run. DistributedDataParallel waits for a gradient of every parameter."""
    if not torch.is_grad_enabled():
        return x
    parameters = [parameter for module in idle for parameter in module.parameters() if parameter.requires_grad]
    return _ZeroGradients.apply(x, *parameters) if parameters else x
